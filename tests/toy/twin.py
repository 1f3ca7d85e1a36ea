"""What would be `torch_ref/toy.py`."""

from dataclasses import dataclass

from torch import nn
from torch.nn import functional as F

from torch_ref.network import Network, unobserved


@dataclass(eq=False, repr=False, kw_only=True)
class Toy(Network):
    num_classes: int = 10
    image_size: int = 8
    width: int = 6
    hidden: int = 12

    def setup(self):
        self.stem = nn.Sequential(
            nn.Conv2d(self.in_channels, self.width, 3, padding=1, bias=False), nn.BatchNorm2d(self.width)
        )
        self.mix, self.out = nn.Linear(self.width, self.hidden), nn.Linear(self.hidden, self.num_classes)

    def forward(self, images, stage=unobserved):
        x = stage("stem", F.relu(self.stem(images)))
        x = stage("pool", F.max_pool2d(x, 2).mean((2, 3)))
        return stage("head", self.out(stage("mix", F.relu(self.mix(x)))))


PRESETS = {"toy": Toy}
