"""Multi-head self-attention."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float

from jaxvision.layers import init
from jaxvision.layers.backend import PRECISION, platform, wide
from jaxvision.layers.dense import Dense
from jaxvision.layers.dropout import dropout

Heads = Float[Array, "batch tokens heads size"]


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
        q, k, v = (rearrange(part, "b t (h d) -> b t h d", h=self.num_heads) for part in jnp.split(qkv, 3, -1))
        q = q[:, :queries]
        observed = self.is_mutable_collection("attention")
        if self.fast and mask is None and not (train and self.dropout) and not observed and _cudnn_takes(q, k):
            y = _flash_attention(q, k, v)
        else:
            weights = _weights(q, k, None if mask is None else mask[..., :queries, :])
            if not self.is_initializing():
                self.sow("attention", "weights", weights)
            y = jnp.einsum("bhqk,bkhd->bqhd", dropout(weights, self.dropout, train), v, precision=PRECISION)
        y = rearrange(y, "b t h d -> b t (h d)")
        return Dense(width, bias_init=init.zeros, fast=self.fast, name="out")(y)


def _weights(q: Heads, k: Heads, mask: Bool[Array, "#batch #heads q k"] | None) -> Float[Array, "batch heads q k"]:
    """Written out, since `jax.nn.dot_product_attention` takes its softmax in float32 even for float64 input."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k, precision=PRECISION)
    where = None if mask is None else jnp.broadcast_to(mask, scores.shape)
    return jax.nn.softmax(scores.astype(wide(q.dtype)), where=where).astype(q.dtype)


@jax.custom_vjp
def _flash_attention(q: Heads, k: Heads, v: Heads) -> Heads:
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")


def _even_flash_attention(q: Heads, k: Heads, v: Heads) -> Heads:
    """JAX refuses to differentiate cuDNN's kernel at an odd length such as 197, so this adds one unread token."""
    batch, tokens = q.shape[:2]
    q, k, v = (jnp.pad(x, [(0, 0), (0, tokens % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    lengths = jnp.full(batch, tokens, jnp.int32) if tokens % 2 else None
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation="cudnn")[:, :tokens]


_flash_attention.defvjp(partial(jax.vjp, _even_flash_attention), lambda pull_back, g: pull_back(g))


def _cudnn_takes(q: Heads, k: Heads) -> bool:
    """Flash attention needs 16 bits, a head size that suits it, and an NVIDIA card from Ampere on."""
    if platform() != "gpu" or q.dtype.itemsize != 2 or q.shape != k.shape or q.shape[-1] % 8 or q.shape[-1] > 128:
        return False
    device = jax.local_devices(backend="gpu")[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
