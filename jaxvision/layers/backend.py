"""What the lowering rules ask about the machine, and what they tell the compiler."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike

# True float32. Left alone, recent NVIDIA cards round the operands to TF32. 16-bit products are unaffected.
PRECISION = jax.lax.Precision.HIGHEST

FEW_CHANNELS = 32  # fewer than this leave vector registers and cuDNN's kernels mostly idle

COMPILER_OPTIONS: dict[str, Any] = {
    # Records convolutions and loops into CUDA graphs too, which halves the time of a ResNet on one image.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,WHILE,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
    # cuBLAS is as fast on these shapes, and needs no search among generated kernels.
    "xla_gpu_enable_triton_gemm": False,
    "xla_cpu_prefer_vector_width": 512,
}
# These search the loop over steps again and again, for a tenth of the compile time, and gain nothing on a CPU.
CPU_OPTIONS = {"xla_disable_hlo_passes": "simplify-while-loops,while-loop-invariant-code-motion"}


def platform() -> str:
    """Where the program being traced will run: "cpu", "gpu" or "tpu". Honours `jax.default_device`."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()


def wide(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of weights, statistics and long sums: `dtype`, but at least float32."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)


_barrier = jax.jit(jax.lax.optimization_barrier)


def fence[Tree](arrays: Tree) -> Tree:
    """The identity, across which XLA's CPU back end neither fuses nor reorders. It copies nothing.

    Left alone, XLA fuses a gather's producer into it and so computes each value once per reader. jax 0.10 drops
    a bare optimisation barrier before it fuses, but keeps a call that is marked as not to be inlined.
    """
    if platform() != "cpu":
        return arrays
    with set_xla_metadata(inlineable="false"):
        return _barrier(arrays)


def jit(function: Callable[..., Any], **settings: Any) -> Any:
    """`jax.jit` with tuned compiler options. JAX takes those only for an outermost program."""
    options = COMPILER_OPTIONS | CPU_OPTIONS if platform() == "cpu" else COMPILER_OPTIONS
    return jax.jit(function, compiler_options=options, **settings)
