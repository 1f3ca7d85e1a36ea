"""ConvNeXt (Liu et al., 2022)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torch_ref.network import Network, Presets, Stage, drop_path, unobserved

EPS = 1e-6


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over each pixel's channels, for maps that have them first."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Block(nn.Module):
    """A 7x7 depthwise convolution and a transformer's MLP, added to their input."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.layer_scale = nn.Parameter(torch.full((width, 1, 1), 1e-6))
        self.block = nn.ModuleDict(  # under torchvision's numbers
            {
                "0": nn.Conv2d(width, width, 7, padding=3, groups=width),
                "2": nn.LayerNorm(width, EPS),
                "3": nn.Linear(width, 4 * width),
                "5": nn.Linear(4 * width, width),
            }
        )

    def forward(self, x: Tensor) -> Tensor:
        conv, norm, fc1, fc2 = self.block.values()
        y = fc2(F.gelu(fc1(norm(conv(x).permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)
        return x + drop_path(self.layer_scale * y, self.drop_path, self.training)


@dataclass(eq=False, repr=False, kw_only=True)
class ConvNeXt(Network):
    """A stem of patches, then four groups of blocks. Each group after the first halves the map."""

    depths: tuple[int, int, int, int] = (3, 3, 9, 3)  # blocks in each group
    width: int = 96  # of the first group; it doubles with each group
    eps: float = EPS  # of the last LayerNorm
    drop_path: float = 0.0  # stochastic depth, rising from 0 at the first block to this at the last

    def setup(self) -> None:
        self.features = nn.Sequential()
        for group, depth in enumerate(self.depths):
            width, first = self.width << group, sum(self.depths[:group])
            if group:
                entry = nn.Sequential(ChannelNorm(width // 2, EPS), nn.Conv2d(width // 2, width, 2, 2))
            else:
                entry = nn.Sequential(nn.Conv2d(self.in_channels, width, 4, 4), ChannelNorm(width, EPS))
            rates = (self.drop_path * (first + index) / (sum(self.depths) - 1) for index in range(depth))
            self.features.extend([entry, nn.Sequential(*(Block(width, rate) for rate in rates))])
        self.classifier = nn.Sequential(nn.LayerNorm(width, self.eps), nn.Flatten(), nn.Linear(width, self.num_classes))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, images: Tensor, stage: Stage = unobserved) -> Tensor:
        x = images
        for group in range(1, 5):
            x = stage(f"down{group}" if group > 1 else "stem", self.features[2 * group - 2](x))
            for index, block in enumerate(self.features[2 * group - 1].children()):
                x = stage(f"block{group}_{index}", block(x))
        x = stage("norm", self.classifier[0](stage("avgpool", x.mean((2, 3)))))
        return stage("head", self.classifier[2](x))


PRESETS: Presets = {
    "convnext_atto": partial(ConvNeXt, depths=(2, 2, 6, 2), width=40),
    "convnext_tiny": ConvNeXt,
    "convnext_small": partial(ConvNeXt, depths=(3, 3, 27, 3)),
    "convnext_base": partial(ConvNeXt, depths=(3, 3, 27, 3), width=128),
    "convnext_large": partial(ConvNeXt, depths=(3, 3, 27, 3), width=192),
}
