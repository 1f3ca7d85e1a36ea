"""AlexNet (Krizhevsky et al., 2012), and torchvision's narrower form of it."""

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
from jaxvision.models.network import Family, Features, Images, Network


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
    def body(self, images: Images, train: bool) -> Features:
        paper = self.variant == "paper"
        conv: Any = partial(Conv, **self.initialisers())
        dense: Any = partial(Dense, **self.initialisers())
        pool = partial(max_pool, size=3, stride=2)
        norm = local_response_norm if self.lrn else lambda x: x
        c1, c2, c3, c4, c5 = self.channels

        x = self.accept(images, smallest=67 if paper else 63, exact=paper)
        x = self.stage("conv1", relu(conv(c1, 11, stride=4, padding=0 if paper else 2, name="conv1")(x)))
        x = self.stage("pool1", pool(norm(x)))
        x = self.stage("conv2", relu(conv(c2, 5, padding=2, name="conv2")(x)))
        x = self.stage("pool2", pool(norm(x)))
        for name, width in ("conv3", c3), ("conv4", c4), ("conv5", c5):
            x = self.stage(name, relu(conv(width, 3, padding=1, name=name)(x)))
        x = self.stage("pool5", pool(x))
        x = self.stage("flatten", flatten(x if paper else adaptive_avg_pool(x, 6)))
        for name in ("fc1", "fc2"):
            x = dropout(x, self.dropout, train and not paper)
            x = self.stage(name, relu(dense(self.hidden, name=name)(x)))
            x = dropout(x, self.dropout, train and paper)
        return x

    @nn.nowrap
    def make_head(self) -> Dense:
        return Dense(self.num_classes, **self.initialisers())

    @nn.nowrap
    def initialisers(self) -> dict[str, Any]:
        return {"kernel_init": init.he_fan_in, "bias_init": init.zeros} if self.variant == "paper" else {}


FAMILY = Family(
    presets={
        "alexnet": AlexNet(),
        "alexnet_tv": AlexNet(image_size=224, channels=(64, 192, 384, 256, 256), variant="torchvision"),
    },
    narrow={"image_size": 99, "channels": (8, 16, 32, 32, 8), "hidden": 24},
    from_scratch={"epochs": 10, "learning_rate": 3e-4, "clip": 1},
    small_batch=lambda model, pretrained: None,  # its activations are small
)
