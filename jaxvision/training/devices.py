"""Data parallelism: every device holds the whole state and takes a share of each batch."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxvision.errors import InputError

log = logging.getLogger(__name__)

NVIDIA_CARDS = Path("/dev"), "nvidia[0-9]*"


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


def warn_of_idle_gpu() -> None:
    """Says so if the machine has an NVIDIA card that JAX does not use, unless the user asked for that."""
    folder, pattern = NVIDIA_CARDS
    chosen = os.environ.get("JAX_PLATFORMS") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() == "cpu" and not chosen and any(folder.glob(pattern)):
        log.warning(
            "This machine has an NVIDIA card, but JAX is running on the CPU. "
            "In the jaxvision checkout, run: pip install '.[cuda]'. Without a checkout: pip install 'jax[cuda13]'. "
            "A driver before 580 needs '.[cuda12]' or 'jax[cuda12]' instead. "
            "If that is done, check the driver with nvidia-smi."
        )


def compile_aside(lowered: jax.stages.Lowered, options: dict[str, Any] | None = None) -> Future[jax.stages.Compiled]:
    """Compiles in another thread. The result refuses other shapes, so nothing is ever compiled twice unnoticed."""
    thread = ThreadPoolExecutor(1)
    compiling = thread.submit(lowered.compile, options)
    thread.shutdown(wait=False)
    return compiling


def return_freed_memory() -> None:
    """glibc keeps the hundreds of megabytes that compiling has freed, in pieces too small for a step to use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_memory(program: jax.stages.Compiled, devices: Devices) -> None:
    """Refuses a program that cannot fit. On a CPU the system would kill the process without a word."""
    usage = program.memory_analysis()
    if devices.platform == "cpu" and usage is not None:
        needed = usage.temp_size_in_bytes + usage.argument_size_in_bytes
        present = psutil.virtual_memory().total
        if needed > present:
            raise MemoryError(f"a step needs {needed / 1e9:.0f} GB of this machine's {present / 1e9:.0f} GB")


@contextmanager
def explain_memory(remedy: str) -> Iterator[None]:
    """Turns running out of memory, on the host or on a device, into one short message."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:  # XLA's failures arrive as either of the last two
        cause = str(error).partition("\n")[0]
        exhausted = isinstance(error, MemoryError) or "out of memory" in cause.lower() or "RESOURCE_EXHAUSTED" in cause
        if isinstance(error, InputError) or not exhausted:
            raise
        raise InputError(f"Out of memory ({cause[:200] or 'on the host'}). {remedy}") from error
