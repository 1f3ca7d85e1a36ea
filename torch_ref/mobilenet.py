"""Networks of inverted residuals: MobileNetV3 (Howard et al., 2019) and EfficientNet (Tan and Le, 2019)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torch_ref.network import Network, Presets, Stage, drop_path, unobserved

Maker = Callable[..., nn.Module]

# Each block's kernel size, hidden channels, output channels and stride; then "s" to squeeze, and "h" for hard swish.
V3 = {
    "v3-large": "3 16 16 1 -, 3 64 24 2 -, 3 72 24 1 -, 5 72 40 2 s, 5 120 40 1 s, 5 120 40 1 s, 3 240 80 2 h, "
    "3 200 80 1 h, 3 184 80 1 h, 3 184 80 1 h, 3 480 112 1 sh, 3 672 112 1 sh, 5 672 160 2 sh, 5 960 160 1 sh, "
    "5 960 160 1 sh",
    "v3-small": "3 16 16 2 s, 3 72 24 2 -, 3 88 24 1 -, 5 96 40 2 sh, 5 240 40 1 sh, 5 240 40 1 sh, 5 120 48 1 sh, "
    "5 144 48 1 sh, 5 288 96 2 sh, 5 576 96 1 sh, 5 576 96 1 sh",
}
# Each group's kernel size, count of blocks, output channels and first stride.
EFFICIENT = [(3, 1, 16, 1), (3, 2, 24, 2), (5, 2, 40, 2), (3, 3, 80, 2), (5, 3, 112, 1), (5, 4, 192, 2), (3, 1, 320, 1)]


def rounded(channels: float) -> int:
    """The nearest multiple of 8, but at least nine tenths of `channels`."""
    nearest = max(8, 8 * math.floor(channels / 8 + 0.5))
    return nearest + 8 * (nearest < 0.9 * channels)


def hard_sigmoid(x: Tensor) -> Tensor:
    """PyTorch's own has a float32 sixth in its gradient, whatever the dtype."""
    return F.relu6(x + 3) / 6 if x.dtype == torch.float64 else F.hardsigmoid(x)


class Squeeze(nn.Module):
    """Squeeze-and-excitation: weighs each channel by what the whole map holds."""

    def __init__(self, channels: int, width: int, efficient: bool) -> None:
        super().__init__()
        self.fc1, self.fc2, self.efficient = nn.Conv2d(channels, width, 1), nn.Conv2d(width, channels, 1), efficient

    def forward(self, x: Tensor) -> Tensor:
        y = self.fc1(x.mean((2, 3), keepdim=True))
        return x * (self.fc2(F.silu(y)).sigmoid() if self.efficient else hard_sigmoid(self.fc2(F.relu(y))))


class InvertedResidual(nn.Module):
    """Widens, filters each channel, squeezes and narrows. Where the shapes agree, that is added to the input."""

    def __init__(self, block: nn.Sequential, adds: bool, drop_path: float) -> None:
        super().__init__()
        self.block, self.adds, self.drop_path = block, adds, drop_path

    def forward(self, x: Tensor) -> Tensor:
        return x + drop_path(self.block(x), self.drop_path, self.training) if self.adds else self.block(x)


@dataclass(eq=False, repr=False, kw_only=True)
class MobileNet(Network):
    """A stem, inverted residuals, and a wide 1x1 convolution. MobileNetV3 has a hidden layer after the pool."""

    design: Literal["v3-large", "v3-small", "efficient"] = "v3-large"
    width_percent: int = 100  # of the design's channels
    depth_percent: int = 100  # of the blocks in each group, rounded up
    eps: float = 1e-3  # of every BatchNorm
    momentum: float = 0.1  # likewise
    dropout: float = 0.2  # before the head
    drop_path: float = 0.0  # stochastic depth: the nth of `layers` has n / layers of this, from n = 0

    def setup(self) -> None:
        (self._efficientnet if self.design == "efficient" else self._mobilenet_v3)()
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
            elif isinstance(layer, nn.Linear) and self.design == "efficient":
                nn.init.uniform_(layer.weight, -(self.num_classes**-0.5), self.num_classes**-0.5)
            elif isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.01)
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor, stage: Stage = unobserved) -> Tensor:
        x = stage("stem", self.features[0](images))
        for index, block in enumerate(x for x in self.features.modules() if isinstance(x, InvertedResidual)):
            x = stage(f"block{index}", block(x))
        x = stage("avgpool", stage("widen", self.features[-1](x)).mean((2, 3)))
        if self.design != "efficient":
            x = stage("hidden", self.classifier[1](self.classifier[0](x)))
        return stage("head", self.classifier[-1](self.classifier[-2](x)))

    def _mobilenet_v3(self) -> None:
        inputs, rows = self._scaled(16), [row.split() for row in V3[self.design].split(",")]
        groups = [list(group) for _, group in groupby(rows, lambda row: row[2])]
        rows = [row for group in groups for row in group[: math.ceil(len(group) * self.depth_percent / 100)]]
        self.features = nn.Sequential(self._conv(self.in_channels, inputs, nn.Hardswish, 3, 2))
        for index, (size, wide, narrow, stride, marks) in enumerate(rows):
            hidden, outputs = self._scaled(int(wide)), self._scaled(int(narrow))
            channels = inputs, hidden, rounded(hidden // 4) if "s" in marks else 0, outputs
            activation, share = nn.Hardswish if "h" in marks else nn.ReLU, index / (len(rows) + 1)
            self.features.append(self._block(channels, int(size), int(stride), activation, share))
            inputs = outputs
        self.features.append(self._conv(inputs, 6 * inputs, nn.Hardswish))
        hidden = self._scaled(1280 if self.design == "v3-large" else 1024)
        self.classifier = nn.Sequential(
            nn.Linear(6 * inputs, hidden), nn.Hardswish(), nn.Dropout(self.dropout), nn.Linear(hidden, self.num_classes)
        )

    def _efficientnet(self) -> None:
        inputs, counts = self._scaled(32), [math.ceil(row[1] * self.depth_percent / 100) for row in EFFICIENT]
        self.features = nn.Sequential(self._conv(self.in_channels, inputs, nn.SiLU, 3, 2))
        for group, (size, _, narrow, stride) in enumerate(EFFICIENT):
            self.features.append(blocks := nn.Sequential())
            for index in range(counts[group]):
                channels = inputs, (6 if group else 1) * inputs, inputs // 4, self._scaled(narrow)
                share = (sum(counts[:group]) + index) / sum(counts)
                blocks.append(self._block(channels, size, 1 if index else stride, nn.SiLU, share))
                inputs = channels[-1]
        self.features.append(self._conv(inputs, 4 * inputs, nn.SiLU))
        self.classifier = nn.Sequential(nn.Dropout(self.dropout), nn.Linear(4 * inputs, self.num_classes))

    def _block(self, channels: tuple[int, ...], size: int, stride: int, activation: Maker, share: float) -> nn.Module:
        (inputs, hidden, squeezed, outputs), layers = channels, nn.Sequential()
        if hidden != inputs:
            layers.append(self._conv(inputs, hidden, activation))
        layers.append(self._conv(hidden, hidden, activation, size, stride, hidden))
        if squeezed:
            layers.append(Squeeze(hidden, squeezed, self.design == "efficient"))
        layers.append(self._conv(hidden, outputs, nn.Identity))
        return InvertedResidual(layers, stride == 1 and inputs == outputs, self.drop_path * share)

    def _conv(self, inputs: int, outputs: int, then: Maker, size: int = 1, step: int = 1, groups: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, size, step, size // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs, self.eps, self.momentum), then(inplace=True))

    def _scaled(self, channels: int) -> int:
        return rounded(channels * self.width_percent / 100)


_efficient = partial(MobileNet, design="efficient", eps=1e-5, drop_path=0.2)
PRESETS: Presets = {
    "mobilenet_v3_large": MobileNet,
    "mobilenet_v3_small": partial(MobileNet, design="v3-small"),
    "efficientnet_b0": _efficient,
    "efficientnet_b1": partial(_efficient, depth_percent=110, image_size=240),
    "efficientnet_b2": partial(_efficient, width_percent=110, depth_percent=120, image_size=288, dropout=0.3),
    "efficientnet_b3": partial(_efficient, width_percent=120, depth_percent=140, image_size=300, dropout=0.3),
    "efficientnet_b4": partial(_efficient, width_percent=140, depth_percent=180, image_size=380, dropout=0.4),
}
