"""LeNet-5 (LeCun et al., 1998)."""

from functools import partial
from typing import Literal

import flax.linen as nn

from jaxvision.layers import Conv, Dense, avg_pool, flatten, max_pool, relu
from jaxvision.models.network import Features, Images, Network


class LeNet(Network):
    """Three convolutions and two dense layers. The third convolution spans the whole map: 5x5 at 32 pixels."""

    num_classes: int = 10
    in_channels: int = 1
    image_size: int = 32
    channels: tuple[int, int, int] = (6, 16, 120)
    hidden: int = 84
    activation: Literal["relu", "tanh"] = "relu"
    pool: Literal["avg", "max"] = "avg"
    padding: int = 0  # of the first convolution; 2 suits 28-pixel images

    @nn.compact
    def features(self, images: Images, train: bool = False) -> Features:
        act = partial(relu, fast=self.fast) if self.activation == "relu" else nn.tanh
        pool = partial(avg_pool if self.pool == "avg" else partial(max_pool, stride=2), size=2, fast=self.fast)
        conv = partial(Conv, fast=self.fast)

        x = self.accept(images, smallest=16 - 2 * self.padding, exact=True)
        x = self.stage("conv1", act(conv(self.channels[0], 5, padding=self.padding, name="conv1")(x)))
        x = self.stage("pool1", pool(x))
        x = self.stage("conv2", act(conv(self.channels[1], 5, name="conv2")(x)))
        x = self.stage("pool2", pool(x))
        x = self.stage("conv3", act(conv(self.channels[2], x.shape[1], name="conv3")(x)))
        x = self.stage("flatten", flatten(x))
        return self.stage("fc1", act(Dense(self.hidden, fast=self.fast, name="fc1")(x)))
