"""VGG (Simonyan and Zisserman, 2015), as torchvision builds it."""

from functools import partial

import flax.linen as nn

from jaxvision.layers import Conv, ConvNorm, Dense, adaptive_avg_pool, dropout, flatten, init, max_pool, relu
from jaxvision.models.network import Family, Features, Images, Network

dense = partial(Dense, kernel_init=init.normal(0.01), bias_init=init.zeros)


class VGG(Network):
    """Five groups of 3x3 convolutions, each ending in a pool, then three dense layers."""

    depths: tuple[int, int, int, int, int] = (2, 2, 3, 3, 3)  # convolutions in each group
    channels: tuple[int, int, int, int, int] = (64, 128, 256, 512, 512)
    hidden: int = 4096
    batch_norm: bool = False
    dropout: float = 0.5

    @nn.compact
    def body(self, images: Images, train: bool) -> Features:
        conv = partial(Conv, padding=1, kernel_init=init.he_fan_out, bias_init=init.zeros)
        x = self.accept(images, smallest=32)
        for group, (depth, width) in enumerate(zip(self.depths, self.channels, strict=True), start=1):
            for index in range(1, depth + 1):
                name = f"conv{group}_{index}"
                if self.batch_norm:
                    x = self.stage(name, ConvNorm(width, 3, use_bias=True, activation=relu, name=name)(x, train))
                else:
                    x = self.stage(name, relu(conv(width, 3, name=name)(x)))
            x = self.stage(f"pool{group}", max_pool(x, 2, stride=2))
        x = self.stage("flatten", flatten(adaptive_avg_pool(x, 7)))
        for name in ("fc1", "fc2"):
            x = self.stage(name, relu(dense(self.hidden, name=name)(x)))
            x = dropout(x, self.dropout, train)
        return x

    @nn.nowrap
    def make_head(self) -> Dense:
        return dense(self.num_classes)


DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
FAMILY = Family(
    presets={
        f"vgg{layers}{ending}": VGG(depths=depths, batch_norm=bool(ending))
        for ending in ("", "_bn")
        for layers, depths in DEPTHS.items()
    },
    narrow={"image_size": 68, "depths": (1, 1, 1, 2, 1), "channels": (4, 8, 32, 32, 8), "hidden": 24},
    from_scratch={"learning_rate": 2e-4, "clip": 1},
    fine_tuning=lambda model: {"learning_rate": 5e-5},
    small_batch=lambda model, pretrained: 8,  # its activations take 200 MB an image
)
