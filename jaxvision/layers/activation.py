"""Activations."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvision.backend import FEW_CHANNELS, fence, wide
from jaxvision.layers.lowerings import choose


def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`max(x, 0)`, with gradient 0 at 0."""
    return choose(_relu, jax.nn.relu)(x) if x.shape[-1] >= FEW_CHANNELS else jax.nn.relu(x)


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
