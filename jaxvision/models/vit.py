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
from jaxvision.models.network import Family, Features, Images, Network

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

    @nn.compact
    def __call__(self, images: Images) -> Tokens:
        size, dtype = self.patch_size, jnp.promote_types(images.dtype, jnp.float32)
        x = Conv(self.width, size, stride=size, kernel_init=init.lecun, bias_init=init.zeros, name="patches")(images)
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

    @nn.compact
    def __call__(self, x: Tokens, train: bool, mask: Mask | None, keep: int | None) -> Tokens:
        dense = partial(Dense, kernel_init=init.xavier, bias_init=init.normal(1e-6))
        drop = partial(dropout, rate=self.dropout, train=train)

        y = LayerNorm(self.eps, name="norm1")(x)
        y = SelfAttention(self.num_heads, dropout=self.attention_dropout, name="attention")(y, mask, train, keep)
        x = x[:, :keep] + drop_path(drop(y), self.drop_path, train)

        y = LayerNorm(self.eps, name="norm2")(x)
        y = drop(gelu(dense(self.mlp_width, name="fc1")(y)))
        y = drop(dense(x.shape[-1], name="fc2")(y))
        return x + drop_path(y, self.drop_path, train)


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
    def body(self, images: Images, train: bool, mask: Mask | None = None) -> Features:
        x = self.accept(images, exact=True)
        x = Embedding(self.patch_size, self.width, learned=self.positions == "learned", name="embed")(x)
        x = dropout(self.stage("embed", x), self.dropout, train)
        for index in range(self.depth):
            block = Block(
                num_heads=self.num_heads,
                mlp_width=self.mlp_width or 4 * self.width,
                eps=self.eps,
                dropout=self.dropout,
                attention_dropout=self.attention_dropout,
                drop_path=self.drop_path * index / max(self.depth - 1, 1),
                name=f"block{index}",
            )
            # Of the last block's tokens, class-token pooling reads only the first.
            keep = 1 if self.pool == "cls" and index == self.depth - 1 and not self.observed else None
            x = self.stage(f"block{index}", self.residual(block, x, train, mask, keep))
        x = x[:, 0] if self.pool == "cls" else x.mean(1)
        return self.stage("norm", LayerNorm(self.eps, name="norm")(x))

    @nn.nowrap
    def make_head(self) -> Dense:
        return Dense(self.num_classes, kernel_init=init.zeros, bias_init=init.zeros)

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


FAMILY = Family(
    presets={
        "vit_compact": ViT(
            num_classes=10,
            image_size=32,
            patch_size=4,
            width=128,
            depth=6,
            num_heads=4,
            mlp_width=256,
            pool="mean",
            positions="sincos",
        ),
        "vit_ti16": ViT(width=192, num_heads=3),
        "vit_s16": ViT(width=384, num_heads=6),
        "vit_b16": ViT(),
        "vit_b32": ViT(patch_size=32),
        "vit_l16": ViT(width=1024, depth=24, num_heads=16),
    },
    narrow={"image_size": 24, "patch_size": 8, "width": 48, "depth": 2, "num_heads": 3, "mlp_width": 80},
    residual=True,
    from_scratch={"learning_rate": 5e-4, "beta2": 0.99, "clip": 1},
    # Adam moves every weight about equally far, and a trained ViT's vectors are 5 to 20 times the size of its kernels.
    fine_tuning={
        "learning_rate": 8e-5,
        "momentum": 0.8,
        "layer_decay": 0.9,
        "head_rate": 40,
        "vector_rate": 15,
        "warmup": 0.15,
    },
    # A short fine-tuning ends better with more updates.
    small_batch=lambda model, pretrained: 8 if pretrained or model.width >= 768 else 16,
)
