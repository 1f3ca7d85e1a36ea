"""Activations."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxvision.backend import FEW_CHANNELS, fence, wide
from jaxvision.layers.lowerings import choose


def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`max(x, 0)`, with gradient 0 at 0."""
    return choose(_relu if x.shape[-1] >= FEW_CHANNELS else jax.nn.relu, _plain_relu)(x)


def _plain_relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(x <= 0, 0, x)  # a maximum that XLA fuses into a sum can lose a NaN


@jax.custom_jvp
def _relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return fence(jnp.maximum(x, 0))


@_relu.defjvp
def _relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Reads the mask off the output, so that the input need never be stored."""
    y = _relu(*primals)
    return y, jnp.where(y > 0, tangents[0], 0)


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact GELU, by PyTorch's formula. JAX's default is the tanh form, and its exact one uses a slower erfc."""
    return choose(_lean_gelu, _gelu)(x)


@jax.jit
def _gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    y = x.astype(wide(x.dtype))
    return (0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))).astype(x.dtype)


@jax.jit
def _gelu_backward(x: Array, g: Array) -> tuple[Array]:
    x, g = fence((x, g))  # takes the error function anew, instead of holding on to the forward pass's
    return jax.vjp(_gelu, x)[1](g)


_lean_gelu = jax.custom_vjp(_gelu)
_lean_gelu.defvjp(lambda x: (_gelu(x), x), _gelu_backward)


def leaky_relu(x: Float[Array, "*shape"], slope: float | Float[Array, "..."] = 0.01) -> Float[Array, "*shape"]:
    """`x` above 0, else `slope * x`. Unlike JAX's, its gradient at 0 is the slope."""
    return jnp.where(x > 0, x, slope * x)


def softplus(x: Float[Array, "*shape"], beta: float = 1, threshold: float = 20) -> Float[Array, "*shape"]:
    """`torch.nn.Softplus`, which is the identity past the threshold."""
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def clamp(x: Float[Array, "*shape"], low: ArrayLike | None, high: ArrayLike | None = None) -> Float[Array, "*shape"]:
    """`torch.clamp`. A value on a bound keeps its whole gradient, of which `jnp.clip` passes half."""
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def absolute(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`|x|`, with gradient 0 at 0."""
    return x * jnp.sign(x)
