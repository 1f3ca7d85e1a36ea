"""What the lowering rules ask about the machine, and the dtypes that layers share."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# True float32. Left alone, recent NVIDIA cards round the operands to TF32. 16-bit products are unaffected.
PRECISION = jax.lax.Precision.HIGHEST


def platform() -> str:
    """Where the program being traced will run: "cpu", "gpu" or "tpu". Honours `jax.default_device`."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()


def wide(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of weights, statistics and long sums: `dtype`, but at least float32."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)
