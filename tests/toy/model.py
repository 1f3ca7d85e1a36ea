"""What would be `jaxvision/models/toy.py`."""

import flax.linen as nn

from jaxvision.layers import ConvNorm, Dense, max_pool, relu
from jaxvision.models.network import Family, Network


class Toy(Network):
    num_classes: int = 10
    image_size: int = 8
    width: int = 6
    hidden: int = 12

    @nn.compact
    def body(self, images, train):
        x = self.stage("stem", relu(ConvNorm(self.width, 3, name="stem")(self.accept(images), train)))
        x = self.stage("pool", max_pool(x, 2, stride=2).mean((1, 2)))
        return self.stage("mix", relu(Dense(self.hidden, name="mix")(x)))


FAMILY = Family(presets={"toy": Toy()}, narrow={"width": 4}, from_scratch={"learning_rate": 0.03})
