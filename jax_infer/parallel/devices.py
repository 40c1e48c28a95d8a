"""Where the engine runs: on one device, or on a mesh, which may span several processes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from jax_infer.ops.implementation import default_device
from jax_infer.parallel.tensor_parallel import TensorParallel


class Devices:
    def __init__(self, mesh: Mesh | None, otherwise: Any = None) -> None:
        """Without a mesh, it is the device `otherwise`, or the default one."""
        self.tp = TensorParallel.over(mesh)
        self.spans_processes = mesh is not None and mesh.is_multi_process
        if mesh is None:
            self.local = otherwise or default_device()
            self.replicated: Any = jax.device_put(np.zeros(0), self.local).sharding
            return
        processes = {device.process_index for device in mesh.devices.flat}
        if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
            raise ValueError("mesh must have devices of every process, or of this one alone")
        self.local, self.replicated = mesh.local_devices[0], self.tp.sharding()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """A context without the caller's `jax.set_mesh`, which would change how JAX traces."""
        if self.tp.mesh is None and jax.sharding.get_abstract_mesh().empty:
            yield
            return
        with jax.set_mesh(self.tp.mesh), jax.default_device(self.local):
            yield

    @property
    def all(self) -> list[Any]:
        return [self.local] if self.tp.mesh is None else list(self.tp.mesh.devices.flat)

    def along(self, axis: int) -> Any:
        return self.replicated if self.tp.mesh is None else self.tp.sharding(axis)

    def sharding_for(self, x: Any) -> Any:
        """The array's own sharding if that is on this mesh. Otherwise, replicated."""
        own, mesh = getattr(x, "sharding", None), self.tp.mesh
        if mesh is None or not isinstance(own, NamedSharding) or own.mesh.shape != mesh.shape:
            return self.replicated
        return NamedSharding(mesh, own.spec)

    def put(self, arrays: Any) -> Any:
        """Copy host arrays to every device."""
        if not self.spans_processes:
            return jax.device_put(arrays, self.replicated)
        # `device_put` would block, to check that every process passes the same values.
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self.replicated, lambda _: x), arrays
        )

    def all_gather(self, number: int) -> list[int]:
        """Each process's number, of up to 64 bits. All of them have to call this together."""
        if not self.spans_processes:
            return [number]
        words = np.array([number], np.uint64).view(np.uint32)
        with jax.set_mesh(None):
            return (
                np.array(multihost_utils.process_allgather(words)).view(np.uint64).ravel().tolist()
            )
