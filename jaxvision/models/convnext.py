"""ConvNeXt (Liu et al., 2022)."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from jaxvision import layers
from jaxvision.layers import LayerNorm, drop_path, gelu, init, layer_scale
from jaxvision.models.network import Family, Features, Images, Network

Maps = Float[Array, "batch h w c"]
Conv = partial(layers.Conv, kernel_init=init.normal(0.02), bias_init=init.zeros)
Dense = partial(layers.Dense, kernel_init=init.normal(0.02), bias_init=init.zeros)
EPS = 1e-6


class Stem(nn.Module):
    """A pixel for each patch of 4x4."""

    width: int

    @nn.compact
    def __call__(self, images: Images) -> Maps:
        return LayerNorm(EPS, name="norm")(Conv(self.width, 4, stride=4, name="conv")(images))


class Downsample(nn.Module):
    """Halves the map and doubles its channels."""

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        return Conv(2 * x.shape[-1], 2, stride=2, name="conv")(LayerNorm(EPS, name="norm")(x))


class Block(nn.Module):
    """A 7x7 depthwise convolution and a transformer's MLP, added to their input."""

    drop_path: float

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        width = x.shape[-1]
        y = LayerNorm(EPS, name="norm")(Conv(width, 7, padding=3, groups=width, name="conv")(x))
        y = Dense(width, name="fc2")(gelu(Dense(4 * width, name="fc1")(y)))
        y = layer_scale(y, self.param("layer_scale", init.constant(1e-6), (width, 1, 1)))  # in torchvision's shape
        return x + drop_path(y, self.drop_path, train)


class ConvNeXt(Network):
    """A stem of patches, then four groups of blocks. Each group after the first halves the map."""

    depths: tuple[int, int, int, int] = (3, 3, 9, 3)  # blocks in each group
    width: int = 96  # of the first group; it doubles with each group
    eps: float = EPS  # of the last LayerNorm
    drop_path: float = 0.0  # stochastic depth, rising from 0 at the first block to this at the last

    @nn.compact
    def body(self, images: Images, train: bool) -> Features:
        x = self.stage("stem", Stem(self.width, name="stem")(self.accept(images, smallest=32)))
        blocks = [(group, index) for group, depth in enumerate(self.depths, 1) for index in range(depth)]
        for number, (group, index) in enumerate(blocks):
            if group > 1 and not index:
                x = self.stage(f"down{group}", Downsample(name=f"down{group}")(x))
            block = Block(self.drop_path * number / (len(blocks) - 1), name=f"block{group}_{index}")
            x = self.stage(f"block{group}_{index}", self.residual(block, x, train))
        return self.stage("norm", LayerNorm(self.eps, name="norm")(self.stage("avgpool", x.mean((1, 2)))))

    @nn.nowrap
    def make_head(self) -> layers.Dense:
        return Dense(self.num_classes)


FAMILY = Family(
    presets={
        "convnext_atto": ConvNeXt(depths=(2, 2, 6, 2), width=40),
        "convnext_tiny": ConvNeXt(),
        "convnext_small": ConvNeXt(depths=(3, 3, 27, 3)),
        "convnext_base": ConvNeXt(depths=(3, 3, 27, 3), width=128),
        "convnext_large": ConvNeXt(depths=(3, 3, 27, 3), width=192),
    },
    narrow={"image_size": 70, "depths": (1, 1, 1, 1), "width": 6},
    residual=True,
    from_scratch={"clip": 1},
    fine_tuning=lambda model: {"learning_rate": 2e-4, "layer_decay": 0.9},
)
