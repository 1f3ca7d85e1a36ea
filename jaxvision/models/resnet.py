"""ResNet (He et al., 2016), with the stride on the 3x3 convolution as in torchvision ("v1.5")."""

import flax.linen as nn
from jaxtyping import Array, Float

from jaxvision.layers import ConvNorm, drop_path, max_pool, relu
from jaxvision.models.network import Family, Features, Images, Network


class Residual(nn.Module):
    """Two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck, added to their input."""

    width: int
    stride: int
    bottleneck: bool
    drop_path: float

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"], train: bool) -> Float[Array, "batch h2 w2 outputs"]:
        if self.bottleneck:
            y = ConvNorm(self.width, 1, activation=relu, name="conv1")(x, train)
            y = ConvNorm(self.width, 3, stride=self.stride, activation=relu, name="conv2")(y, train)
            y = ConvNorm(4 * self.width, 1, name="conv3")(y, train)
        else:
            y = ConvNorm(self.width, 3, stride=self.stride, activation=relu, name="conv1")(x, train)
            y = ConvNorm(self.width, 3, name="conv2")(y, train)
        if self.stride != 1 or x.shape[-1] != y.shape[-1]:
            x = ConvNorm(y.shape[-1], 1, stride=self.stride, name="shortcut")(x, train)
        return relu(x + drop_path(y, self.drop_path, train))


class ResNet(Network):
    """A 7x7 stem, then four groups of residual blocks. Each group after the first halves the map."""

    depths: tuple[int, int, int, int] = (3, 4, 6, 3)  # blocks in each group
    bottleneck: bool = True
    width: int = 64  # of the stem and the first group; it doubles with each group
    drop_path: float = 0.0  # stochastic depth, rising from 0 at the first block to this at the last

    @nn.compact
    def body(self, images: Images, train: bool) -> Features:
        x = self.accept(images)
        x = self.stage("stem", ConvNorm(self.width, 7, stride=2, activation=relu, name="stem")(x, train))
        x = self.stage("pool", max_pool(x, 3, stride=2, padding=1))
        blocks = [(group, index) for group, depth in enumerate(self.depths) for index in range(depth)]
        for number, (group, index) in enumerate(blocks):
            name = f"layer{group + 1}_{index}"
            block = Residual(
                width=self.width << group,
                stride=2 if group and not index else 1,
                bottleneck=self.bottleneck,
                drop_path=self.drop_path * number / (len(blocks) - 1),
                name=name,
            )
            x = self.stage(name, self.residual(block, x, train))
        return self.stage("avgpool", x.mean((1, 2)))


FAMILY = Family(
    presets={
        "resnet18": ResNet(depths=(2, 2, 2, 2), bottleneck=False),
        "resnet34": ResNet(depths=(3, 4, 6, 3), bottleneck=False),
        "resnet50": ResNet(depths=(3, 4, 6, 3)),
        "resnet101": ResNet(depths=(3, 4, 23, 3)),
        "resnet152": ResNet(depths=(3, 8, 36, 3)),
    },
    narrow={"image_size": 52, "depths": (1, 1, 2, 1), "width": 8},
    residual=True,
    from_scratch={"learning_rate": 2e-3},
    fine_tuning=lambda model: {"learning_rate": 5e-4},
)
