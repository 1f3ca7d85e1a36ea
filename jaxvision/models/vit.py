"""The Vision Transformer (Dosovitskiy et al., 2021), with the options of DINOv2 (Oquab et al., 2024)."""

import math
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxvision.errors import InputError
from jaxvision.layers import Conv, Dense, LayerNorm, SelfAttention, drop_path, dropout, gelu, init, layer_scale, resize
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


def resample_positions(
    table: Float[ArrayLike, "1 tokens width"], grid: int | tuple[int, int], antialias: bool = True
) -> Float[Array, "1 tokens2 width"]:
    """Bicubic resampling of the patches' square to this grid, as timm does it. A class token keeps its position."""
    table = jnp.asarray(table)
    old = math.isqrt(table.shape[1])
    patches = resize(table[:, -(old**2) :].reshape(1, old, old, -1), grid, method="bicubic", antialias=antialias)
    return jnp.concatenate([table[:, : -(old**2)], rearrange(patches, "1 h w c -> 1 (h w) c")], 1)


class Embedding(nn.Module):
    """Projects each patch to a token and adds positions. The class token and any registers come first."""

    patch_size: int
    width: int
    learned: bool
    class_position: bool
    position_grid: int | None
    antialias: bool
    registers: int

    @nn.compact
    def __call__(self, images: Images) -> Tokens:
        size, dtype = self.patch_size, jnp.promote_types(images.dtype, jnp.float32)
        x = Conv(self.width, size, stride=size, kernel_init=init.lecun, bias_init=init.zeros, name="patches")(images)

        def tokens(name: str, initial: Any, count: int) -> Tokens:
            own = self.param(name, initial, (1, count, self.width), dtype).astype(x.dtype)
            return jnp.broadcast_to(own, (x.shape[0], count, self.width))

        positions = self._positions(x.shape[1], x.shape[2], dtype).astype(x.dtype)
        x = jnp.concatenate([tokens("cls", init.zeros, 1), rearrange(x, "b h w c -> b (h w) c")], 1) + positions
        if self.registers:
            return jnp.concatenate([x[:, :1], tokens("registers", init.normal(1e-6), self.registers), x[:, 1:]], 1)
        return x

    @nn.nowrap
    def _positions(self, rows: int, columns: int, dtype: Any) -> Float[Array, "1 tokens width"]:
        if not self.learned:
            return jnp.asarray(sincos_positions(rows, self.width)[None], dtype)
        grid = self.position_grid or rows
        table = self.param("positions", init.normal(0.02), (1, self.class_position + grid**2, self.width), dtype)
        table = table if self.class_position else jnp.pad(table, [(0, 0), (1, 0), (0, 0)])
        return table if (rows, columns) == (grid, grid) else resample_positions(table, (rows, columns), self.antialias)


class Block(nn.Module):
    """A pre-norm encoder block. With `keep`, it computes only that many leading tokens."""

    num_heads: int
    mlp_width: int
    eps: float
    dropout: float
    attention_dropout: float
    drop_path: float
    layer_scale: bool

    @nn.compact
    def __call__(self, x: Tokens, train: bool, mask: Mask | None, keep: int | None) -> Tokens:
        dense = partial(Dense, kernel_init=init.xavier, bias_init=init.normal(1e-6))
        drop = partial(dropout, rate=self.dropout, train=train)

        def branch(y: Tokens, scale: str) -> Tokens:
            y = layer_scale(y, self.param(scale, init.constant(1e-5), y.shape[-1:])) if self.layer_scale else y
            return drop_path(y, self.drop_path, train)

        y = LayerNorm(self.eps, name="norm1")(x)
        y = SelfAttention(self.num_heads, dropout=self.attention_dropout, name="attention")(y, mask, train, keep)
        x = x[:, :keep] + branch(drop(y), "scale1")

        y = LayerNorm(self.eps, name="norm2")(x)
        y = drop(gelu(dense(self.mlp_width, name="fc1")(y)))
        y = drop(dense(x.shape[-1], name="fc2")(y))
        return x + branch(y, "scale2")


class ViT(Network):
    """Patches and a class token through encoder blocks, pooled, then normalised."""

    patch_size: int = 16
    width: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_width: int | None = None  # None: four times the width
    # The class token; the mean of all tokens including it; or, each normalised first, it beside the patches' mean.
    pool: Literal["cls", "mean", "cls+mean"] = "cls"
    eps: float = 1e-6  # of every LayerNorm
    positions: Literal["learned", "sincos"] = "learned"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    drop_path: float = 0.0  # stochastic depth, rising from 0 at the first block to this at the last
    layer_scale: bool = False  # a learned weight for each channel of each residual branch
    registers: int = 0  # learned tokens that have no position and that no pool but "mean" reads
    class_position: bool = True  # whether the learned table has a row for the class token
    position_grid: int | None = None  # the side of that table, if it is resampled to fit images of any size
    antialias: bool = True  # in that resampling, which is bicubic

    @nn.compact
    def body(self, images: Images, train: bool, mask: Mask | None = None) -> Features:
        x = self.accept(images, smallest=self.patch_size, exact=not self.position_grid)
        embed = Embedding(
            self.patch_size,
            self.width,
            learned=self.positions == "learned",
            class_position=self.class_position,
            position_grid=self.position_grid,
            antialias=self.antialias,
            registers=self.registers,
            name="embed",
        )
        x = dropout(self.stage("embed", embed(x)), self.dropout, train)
        for index in range(self.depth):
            block = Block(
                num_heads=self.num_heads,
                mlp_width=self.mlp_width or 4 * self.width,
                eps=self.eps,
                dropout=self.dropout,
                attention_dropout=self.attention_dropout,
                drop_path=self.drop_path * index / max(self.depth - 1, 1),
                layer_scale=self.layer_scale,
                name=f"block{index}",
            )
            # Of the last block's tokens, class-token pooling reads only the first.
            keep = 1 if self.pool == "cls" and index == self.depth - 1 and not self.observed else None
            x = self.stage(f"block{index}", self.residual(block, x, train, mask, keep))
        norm = LayerNorm(self.eps, name="norm")
        if self.pool == "cls+mean":
            x = norm(x)
            return self.stage("norm", jnp.concatenate([x[:, 0], x[:, 1 + self.registers :].mean(1)], 1))
        return self.stage("norm", norm(x[:, 0] if self.pool == "cls" else x.mean(1)))

    @nn.nowrap
    def make_head(self) -> Dense:
        return Dense(self.num_classes, kernel_init=init.zeros, bias_init=init.zeros)

    @nn.nowrap
    def check_options(self) -> None:
        multiples = [
            ("image_size", self.image_size, 1 if self.position_grid else self.patch_size, "patch_size"),
            ("width", self.width, self.num_heads, "num_heads"),
        ]
        if self.positions == "sincos":
            multiples.append(("width", self.width, 4, "sine-cosine positions"))
            if self.position_grid or not self.class_position:
                raise InputError("position_grid and class_position are options of learned positions. Leave them out.")
        for name, value, unit, reason in multiples:
            if value % unit:
                raise InputError(f"ViT's {name} is {value}, but must be a multiple of {unit} for {reason}.")
        if (patches := (self.image_size // self.patch_size) ** 2) * self.width > MOST_TOKEN_VALUES:
            raise InputError(
                f"ViT would hold {patches:,} patches of width {self.width}, past the limit of {MOST_TOKEN_VALUES:,} "
                "values an image. Use a smaller image_size or a larger patch_size."
            )


_dinov2: Any = partial(ViT, patch_size=14, layer_scale=True, position_grid=37)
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
        "dinov2_s14": _dinov2(width=384, num_heads=6),
        "dinov2_b14": _dinov2(),
        "dinov2_l14": _dinov2(width=1024, depth=24, num_heads=16),
    },
    narrow={"image_size": 24, "patch_size": 8, "width": 48, "depth": 2, "num_heads": 3, "mlp_width": 80},
    residual=True,
    from_scratch={"learning_rate": 5e-4, "beta2": 0.99, "clip": 1},
    # Adam moves every weight about equally far, and a trained ViT's vectors are 5 to 20 times the size of its kernels.
    # DINOv2, which layer scale gives away, loses its features at the others' rate.
    fine_tuning=lambda model: {
        "learning_rate": 2e-5 if model.layer_scale else 8e-5,
        "momentum": 0.8,
        "layer_decay": 0.9,
        "head_rate": 160 if model.layer_scale else 40,
        "vector_rate": 1 if model.layer_scale else 15,
        "warmup": 0.15,
    },
    # A short fine-tuning ends better with more updates.
    small_batch=lambda model, pretrained: 8 if pretrained or model.width >= 768 else 16,
)
