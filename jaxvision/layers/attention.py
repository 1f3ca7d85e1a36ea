"""Multi-head self-attention."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float, Shaped

from jaxvision.backend import PRECISION, fence, is_ampere_or_later, platform, wide
from jaxvision.layers import init
from jaxvision.layers.dense import Dense
from jaxvision.layers.dropout import dropout
from jaxvision.layers.lowerings import choose
from jaxvision.layers.lowerings.matmul import a_b, a_bt, at_b

Heads = Float[Array, "batch tokens heads size"]
Mask = Shaped[Array, "#batch #heads q k"]  # True where a query may attend, or floats to add to the scores


class SelfAttention(nn.Module):
    """`torch.nn.MultiheadAttention`, with queries, keys and values in one projection in that order."""

    num_heads: int
    dropout: float = 0.0

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        mask: Bool[Array, "#batch #heads tokens tokens"] | None,
        train: bool,
        queries: int | None = None,
    ) -> Float[Array, "batch queries width"]:
        width = x.shape[-1]
        qkv = Dense(3 * width, kernel_init=init.xavier, bias_init=init.zeros, name="qkv")(x)
        q, k, v = (rearrange(part, "b t (h d) -> b t h d", h=self.num_heads) for part in jnp.split(qkv, 3, -1))
        mask = None if mask is None else mask[..., :queries, :]
        y = attend(q[:, :queries], k, v, mask, rate=self.dropout, train=train, observer=self)
        return Dense(width, bias_init=init.zeros, name="out")(rearrange(y, "b t h d -> b t (h d)"))


def attend(
    q: Heads,
    k: Heads,
    v: Heads,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    rate: float = 0.0,
    train: bool = False,
    observer: nn.Module | None = None,
) -> Heads:
    """`torch.nn.functional.scaled_dot_product_attention`, with tokens before heads. `rate` is its dropout.

    If the collection "attention" is mutable, `observer` sows the weights there.
    """
    q = q if scale is None else q * (scale * q.shape[-1] ** 0.5)
    observed = observer is not None and observer.is_mutable_collection("attention")
    fused = choose(fast=True, plain=False) and mask is None and not (train and rate) and not observed
    if fused and _cudnn_takes(q, k, v):
        return _flash_attention(q, k, v)
    if fused and platform() == "cpu":
        return lean_attention(q, k, v)
    weights = _weights(q, k, mask)
    if observer is not None and not observer.is_initializing():
        observer.sow("attention", "weights", weights)
    return jnp.einsum("bhqk,bkhd->bqhd", dropout(weights, rate, train), v, precision=PRECISION)


def _weights(q: Heads, k: Heads, mask: Mask | None) -> Float[Array, "batch heads q k"]:
    """Written out, since `jax.nn.dot_product_attention` takes its softmax in float32 even for float64 input."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k, precision=PRECISION)
    scores = scores.astype(wide(q.dtype))
    where = None if mask is None else jnp.broadcast_to(mask, scores.shape)
    if where is not None and where.dtype != bool:
        scores, where = scores + where.astype(scores.dtype), None
    return jax.nn.softmax(scores, where=where).astype(q.dtype)


@jax.custom_vjp
def lean_attention(q: Heads, k: Heads, v: Heads) -> Heads:
    """For a CPU. Softmax's division and its gradient's sums act on the output, which is smaller than the weights."""
    return _lean_forward(q, k, v)[0]


@jax.jit
def _lean_forward(q: Heads, k: Heads, v: Heads) -> tuple[Heads, tuple[Array, ...]]:
    q, k_t, v = fence((_by_head(q * q.shape[-1] ** -0.5), _by_head(k).mT, _by_head(v)))
    scores = fence(a_b(q, k_t))
    weights = fence(jnp.exp(scores - fence(scores.max(-1))[..., None]).astype(q.dtype))
    share = fence(1 / weights.sum(-1, dtype=scores.dtype))[..., None]
    y = _by_head(a_b(weights, v) * share).astype(q.dtype)
    return y, (q, k_t, v, weights, share, y)


@jax.jit
def _lean_backward(saved: tuple[Array, ...], g: Heads) -> tuple[Heads, ...]:
    (q, k_t, v, weights, share, y), g = fence((saved, g))
    g = (g.astype(share.dtype) * _by_head(share)).astype(q.dtype)
    g, mean = fence((_by_head(g), jnp.sum(g.astype(share.dtype) * y, -1).mT))
    d_scores = (weights * (a_bt(g, v) - mean[..., None])).astype(q.dtype)
    dq, dk, dv = fence((a_bt(d_scores, k_t), at_b(d_scores, q), at_b(weights, g)))
    return tuple(_by_head(d).astype(q.dtype) for d in (dq * q.shape[-1] ** -0.5, dk, dv))


def _by_head(x: Float[Array, "batch a b size"]) -> Float[Array, "batch b a size"]:
    """Puts the heads before the tokens, or back."""
    return x.swapaxes(1, 2)


lean_attention.defvjp(_lean_forward, _lean_backward)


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


def _cudnn_takes(q: Heads, k: Heads, v: Heads) -> bool:
    """Flash attention needs 16 bits, a head size that suits it, and an NVIDIA card from Ampere on."""
    size, alike = q.shape[-1], q.shape == k.shape == v.shape
    return q.dtype.itemsize == 2 and alike and size % 8 == 0 and size <= 128 and is_ampere_or_later()
