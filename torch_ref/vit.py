"""The Vision Transformer (Dosovitskiy et al., 2021), with the options of DINOv2 (Oquab et al., 2024)."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torch_ref.network import Network, Presets, Stage, drop_path, unobserved


def sincos_positions(grid: int, width: int) -> Tensor:
    """Zeros for the class token, then per patch: sin and cos of its column, sin and cos of its row."""
    with torch.device("cpu"):  # no state dict holds this table, so it needs real values even under "meta"
        frequencies = 10_000.0 ** (-torch.arange(width // 4, dtype=torch.float64) / (width // 4))
        patches = torch.arange(grid * grid)[:, None]
    rows, columns = patches // grid * frequencies, patches % grid * frequencies
    return F.pad(torch.cat([columns.sin(), columns.cos(), rows.sin(), rows.cos()], dim=1), (0, 0, 1, 0))


class SelfAttention(nn.Module):
    """`nn.MultiheadAttention`'s weights and function, straight on the fused kernel."""

    def __init__(self, width: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads, self.dropout = num_heads, dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        qkv = F.linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(-1, (3, self.num_heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # each [batch, heads, tokens, head size]
        y = F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)
        return self.out_proj(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """A pre-norm encoder block."""

    def __init__(
        self,
        width: int,
        num_heads: int,
        mlp_width: int,
        eps: float,
        dropout: float,
        attention_dropout: float,
        drop_path: float,
        layer_scale: bool,
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.scale_1, self.scale_2 = (nn.Parameter(torch.full((width,), 1e-5)) if layer_scale else None for _ in "12")
        self.ln_1 = nn.LayerNorm(width, eps)
        self.self_attention = SelfAttention(width, num_heads, attention_dropout)
        self.dropout = nn.Dropout(dropout)
        self.ln_2 = nn.LayerNorm(width, eps)
        fc1, fc2 = nn.Linear(width, mlp_width), nn.Linear(mlp_width, width)
        for layer in (fc1, fc2):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.normal_(layer.bias, std=1e-6)
        self.mlp = nn.Sequential(fc1, nn.GELU(), nn.Dropout(dropout), fc2, nn.Dropout(dropout))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self._branch(self.dropout(self.self_attention(self.ln_1(x), mask)), self.scale_1)
        return x + self._branch(self.mlp(self.ln_2(x)), self.scale_2)

    def _branch(self, y: Tensor, scale: Tensor | None) -> Tensor:
        return drop_path(y if scale is None else y * scale, self.drop_path, self.training)


class Encoder(nn.Module):
    """Holds the positions, the blocks and the last norm under torchvision's keys."""

    pos_embedding: Tensor

    def __init__(self, grid: int, width: int, learned: bool, extra: int, blocks: list[Block], eps: float) -> None:
        super().__init__()
        if learned:
            self.pos_embedding = nn.Parameter(torch.empty(1, extra + grid * grid, width).normal_(std=0.02))
        else:
            self.register_buffer("pos_embedding", sincos_positions(grid, width)[None], persistent=False)
        self.layers = nn.ModuleDict({f"encoder_layer_{index}": block for index, block in enumerate(blocks)})
        self.ln = nn.LayerNorm(width, eps)


@dataclass(eq=False, repr=False, kw_only=True)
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

    def setup(self) -> None:
        self.class_token = nn.Parameter(torch.zeros(1, 1, self.width))
        if self.registers:
            self.register_tokens = nn.Parameter(torch.empty(1, self.registers, self.width).normal_(std=1e-6))
        self.conv_proj = nn.Conv2d(self.in_channels, self.width, self.patch_size, self.patch_size)
        blocks = [
            Block(
                self.width,
                num_heads=self.num_heads,
                mlp_width=self.mlp_width or 4 * self.width,
                eps=self.eps,
                dropout=self.dropout,
                attention_dropout=self.attention_dropout,
                drop_path=self.drop_path * index / max(self.depth - 1, 1),
                layer_scale=self.layer_scale,
            )
            for index in range(self.depth)
        ]
        self.grid = self.position_grid or self.image_size // self.patch_size
        self.encoder = Encoder(
            self.grid, self.width, self.positions == "learned", self.class_position, blocks, self.eps
        )
        features = 2 * self.width if self.pool == "cls+mean" else self.width
        self.heads = nn.Sequential(OrderedDict(head=nn.Linear(features, self.num_classes)))
        for weights in (*self.conv_proj.parameters(), *self.heads.parameters()):
            nn.init.zeros_(weights)
        nn.init.kaiming_normal_(self.conv_proj.weight, nonlinearity="linear")

    def forward(self, images: Tensor, stage: Stage = unobserved, mask: Tensor | None = None) -> Tensor:
        """`mask` is [batch or 1, heads or 1, tokens, tokens]: True where a query (row) may attend to a key."""
        maps = self.conv_proj(images)
        x = torch.cat([self.class_token.expand(maps.shape[0], -1, -1), maps.flatten(2).transpose(1, 2)], dim=1)
        x = x + self._positions(maps.shape[2:]).to(x)
        if self.registers:
            x = torch.cat([x[:, :1], self.register_tokens.expand(x.shape[0], -1, -1), x[:, 1:]], dim=1)
        x = F.dropout(stage("embed", x), self.dropout, self.training)
        for index, block in enumerate(self.encoder.layers.values()):
            x = stage(f"block{index}", block(x, mask))
        if self.pool == "cls+mean":
            x = self.encoder.ln(x)
            x = torch.cat([x[:, 0], x[:, 1 + self.registers :].mean(1)], dim=1)
        else:
            x = self.encoder.ln(x[:, 0] if self.pool == "cls" else x.mean(1))
        return stage("head", self.heads(stage("norm", x)))

    def _positions(self, size: tuple[int, ...]) -> Tensor:
        table = self.encoder.pos_embedding if self.class_position else F.pad(self.encoder.pos_embedding, (0, 0, 1, 0))
        if not self.position_grid or size == (self.grid, self.grid):
            return table
        patches = table[:, 1:].transpose(1, 2).unflatten(2, (self.grid, self.grid))
        patches = F.interpolate(patches, size, mode="bicubic", antialias=self.antialias)
        return torch.cat([table[:, :1], patches.flatten(2).transpose(1, 2)], dim=1)


_dinov2 = partial(ViT, patch_size=14, layer_scale=True, position_grid=37)
PRESETS: Presets = {
    "vit_compact": partial(
        ViT,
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
    "vit_ti16": partial(ViT, width=192, num_heads=3),
    "vit_s16": partial(ViT, width=384, num_heads=6),
    "vit_b16": ViT,
    "vit_b32": partial(ViT, patch_size=32),
    "vit_l16": partial(ViT, width=1024, depth=24, num_heads=16),
    "dinov2_s14": partial(_dinov2, width=384, num_heads=6),
    "dinov2_b14": _dinov2,
    "dinov2_l14": partial(_dinov2, width=1024, depth=24, num_heads=16),
}
