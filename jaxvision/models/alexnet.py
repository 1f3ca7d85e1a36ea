"""AlexNet (Krizhevsky et al., 2012), and torchvision's narrower form of it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import flax.linen as nn

from jaxvision.layers import (
    Conv,
    Dense,
    adaptive_avg_pool,
    dropout,
    flatten,
    init,
    local_response_norm,
    max_pool,
    relu,
)
from jaxvision.models.network import Features, Images, Network


class AlexNet(Network):
    """Five convolutions and three dense layers.

    The "torchvision" variant pads the first convolution by 2, pools the last map to 6x6 whatever the image size,
    drops out before each hidden layer instead of after it, and keeps PyTorch's default initial weights.
    """

    image_size: int = 227
    channels: tuple[int, int, int, int, int] = (96, 256, 384, 384, 256)
    hidden: int = 4096
    dropout: float = 0.5
    lrn: bool = False  # the paper's local response normalisation, before the first two pools
    variant: Literal["paper", "torchvision"] = "paper"

    @nn.compact
    def features(self, images: Images, train: bool = False) -> Features:
        act = partial(relu, fast=self.fast)
        paper = self.variant == "paper"
        conv: Callable[..., Conv] = partial(Conv, **self.layer_options())
        pool = partial(max_pool, size=3, stride=2, fast=self.fast)
        norm = local_response_norm if self.lrn else lambda x: x

        x = self.accept(images, smallest=67 if paper else 63, exact=paper)
        x = self.stage("conv1", act(conv(self.channels[0], 11, 4, 0 if paper else 2, name="conv1")(x)))
        x = self.stage("pool1", pool(norm(x)))
        x = self.stage("conv2", act(conv(self.channels[1], 5, padding=2, name="conv2")(x)))
        x = self.stage("pool2", pool(norm(x)))
        for name, width in zip(("conv3", "conv4", "conv5"), self.channels[2:], strict=True):
            x = self.stage(name, act(conv(width, 3, padding=1, name=name)(x)))
        x = self.stage("pool5", pool(x))
        x = self.stage("flatten", flatten(x if paper else adaptive_avg_pool(x, 6)))
        for name in ("fc1", "fc2"):
            x = dropout(x, self.dropout, train and not paper)
            x = self.stage(name, act(Dense(self.hidden, name=name, **self.layer_options())(x)))
            x = dropout(x, self.dropout, train and paper)
        return x

    @nn.nowrap
    def make_head(self) -> Dense:
        return Dense(self.num_classes, **self.layer_options())

    @nn.nowrap
    def layer_options(self) -> dict[str, Any]:
        he = {"kernel_init": init.he_fan_in, "bias_init": init.zeros}
        return {"fast": self.fast, **(he if self.variant == "paper" else {})}
