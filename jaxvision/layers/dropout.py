"""Dropout, stochastic depth and noise. All draw from the "dropout" random stream."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def dropout(x: Float[Array, "*shape"], rate: float, train: bool, along: tuple[int, ...] = ()) -> Float[Array, "*shape"]:
    """`torch.nn.Dropout`, with one draw for all places `along` those axes. Call it inside a compact method."""
    return nn.Dropout(rate, along, deterministic=not train)(x)


def drop_path(x: Float[Array, "batch *rest"], rate: float, train: bool) -> Float[Array, "batch *rest"]:
    """Stochastic depth: drops a residual branch for whole examples. Call it inside a compact method."""
    return nn.Dropout(rate, broadcast_dims=range(1, x.ndim), deterministic=not train)(x)


class Noise(nn.Module):
    """Random numbers in training, and zeros otherwise. A "bernoulli" draw is one with the probability `p`."""

    kind: Literal["uniform", "normal", "bernoulli"]
    p: float = 0.5

    def __call__(self, shape: tuple[int, ...], train: bool) -> Float[Array, "*shape"]:
        if not train:
            return jnp.zeros(shape)
        x = (jax.random.normal if self.kind == "normal" else jax.random.uniform)(self.make_rng("dropout"), shape)
        return (x < self.p).astype(x.dtype) if self.kind == "bernoulli" else x


def noise(
    kind: Literal["uniform", "normal", "bernoulli"], shape: tuple[int, ...], train: bool, p: float = 0.5
) -> Array:
    """`Noise` as a function. Call it inside a compact method."""
    return Noise(kind, p)(shape, train)
