"""The Vision Transformer (Dosovitskiy et al., 2021)."""

from functools import partial
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Float

from jaxvision.errors import InputError
from jaxvision.layers import Conv, Dense, LayerNorm, SelfAttention, drop_path, dropout, gelu, init
from jaxvision.layers.backend import wide
from jaxvision.models.network import Features, Images, Network

Tokens = Float[Array, "batch tokens width"]
Mask = Bool[Array, "#batch #heads tokens tokens"]  # True where a query (row) may attend to a key (column)
MOST_TOKEN_VALUES = 1 << 26


def sincos_positions(grid: int, width: int) -> Float[np.ndarray, "tokens width"]:
    """Zeros for the class token, then per patch: sin and cos of its column, sin and cos of its row."""
    frequencies = 10_000.0 ** (-np.arange(width // 4) / (width // 4))
    rows, columns = (np.outer(index, frequencies) for index in np.mgrid[:grid, :grid])
    table = np.concatenate([np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)], axis=1)
    return np.pad(table, [(1, 0), (0, 0)])


class Embedding(nn.Module):
    """Projects each patch to a token, puts the class token first and adds positions."""

    patch_size: int
    width: int
    learned: bool
    fast: bool

    @nn.compact
    def __call__(self, images: Images) -> Tokens:
        size, dtype = self.patch_size, wide(images.dtype)
        x = Conv(self.width, size, size, 0, True, init.lecun, init.zeros, self.fast, name="patches")(images)
        batch, grid = x.shape[:2]
        cls = self.param("cls", init.zeros, (1, 1, self.width), dtype).astype(x.dtype)
        x = jnp.concatenate([jnp.broadcast_to(cls, (batch, 1, self.width)), rearrange(x, "b h w c -> b (h w) c")], 1)
        if self.learned:
            return x + self.param("positions", init.normal(0.02), (1, *x.shape[1:]), dtype).astype(x.dtype)
        return x + jnp.asarray(sincos_positions(grid, self.width)[None], x.dtype)


class Block(nn.Module):
    """A pre-norm encoder block. With `keep`, it computes only that many leading tokens."""

    num_heads: int
    mlp_width: int
    eps: float
    dropout: float
    attention_dropout: float
    drop_path: float
    keep: int | None
    train: bool
    fast: bool

    @nn.compact
    def __call__(self, x: Tokens, mask: Mask | None) -> Tokens:
        dense = partial(Dense, kernel_init=init.xavier, bias_init=init.normal(1e-6), fast=self.fast)
        drop = partial(dropout, rate=self.dropout, train=self.train)
        attention = SelfAttention(self.num_heads, self.attention_dropout, self.fast, name="attention")

        y = attention(LayerNorm(self.eps, self.fast, name="norm1")(x), mask, self.train, self.keep)
        x = x[:, : self.keep] + drop_path(drop(y), self.drop_path, self.train)
        y = dense(self.mlp_width, name="fc1")(LayerNorm(self.eps, self.fast, name="norm2")(x))
        y = dense(x.shape[-1], name="fc2")(drop(gelu(y, self.fast)))
        return x + drop_path(drop(y), self.drop_path, self.train)


class ViT(Network):
    """Patches and a class token through encoder blocks, pooled, then normalised."""

    patch_size: int = 16
    width: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_width: int | None = None  # None: four times the width
    pool: Literal["cls", "mean"] = "cls"  # the class token, or the mean of all tokens including it
    eps: float = 1e-6  # of every LayerNorm
    positions: Literal["learned", "sincos"] = "learned"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    drop_path: float = 0.0  # stochastic depth, rising from 0 at the first block to this at the last

    @nn.compact
    def features(self, images: Images, train: bool = False, mask: Mask | None = None) -> Features:
        x = self.accept(images, exact=True)
        x = Embedding(self.patch_size, self.width, self.positions == "learned", self.fast, name="embed")(x)
        x = dropout(self.stage("embed", x), self.dropout, train)
        # Class-token pooling reads one token of the last block, so the rest matter only to an observer.
        observed = self.is_mutable_collection("intermediates") or self.is_mutable_collection("attention")
        only_cls = self.pool == "cls" and self.fast and not observed
        for index in range(self.depth):
            block = self.block(Block)(
                num_heads=self.num_heads,
                mlp_width=self.mlp_width or 4 * self.width,
                eps=self.eps,
                dropout=self.dropout,
                attention_dropout=self.attention_dropout,
                drop_path=self.drop_path * index / max(self.depth - 1, 1),
                keep=1 if only_cls and index == self.depth - 1 else None,
                train=train,
                fast=self.fast,
                name=f"block{index}",
            )
            x = self.stage(f"block{index}", block(x, mask))
        x = x[:, 0] if self.pool == "cls" else x.mean(1)
        return self.stage("norm", LayerNorm(self.eps, self.fast, name="norm")(x))

    @nn.nowrap
    def make_head(self) -> Dense:
        return Dense(self.num_classes, init.zeros, init.zeros, self.fast)

    @nn.nowrap
    def check_options(self) -> None:
        multiples = [
            ("image_size", self.image_size, self.patch_size, "patch_size"),
            ("width", self.width, self.num_heads, "num_heads"),
        ]
        if self.positions == "sincos":
            multiples.append(("width", self.width, 4, "sine-cosine positions"))
        for name, value, unit, reason in multiples:
            if value % unit:
                raise InputError(f"ViT's {name} is {value}, but must be a multiple of {unit} for {reason}.")
        if (patches := (self.image_size // self.patch_size) ** 2) * self.width > MOST_TOKEN_VALUES:
            raise InputError(
                f"ViT would hold {patches:,} patches of width {self.width}, past the limit of {MOST_TOKEN_VALUES:,} "
                "values an image. Use a smaller image_size or a larger patch_size."
            )
