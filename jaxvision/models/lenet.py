"""LeNet-5 (LeCun et al., 1998)."""

from functools import partial
from typing import Literal

import flax.linen as nn

from jaxvision.layers import Conv, Dense, avg_pool, flatten, max_pool, relu
from jaxvision.models.network import Family, Features, Images, Network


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
    def body(self, images: Images, train: bool) -> Features:
        act = relu if self.activation == "relu" else nn.tanh
        pool = partial(avg_pool, size=2) if self.pool == "avg" else partial(max_pool, size=2, stride=2)

        x = self.accept(images, smallest=16 - 2 * self.padding, exact=True)
        x = self.stage("conv1", act(Conv(self.channels[0], 5, padding=self.padding, name="conv1")(x)))
        x = self.stage("pool1", pool(x))
        x = self.stage("conv2", act(Conv(self.channels[1], 5, name="conv2")(x)))
        x = self.stage("pool2", pool(x))
        x = self.stage("conv3", act(Conv(self.channels[2], x.shape[1], name="conv3")(x)))
        x = self.stage("flatten", flatten(x))
        return self.stage("fc1", act(Dense(self.hidden, name="fc1")(x)))


FAMILY = Family(
    presets={"lenet5": LeNet()},
    from_scratch={"batch_size": 128, "learning_rate": 8e-3, "schedule": "one-cycle", "warmup": 0.3},
    fine_tuning=lambda model: {"learning_rate": 1e-3},
    images_seen=450_000,  # eight epochs of MNIST
)
