"""VGG (Simonyan and Zisserman, 2015), as torchvision builds it."""

from functools import partial

import flax.linen as nn

from jaxvision.layers import Conv, ConvNorm, Dense, adaptive_avg_pool, dropout, flatten, init, max_pool, relu
from jaxvision.models.network import Features, Images, Network


class VGG(Network):
    """Five groups of 3x3 convolutions, each ending in a pool, then three dense layers."""

    depths: tuple[int, int, int, int, int] = (2, 2, 3, 3, 3)  # convolutions in each group
    channels: tuple[int, int, int, int, int] = (64, 128, 256, 512, 512)
    hidden: int = 4096
    batch_norm: bool = False
    dropout: float = 0.5

    @nn.compact
    def features(self, images: Images, train: bool = False) -> Features:
        act = partial(relu, fast=self.fast)
        x = self.accept(images, smallest=32)
        for group, (depth, width) in enumerate(zip(self.depths, self.channels, strict=True), start=1):
            for index in range(1, depth + 1):
                name = f"conv{group}_{index}"
                if self.batch_norm:
                    layer = ConvNorm(width, 3, use_bias=True, fast=self.fast, name=name)
                    x = layer(x, train and name not in self.frozen)
                else:
                    x = Conv(width, 3, 1, 1, True, init.he_fan_out, init.zeros, self.fast, name=name)(x)
                x = self.stage(name, act(x))
            x = self.stage(f"pool{group}", max_pool(x, 2, 2, fast=self.fast))
        x = self.stage("flatten", flatten(adaptive_avg_pool(x, 7)))
        for name in ("fc1", "fc2"):
            x = self.stage(name, act(Dense(self.hidden, init.normal(0.01), init.zeros, self.fast, name=name)(x)))
            x = dropout(x, self.dropout, train)
        return x

    @nn.nowrap
    def make_head(self) -> Dense:
        return Dense(self.num_classes, init.normal(0.01), init.zeros, self.fast)
