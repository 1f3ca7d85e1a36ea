"""Reductions whose gradient in `jax.numpy` is not PyTorch's at a tie or at zero."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvision.backend import wide

Axes = int | tuple[int, ...]


def _root(squares: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with gradient 0 at 0."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def length(x: Float[Array, "..."], axis: Axes, keepdims: bool = False) -> Float[Array, "..."]:
    """The Euclidean norm."""
    return _root(jnp.square(x.astype(wide(x.dtype))).sum(axis, keepdims=keepdims)).astype(x.dtype)


def deviation(x: Float[Array, "..."], axis: Axes, keepdims: bool = False, ddof: float = 0) -> Float[Array, "..."]:
    """The standard deviation."""
    return _root(x.astype(wide(x.dtype)).var(axis, keepdims=keepdims, correction=ddof)).astype(x.dtype)


def first_max(x: Float[Array, "..."], axis: int, keepdims: bool = False) -> Float[Array, "..."]:
    """The maximum. At a tie, the first place takes the whole gradient."""
    best = jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis)
    return best if keepdims else best.squeeze(axis)
