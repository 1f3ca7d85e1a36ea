"""ResNet (He et al., 2016), with the stride on the 3x3 convolution as in torchvision ("v1.5")."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from jaxvision.layers import ConvNorm, drop_path, max_pool, relu
from jaxvision.models.network import Features, Images, Network


class Residual(nn.Module):
    """Two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck, added to their input."""

    width: int
    stride: int
    bottleneck: bool
    drop_path: float
    train: bool
    frozen: bool
    fast: bool

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch h2 w2 outputs"]:
        act = partial(relu, fast=self.fast)
        conv = partial(ConvNorm, fast=self.fast)
        update = self.train and not self.frozen
        if self.bottleneck:
            y = act(conv(self.width, 1, name="conv1")(x, update))
            y = act(conv(self.width, 3, self.stride, name="conv2")(y, update))
            y = conv(4 * self.width, 1, name="conv3")(y, update)
        else:
            y = act(conv(self.width, 3, self.stride, name="conv1")(x, update))
            y = conv(self.width, 3, name="conv2")(y, update)
        if self.stride != 1 or x.shape[-1] != y.shape[-1]:
            x = conv(y.shape[-1], 1, self.stride, name="shortcut")(x, update)
        return act(x + drop_path(y, self.drop_path, self.train))


class ResNet(Network):
    """A 7x7 stem, then four groups of residual blocks. Each group after the first halves the map."""

    depths: tuple[int, int, int, int] = (3, 4, 6, 3)  # blocks in each group
    bottleneck: bool = True
    width: int = 64  # of the stem and the first group; it doubles with each group
    drop_path: float = 0.0  # stochastic depth, rising from 0 at the first block to this at the last

    @nn.compact
    def features(self, images: Images, train: bool = False) -> Features:
        act = partial(relu, fast=self.fast)
        x = self.accept(images)
        x = ConvNorm(self.width, 7, 2, fast=self.fast, name="stem")(x, train and "stem" not in self.frozen)
        x = self.stage("stem", act(x))
        x = self.stage("pool", max_pool(x, 3, 2, 1, fast=self.fast))
        blocks = [(group, index) for group, depth in enumerate(self.depths) for index in range(depth)]
        for number, (group, index) in enumerate(blocks):
            name = f"layer{group + 1}_{index}"
            block = self.block(Residual)(
                width=self.width << group,
                stride=2 if group and not index else 1,
                bottleneck=self.bottleneck,
                drop_path=self.drop_path * number / (len(blocks) - 1),
                train=train,
                frozen=name in self.frozen,
                fast=self.fast,
                name=name,
            )
            x = self.stage(name, block(x))
        return self.stage("avgpool", x.mean((1, 2)))
