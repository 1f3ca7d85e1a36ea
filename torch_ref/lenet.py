"""LeNet-5 (LeCun et al., 1998)."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from torch_ref.network import Network, Presets, Stage, unobserved


@dataclass(eq=False, repr=False, kw_only=True)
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

    def setup(self) -> None:
        side = ((self.image_size + 2 * self.padding - 4) // 2 - 4) // 2
        self.act = nn.ReLU(inplace=True) if self.activation == "relu" else nn.Tanh()
        self.subsample = nn.AvgPool2d(2) if self.pool == "avg" else nn.MaxPool2d(2)
        self.conv1 = nn.Conv2d(self.in_channels, self.channels[0], 5, padding=self.padding)
        self.conv2 = nn.Conv2d(self.channels[0], self.channels[1], 5)
        self.conv3 = nn.Conv2d(self.channels[1], self.channels[2], side)
        self.fc1 = nn.Linear(self.channels[2], self.hidden)
        self.head = nn.Linear(self.hidden, self.num_classes)

    def forward(self, images: Tensor, stage: Stage = unobserved) -> Tensor:
        x = stage("conv1", self.act(self.conv1(images)))
        x = stage("pool1", self.subsample(x))
        x = stage("conv2", self.act(self.conv2(x)))
        x = stage("pool2", self.subsample(x))
        x = stage("conv3", self.act(self.conv3(x)))
        x = stage("flatten", x.flatten(1))
        x = stage("fc1", self.act(self.fc1(x)))
        return stage("head", self.head(x))


PRESETS: Presets = {
    "lenet5": LeNet,
}
