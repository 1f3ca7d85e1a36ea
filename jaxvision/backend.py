"""All that jaxvision knows about machines: their precision, their memory, and what to tell their compiler."""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from platform import libc_ver
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

from jaxvision.errors import InputError

log = logging.getLogger(__name__)

# True float32. Left alone, recent NVIDIA cards round the operands to TF32. 16-bit products are unaffected.
PRECISION = jax.lax.Precision.HIGHEST

FEW_CHANNELS = 32  # fewer than this leave vector registers and cuDNN's kernels mostly idle

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,
        # These search the loop over steps again and again, for a tenth of the compile time, and gain nothing.
        "xla_disable_hlo_passes": "simplify-while-loops,while-loop-invariant-code-motion",
    },
    # cuBLAS was as fast on an H100, and needs no search among generated kernels.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}
# Products are not in this list, which leaves them to Eigen.
EIGEN_PRODUCTS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
}
# Hosts would share out the tuning of kernels, and wait a day for one that found the program in its own cache.
SEVERAL_HOSTS = {"xla_gpu_shard_autotuning": False}
NVIDIA_CARDS = Path("/dev"), "nvidia[0-9]*"
_HOST_BUDGET = 1 << 30  # bytes of resident data where the device is the CPU
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def device() -> Any:
    """Where the program being traced will run. Honours `jax.default_device`."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def platform() -> str:
    """That device's kind: "cpu", "gpu" or "tpu"."""
    return device().platform


def is_ampere_or_later() -> bool:
    """Whether the device is an NVIDIA card that has bfloat16 and flash attention. A T4 or a V100 has neither."""
    capability = getattr(device(), "compute_capability", "")  # AMD's is a name, such as gfx90a
    return capability[:1].isdigit() and float(capability) >= 8


def training_dtype() -> str:
    """bfloat16 where it is known to be faster."""
    return "bfloat16" if is_ampere_or_later() or platform() == "tpu" else "float32"


def leave_room_for_torch() -> None:
    """Starts JAX without its claim on three quarters of each card, in a process that has PyTorch too.

    JAX reads the variable once, as it starts. A JAX that has started, and a user's own setting, stay as they are.
    """
    if "torch" in sys.modules and _PREALLOCATE not in os.environ:
        os.environ[_PREALLOCATE] = "false"
        try:
            jax.devices()
        finally:
            del os.environ[_PREALLOCATE]


def wide(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of weights, statistics and long sums: `dtype`, but at least float32."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)


def _in_order(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if x.ndim > 1 else x


@jax.jit
def _barrier[Tree](arrays: Tree) -> Tree:
    return jax.lax.optimization_barrier(jax.tree.map(_in_order, arrays))


def fence[Tree](arrays: Tree) -> Tree:
    """The identity, across which XLA's CPU back end neither fuses nor reorders. It copies nothing.

    Left alone, XLA fuses a gather's producer into it and so computes each value once per reader. Steps are a few
    percent faster with the barrier in a call that is not inlined than with a bare one. Arrays cross it in the order
    of their axes, or else a transpose before it would be left for a second copy after it.
    """
    if platform() != "cpu":
        return arrays
    with set_xla_metadata(inlineable="false"):
        return _barrier(arrays)


def row_major(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """The identity, which keeps `x` and its gradient in memory in the order of their axes. It is for GPUs.

    Left alone, XLA lets one operation's preferred order spread, and then transposes around every product.
    """
    return x if platform() == "cpu" else _in_order(x)


def prefers_eigen() -> bool:
    """Whether the device is an x86 chip without AVX-512, where Eigen's matrix kernels beat XLA's default ones."""
    return platform() == "cpu" and "X86_V4" in np.show_config(mode="dicts")["SIMD Extensions"].get("not found", ())


def jit(function: Callable[..., Any], *, single_rows: bool = True, **settings: Any) -> Any:
    """`jax.jit` with tuned compiler options. JAX takes those only for an outermost program.

    `single_rows` says that it may ask XLA to multiply one row by a matrix, which is slow beside Eigen. Our own
    lowerings never do.
    """
    products = EIGEN_PRODUCTS if prefers_eigen() and not single_rows else {}
    return jax.jit(function, compiler_options=compiler_options(**products), **settings)


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `grad`, `vmap` or the like."""
    with jax.core.eval_context():
        outermost = get_opaque_trace_state()
    return get_opaque_trace_state() != outermost


def compiler_options(**more: Any) -> dict[str, Any]:
    """Ours for this device, and `more`, but for those that `XLA_FLAGS` sets and those that this XLA lacks."""
    wanted = COMPILER_OPTIONS.get(platform(), {}) | (SEVERAL_HOSTS if jax.process_count() > 1 else {}) | more
    theirs = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in wanted.items() if name not in theirs and _is_known(name, value)}


@cache
def _is_known(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def setup_options(weights: int) -> dict[str, Any] | None:
    """For the program that draws a model's weights: optimising a small one takes far longer than running it."""
    return compiler_options(xla_backend_optimization_level=0) if platform() == "cpu" and weights < 3_000_000 else None


def loops_on_device(weights: int, lowered: bool) -> bool:
    """Whether one call should take many steps, for a model that is `lowered` to our own forms or is not.

    A small model's step is shorter than a call, and on a CPU each call also faults in its scratch memory anew. But
    there the gradient of `lax`'s convolution is several times slower inside a loop.
    """
    return lowered if platform() == "cpu" else weights < 10_000_000


def run_costs() -> tuple[float, float, float]:
    """For planning a ViT's run: its share of the matrix rate, and the seconds of any run and of taking steps at all."""
    return (0.8, 5, 12) if platform() == "cpu" else (0.5, 15, 30)


def wants_small_batches() -> bool:
    """A CPU gains little speed from more than a few large images at a time."""
    return platform() == "cpu"


def inference_batch_size(count: int, side: int) -> int:
    """A power of two, so that few shapes are ever compiled, which pads `count` images by little.

    That is at most an eighth, or less than the pixels of one 224-pixel image.
    """
    most = max((16 if platform() == "cpu" else 64) * 224**2 // side**2, 1)
    sizes = [1 << power for power in range(most.bit_length())]
    return max(size for size in sizes if -max(count, 1) % size <= max(count // 8, (224**2 - 1) // side**2))


def in_chunks(function: Callable[..., Any], side: int) -> Callable[..., Any]:
    """`function(variables, *batch)`, which treats each example by itself, taking a few at a time on a CPU.

    Activations then stay in the cache, and little scratch memory is mapped. Chunks are larger if a huge kernel must
    stream from memory for each. `side` is that of the model's input.
    """

    def chunked(variables: Any, *batch: Array) -> Any:
        is_huge = any(jnp.size(leaf) > 1 << 23 for leaf in jax.tree.leaves(variables))
        count, most = len(batch[0]), max((16 if is_huge else 4) * 224**2 // side**2, 1)
        if count < 2 * most or platform() != "cpu" or jax.device_count("cpu") > 1:
            return function(variables, *batch)
        size = min(range(most, (most - 1) // 2, -1), key=lambda size: -count % size)
        padded = (jnp.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)) for x in batch)
        chunks = [x.reshape(-1, size, *x.shape[1:]) for x in padded]
        results = jax.lax.map(lambda chunk: function(variables, *chunk), chunks)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

    return chunked


def fits_on_device(nbytes: int) -> bool:
    """Whether data of this size may stay resident: within a quarter of an accelerator's memory, or 1 GiB on a CPU."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return nbytes <= (memory // 4 if memory else _HOST_BUDGET)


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
    if libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_memory(program: jax.stages.Compiled) -> None:
    """Refuses a program that cannot fit. On a CPU the system would kill the process without a word."""
    usage = program.memory_analysis()
    if platform() == "cpu" and usage is not None:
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
