"""Networks of inverted residuals: MobileNetV3 (Howard et al., 2019) and EfficientNet (Tan and Le, 2019)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float

from jaxvision.errors import InputError
from jaxvision.layers import Conv, ConvNorm, Dense, drop_path, dropout, init, relu
from jaxvision.models.network import Family, Features, Images, Network

Maps = Float[Array, "batch h w c"]
Activation = Callable[[Array], Array]

# The papers' tables. Each row is a kernel's size, the hidden and the output channels, and a stride.
V3 = {
    "v3-large": [
        *[(3, 16, 16, 1), (3, 64, 24, 2), (3, 72, 24, 1), (5, 72, 40, 2), (5, 120, 40, 1), (5, 120, 40, 1)],
        *[(3, 240, 80, 2), (3, 200, 80, 1), (3, 184, 80, 1), (3, 184, 80, 1), (3, 480, 112, 1), (3, 672, 112, 1)],
        *[(5, 672, 160, 2), (5, 960, 160, 1), (5, 960, 160, 1)],
    ],
    "v3-small": [
        *[(3, 16, 16, 2), (3, 72, 24, 2), (3, 88, 24, 1), (5, 96, 40, 2), (5, 240, 40, 1), (5, 240, 40, 1)],
        *[(5, 120, 48, 1), (5, 144, 48, 1), (5, 288, 96, 2), (5, 576, 96, 1), (5, 576, 96, 1)],
    ],
}
RELU_BLOCKS = {"v3-large": 6, "v3-small": 3}  # the others have hard swish
WITHOUT_SQUEEZE = {"v3-large": (0, 1, 2, 6, 7, 8, 9), "v3-small": (1, 2)}
# Here a row is a group: a kernel's size, a count of blocks, the output channels, and the first block's stride.
EFFICIENT = [(3, 1, 16, 1), (3, 2, 24, 2), (5, 2, 40, 2), (3, 3, 80, 2), (5, 3, 112, 1), (5, 4, 192, 2), (3, 1, 320, 1)]


class Spec(NamedTuple):
    """One block's sizes. A group is a run of blocks with the same output channels."""

    group: int
    size: int
    stride: int
    inputs: int
    hidden: int
    squeezed: int  # 0: no squeeze-and-excitation
    outputs: int
    activation: Activation


def rounded(channels: float) -> int:
    """The nearest multiple of 8, but at least nine tenths of `channels`."""
    return 8 * max(int(channels + 4) // 8, math.ceil(0.9 * channels / 8))


class Squeeze(nn.Module):
    """Squeeze-and-excitation: weighs each channel by what the whole map holds."""

    width: int
    efficient: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        conv = partial(Conv, size=1, kernel_init=init.he_fan_out, bias_init=init.zeros)
        activation, gate = (nn.silu, nn.sigmoid) if self.efficient else (relu, nn.hard_sigmoid)
        y = activation(conv(self.width, name="fc1")(x.mean((1, 2), keepdims=True)))
        return x * gate(conv(x.shape[-1], name="fc2")(y))


class InvertedResidual(nn.Module):
    """Widens, filters each channel, squeezes and narrows. Where the shapes agree, that is added to the input."""

    spec: Spec
    norm: Callable[..., ConvNorm]
    efficient: bool
    drop_path: float

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        spec, y, norm = self.spec, x, partial(self.norm, activation=self.spec.activation)
        if spec.hidden != spec.inputs:
            y = norm(spec.hidden, 1, name="expand")(y, train)
        y = norm(spec.hidden, spec.size, stride=spec.stride, groups=spec.hidden, name="depthwise")(y, train)
        if spec.squeezed:
            y = Squeeze(spec.squeezed, self.efficient, name="squeeze")(y)
        y = self.norm(spec.outputs, 1, name="project")(y, train)
        return x + drop_path(y, self.drop_path, train) if (spec.stride, spec.inputs) == (1, spec.outputs) else y


class MobileNet(Network):
    """A stem, inverted residuals, and a wide 1x1 convolution. MobileNetV3 has a hidden layer after the pool."""

    design: Literal["v3-large", "v3-small", "efficient"] = "v3-large"
    width_percent: int = 100  # of the design's channels
    depth_percent: int = 100  # of the blocks in each group, rounded up
    eps: float = 1e-3  # of every BatchNorm
    momentum: float = 0.1  # likewise
    dropout: float = 0.2  # before the head
    drop_path: float = 0.0  # stochastic depth: the nth of `layers` has n / layers of this, from n = 0

    @nn.compact
    def body(self, images: Images, train: bool) -> Features:
        efficient, specs = self.design == "efficient", self.specs
        activation = nn.silu if efficient else nn.hard_swish
        norm = partial(ConvNorm, eps=self.eps, momentum=self.momentum)
        stem = norm(specs[0].inputs, 3, stride=2, activation=activation, name="stem")
        x = self.stage("stem", stem(self.accept(images), train))
        for index, spec in enumerate(specs):
            block = InvertedResidual(spec, norm, efficient, self.drop_path * index / self.layers, name=f"block{index}")
            x = self.stage(f"block{index}", self.residual(block, x, train))
        widen = norm((4 if efficient else 6) * x.shape[-1], 1, activation=activation, name="widen")
        x = self.stage("widen", widen(x, train))
        x = self.stage("avgpool", x.mean((1, 2)))
        if not efficient:
            hidden = self._dense(self._scaled(1280 if self.design == "v3-large" else 1024), "hidden")
            x = self.stage("hidden", activation(hidden(x)))
        return dropout(x, self.dropout, train)

    @property
    def specs(self) -> list[Spec]:
        specs: list[Spec] = []
        if self.design == "efficient":
            inputs = self._scaled(32)
            for group, (size, count, channels, stride) in enumerate(EFFICIENT):
                for step in [stride] + [1] * (math.ceil(count * self.depth_percent / 100) - 1):
                    hidden, outputs = (6 if group else 1) * inputs, self._scaled(channels)
                    specs.append(Spec(group, size, step, inputs, hidden, inputs // 4, outputs, nn.silu))
                    inputs = outputs
            return specs
        inputs, ends = self._scaled(16), [row[2] for row in V3[self.design]]
        for index, (size, wide, end, stride) in enumerate(V3[self.design]):
            if 100 * ends[:index].count(end) >= ends.count(end) * self.depth_percent:
                continue
            hidden, outputs, group = self._scaled(wide), self._scaled(end), sorted(set(ends)).index(end)
            squeezed = 0 if index in WITHOUT_SQUEEZE[self.design] else rounded(hidden // 4)
            activation = relu if index < RELU_BLOCKS[self.design] else nn.hard_swish
            specs.append(Spec(group, size, stride, inputs, hidden, squeezed, outputs, activation))
            inputs = outputs
        return specs

    @property
    def layers(self) -> int:
        """The blocks. timm counts MobileNetV3's wide convolution too."""
        return len(self.specs) + (self.design != "efficient")

    @nn.nowrap
    def make_head(self) -> Dense:
        if self.design != "efficient":
            return self._dense(self.num_classes)
        return Dense(self.num_classes, kernel_init=init.uniform_fan_out, bias_init=init.zeros)

    @nn.nowrap
    def check_options(self) -> None:
        if self.design != "efficient" and self.depth_percent > 100:
            raise InputError("MobileNetV3 has a fixed list of blocks, so its depth_percent must be 100 or less.")

    @nn.nowrap
    def _scaled(self, channels: int) -> int:
        return rounded(channels * self.width_percent / 100)

    @nn.nowrap
    def _dense(self, features: int, name: str | None = None) -> Dense:
        return Dense(features, kernel_init=init.normal(0.01), bias_init=init.zeros, name=name)


_efficient: Any = partial(MobileNet, design="efficient", eps=1e-5, drop_path=0.2)
FAMILY = Family(
    presets={
        "mobilenet_v3_large": MobileNet(),
        "mobilenet_v3_small": MobileNet(design="v3-small"),
        "efficientnet_b0": _efficient(),
        "efficientnet_b1": _efficient(depth_percent=110, image_size=240),
        "efficientnet_b2": _efficient(width_percent=110, depth_percent=120, image_size=288, dropout=0.3),
        "efficientnet_b3": _efficient(width_percent=120, depth_percent=140, image_size=300, dropout=0.3),
        "efficientnet_b4": _efficient(width_percent=140, depth_percent=180, image_size=380, dropout=0.4),
    },
    narrow={"image_size": 70, "width_percent": 20, "depth_percent": 20, "dropout": 0.2},
    from_scratch={"learning_rate": 2e-3},
    fine_tuning=lambda model: {"learning_rate": 5e-4},
)
