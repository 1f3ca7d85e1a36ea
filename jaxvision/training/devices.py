"""Data parallelism: every device holds the whole state and takes a share of each batch."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxvision.errors import InputError

log = logging.getLogger(__name__)


class Devices:
    """Those of `found` that a run uses: at most `limit`, and a number that divides `batch_size`."""

    def __init__(self, found: Sequence[Any], batch_size: int | None = None, limit: int | None = None) -> None:
        self.hosts = len({device.process_index for device in found})
        if limit and limit > len(found):
            raise InputError(f"--devices is {limit}, but JAX sees only {len(found)}.")
        wanted = limit or len(found)
        self.count = max(n for n in range(1, wanted + 1) if (batch_size or n) % n == 0)
        if self.count < len(found) and self.hosts > 1:
            raise InputError(f"Several hosts must use all {len(found)} devices. Pass a multiple as --batch-size.")
        if self.count < wanted:
            log.warning("Using %d of %d devices, which must divide the batch of %d.", self.count, wanted, batch_size)
        self.platform, self.kind = found[0].platform, found[0].device_kind
        mesh = Mesh(np.array(found[: self.count]), "batch")
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.split = NamedSharding(mesh, PartitionSpec("batch"))

    def __str__(self) -> str:
        return f"{self.count} x {self.kind}" + (f" on {self.hosts} hosts" if self.hosts > 1 else "")

    def put(self, tree: PyTree, sharding: NamedSharding | None = None) -> PyTree:
        """Places arrays that every host holds, replicated unless `sharding` says otherwise."""
        sharding = sharding or self.replicated
        if self.hosts == 1:
            return jax.device_put(tree, sharding)

        def place(x: Any) -> jax.Array:  # `device_put` would send every array around to compare the hosts' copies
            return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

        return jax.tree.map(place, tree)

    def like(self, shape: tuple[int, ...], dtype: Any, sharding: NamedSharding | None = None) -> jax.ShapeDtypeStruct:
        """Stands for an array that `put` will place, so that compiling need not wait for it."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding or self.replicated)

    def like_each(self, tree: PyTree) -> PyTree:
        """`like` for each leaf, replicated."""
        return jax.tree.map(lambda x: self.like(x.shape, x.dtype), tree)

    def share(self, batch: PyTree) -> PyTree:
        """Inside a compiled program, spreads a batch over the devices."""
        return jax.lax.with_sharding_constraint(batch, self.split) if self.count > 1 else batch


def leads() -> bool:
    """Whether this is the host that writes files."""
    return jax.process_index() == 0


def gather(*numbers: int) -> np.ndarray:
    """Every host's `numbers`, a row each. All hosts must call it at the same point."""
    row = np.array(numbers, np.int32)
    return row[None] if jax.process_count() == 1 else np.asarray(multihost_utils.process_allgather(row))


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on one host it fails on all, so that none is left waiting for the others."""
    try:
        yield
    except Exception:
        gather(1)
        raise
    if failed := np.flatnonzero(gather(0)).tolist():
        raise InputError(f"Host {failed[0]} stopped the run. Its output says why.")


def join_hosts(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Joins the other processes of a run. It must come before any other use of JAX."""
    if coordinator is None or jax.distributed.is_initialized():
        return
    # Left alone, the coordinator would listen on every network interface, whichever one the hosts use.
    jax.distributed.initialize(
        coordinator, hosts, host, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )
