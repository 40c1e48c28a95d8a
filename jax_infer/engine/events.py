"""How the engine's thread tells callers about their work."""

import contextlib
import queue
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

Listeners: TypeAlias = list[Callable[[], object]]


class Events:
    """The progress of one request, or of one command such as `update_weights`.

    There is no lock here. Ctrl-C could leave a caller holding one, and the engine would then hang.
    """

    def __init__(self, outputs: int = 0) -> None:
        self.start_time = time.perf_counter()
        self.unfinished_outputs = outputs
        # Listeners run on the engine's thread, so all that they may do is wake another.
        self.on_token: Listeners = []  # which also hear of the end
        self.on_end: Listeners = []
        self._outcomes: list[BaseException | None] = []  # the first counts, if two threads race

    @property
    def has_ended(self) -> bool:
        return bool(self._outcomes)

    @property
    def has_listeners(self) -> bool:
        return bool(self.on_token or self.on_end)

    def end(self, error: BaseException | None = None) -> None:
        self._outcomes.append(error)
        notify(self.on_token + self.on_end)

    def raise_if_failed(self) -> None:
        if self._outcomes and (error := self._outcomes[0]):
            raise error


def notify(listeners: Listeners) -> None:
    for listener in tuple(listeners):  # a copy, since callers come and go
        listener()


@contextlib.contextmanager
def listening(listeners: Listeners, listener: Callable[[], object]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def wait(
    listeners: Listeners,
    is_ready: Callable[[], bool],
    timeout: float | None = None,
    once_listening: Callable[[], None] = lambda: None,
) -> None:
    """Sleep until `is_ready()`, which is asked again whenever `listeners` are notified."""
    wakeups = queue.SimpleQueue[None]()
    deadline = None if timeout is None else time.monotonic() + timeout
    with listening(listeners, lambda: wakeups.put(None)):
        once_listening()
        while not is_ready():
            try:
                wakeups.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise TimeoutError(f"the request is not done after {timeout} s") from None
