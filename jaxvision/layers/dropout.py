"""Dropout and stochastic depth. Both draw from the "dropout" random stream."""

import flax.linen as nn
from jaxtyping import Array, Float


def dropout(x: Float[Array, "*shape"], rate: float, train: bool) -> Float[Array, "*shape"]:
    """`torch.nn.Dropout`. Call it inside a compact method."""
    return nn.Dropout(rate, deterministic=not train)(x)


def drop_path(x: Float[Array, "batch *rest"], rate: float, train: bool) -> Float[Array, "batch *rest"]:
    """Stochastic depth: drops a residual branch for whole examples. Call it inside a compact method."""
    return nn.Dropout(rate, broadcast_dims=range(1, x.ndim), deterministic=not train)(x)
