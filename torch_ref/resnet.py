"""ResNet (He et al., 2016), with the stride on the 3x3 convolution as in torchvision ("v1.5")."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from torch_ref.network import Network, Presets, Stage, drop_path, run, unobserved


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    """A He-initialised convolution, padded by half its size, and its BatchNorm."""
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return conv, nn.BatchNorm2d(outputs)


class Residual(nn.Module):
    """Two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck, added to their input."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, drop_path: float) -> None:
        super().__init__()
        self.bottleneck, self.drop_path = bottleneck, drop_path
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            self.conv1, self.bn1 = conv_norm(inputs, width, 1)
            self.conv2, self.bn2 = conv_norm(width, width, 3, stride)
            self.conv3, self.bn3 = conv_norm(width, self.outputs, 1)
        else:
            self.conv1, self.bn1 = conv_norm(inputs, width, 3, stride)
            self.conv2, self.bn2 = conv_norm(width, width, 3)
        reshapes = stride != 1 or inputs != self.outputs
        self.downsample = nn.Sequential(*(conv_norm(inputs, self.outputs, 1, stride) if reshapes else ()))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        if self.bottleneck:
            y = self.bn3(self.conv3(F.relu(y, inplace=True)))
        y = drop_path(y, self.drop_path, self.training)
        y += self.downsample(x)
        return F.relu(y, inplace=True)


@dataclass(eq=False, repr=False, kw_only=True)
class ResNet(Network):
    """A 7x7 stem, then four groups of residual blocks. Each group after the first halves the map."""

    depths: tuple[int, int, int, int] = (3, 4, 6, 3)  # blocks in each group
    bottleneck: bool = True
    width: int = 64  # of the stem and the first group; it doubles with each group
    drop_path: float = 0.0  # stochastic depth, rising from 0 at the first block to this at the last

    def setup(self) -> None:
        self.conv1, self.bn1 = conv_norm(self.in_channels, self.width, 7, 2)
        self.layer1, self.layer2, self.layer3, self.layer4 = groups = [nn.Sequential() for _ in self.depths]
        inputs = self.width
        blocks = [(group, index) for group, depth in enumerate(self.depths) for index in range(depth)]
        for number, (group, index) in enumerate(blocks):
            block = Residual(
                inputs,
                width=self.width << group,
                stride=2 if group and not index else 1,
                bottleneck=self.bottleneck,
                drop_path=self.drop_path * number / (len(blocks) - 1),
            )
            groups[group].append(block)
            inputs = block.outputs
        self.fc = nn.Linear(inputs, self.num_classes)

    def forward(self, images: Tensor, stage: Stage = unobserved) -> Tensor:
        x = stage("stem", F.relu(self.bn1(self.conv1(images)), inplace=True))
        x = stage("pool", F.max_pool2d(x, 3, 2, 1))
        for group, blocks in enumerate((self.layer1, self.layer2, self.layer3, self.layer4), start=1):
            x = run(blocks, x, stage, {index: f"layer{group}_{index}" for index in range(len(blocks))})
        x = stage("avgpool", F.adaptive_avg_pool2d(x, 1).flatten(1))
        return stage("head", self.fc(x))


PRESETS: Presets = {
    "resnet18": partial(ResNet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet34": partial(ResNet, depths=(3, 4, 6, 3), bottleneck=False),
    "resnet50": partial(ResNet, depths=(3, 4, 6, 3)),
    "resnet101": partial(ResNet, depths=(3, 4, 23, 3)),
    "resnet152": partial(ResNet, depths=(3, 8, 36, 3)),
}
