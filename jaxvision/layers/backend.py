"""What the lowering rules ask about the machine, and what they tell the compiler."""

import os
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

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
# Hosts would share out the tuning of kernels, and wait a day for one that found the program in its own cache.
SEVERAL_HOSTS = {"xla_gpu_shard_autotuning": False}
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
    return "cuda" in device().client.platform_version and float(device().compute_capability) >= 8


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


_barrier = jax.jit(jax.lax.optimization_barrier)


def fence[Tree](arrays: Tree) -> Tree:
    """The identity, across which XLA's CPU back end neither fuses nor reorders. It copies nothing.

    Left alone, XLA fuses a gather's producer into it and so computes each value once per reader. Steps are a few
    percent faster with the barrier in a call that is not inlined than with a bare one.
    """
    if platform() != "cpu":
        return arrays
    with set_xla_metadata(inlineable="false"):
        return _barrier(arrays)


def row_major(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """The identity, which keeps `x` and its gradient in memory in the order of their axes. It is for GPUs.

    Left alone, XLA lets one operation's preferred order spread, and then transposes around every product.
    """
    return x if platform() == "cpu" else with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def jit(function: Callable[..., Any], **settings: Any) -> Any:
    """`jax.jit` with tuned compiler options. JAX takes those only for an outermost program."""
    return jax.jit(function, compiler_options=compiler_options(), **settings)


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
