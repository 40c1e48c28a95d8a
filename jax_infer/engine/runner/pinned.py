"""Keeping pinned host memory alive for as long as the device may read or write it.

XLA frees a program's inputs and outputs as soon as Python drops them, even if the program is still
queued. That is safe in device memory, which only work further down the same queue can reuse. But
the host writes pinned memory at once, so the next `device_put`, in any thread, could overwrite a
step's input before the GPU has read it, or be overwritten by the step's results.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import jax


class PinnedArrays:
    """Holds the pinned inputs and outputs of one engine's programs until the device has run them.

    A step that is never read, for whatever reason, is held until a later one has been read, or
    until this object is dropped, which waits for the device.
    """

    def __init__(self) -> None:
        self._held: list[Any] = []  # inputs and tuples of outputs, oldest first
        weakref.finalize(self, _wait, self._held).atexit = False

    def call(self, program: Callable[..., tuple[Any, ...]], *arguments: Any) -> tuple[Any, ...]:
        """`program(*arguments)`, whose last argument and last output may be pinned."""
        self._held.append(arguments[-1])
        self._held.append(outputs := program(*arguments))
        return outputs

    def release_up_to(self, output: jax.Array) -> None:
        """Call this once `output` has been read. The device has then run every earlier program."""
        for index, held in enumerate(self._held):
            if isinstance(held, tuple) and held[-1] is output:
                del self._held[: index + 1]
                return

    def release_all(self) -> None:
        """Wait for the device to run every program."""
        _wait(self._held)


def _wait(held: list[Any]) -> None:
    for array in jax.tree.leaves(held):
        # A donated array is deleted, and the program that took it has outputs to wait for. A
        # program that failed has nothing left to run.
        if not array.is_deleted():
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                array.block_until_ready()
    held.clear()
