"""Multi-head self-attention."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float

from jaxvision.layers import init
from jaxvision.layers.backend import PRECISION, wide
from jaxvision.layers.dense import Dense
from jaxvision.layers.dropout import dropout


class SelfAttention(nn.Module):
    """`torch.nn.MultiheadAttention`, with queries, keys and values in one projection in that order."""

    num_heads: int
    dropout: float = 0.0
    fast: bool = True

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        mask: Bool[Array, "#batch #heads tokens tokens"] | None,
        train: bool,
        queries: int | None = None,
    ) -> Float[Array, "batch queries width"]:
        width = x.shape[-1]
        qkv = Dense(3 * width, init.xavier, init.zeros, self.fast, name="qkv")(x)
        q, k, v = rearrange(qkv, "b t (three h d) -> three b t h d", three=3, h=self.num_heads)
        q = q[:, :queries]
        scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k, precision=PRECISION)
        where = None if mask is None else jnp.broadcast_to(mask[..., :queries, :], scores.shape)
        weights = jax.nn.softmax(scores.astype(wide(x.dtype)), where=where).astype(x.dtype)
        if not self.is_initializing():
            self.sow("attention", "weights", weights)
        y = jnp.einsum("bhqk,bkhd->bqhd", dropout(weights, self.dropout, train), v, precision=PRECISION)
        y = rearrange(y, "b t h d -> b t (h d)")
        return Dense(width, bias_init=init.zeros, fast=self.fast, name="out")(y)
