"""VGG (Simonyan and Zisserman, 2015), as torchvision builds it."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from torch_ref.network import Network, Presets, Stage, run, unobserved

CLASSIFIER_STAGES = {1: "fc1", 4: "fc2", 6: "head"}


@dataclass(eq=False, repr=False, kw_only=True)
class VGG(Network):
    """Five groups of 3x3 convolutions, each ending in a pool, then three dense layers."""

    depths: tuple[int, int, int, int, int] = (2, 2, 3, 3, 3)  # convolutions in each group
    channels: tuple[int, int, int, int, int] = (64, 128, 256, 512, 512)
    hidden: int = 4096
    batch_norm: bool = False
    dropout: float = 0.5

    def setup(self) -> None:
        self.features = nn.Sequential()
        self.feature_stages: dict[int, str] = {}

        def add(name: str, *layers: nn.Module) -> None:
            self.features.extend(layers)
            self.feature_stages[len(self.features) - 1] = name

        inputs = self.in_channels
        for group, (depth, width) in enumerate(zip(self.depths, self.channels, strict=True), start=1):
            for index in range(1, depth + 1):
                norm = [nn.BatchNorm2d(width)] if self.batch_norm else []
                add(f"conv{group}_{index}", nn.Conv2d(inputs, width, 3, padding=1), *norm, nn.ReLU(inplace=True))
                inputs = width
            add(f"pool{group}", nn.MaxPool2d(2))
        self.avgpool = nn.AdaptiveAvgPool2d(7)
        self.classifier = nn.Sequential(
            *(nn.Linear(inputs * 7 * 7, self.hidden), nn.ReLU(inplace=True), nn.Dropout(self.dropout)),
            *(nn.Linear(self.hidden, self.hidden), nn.ReLU(inplace=True), nn.Dropout(self.dropout)),
            nn.Linear(self.hidden, self.num_classes),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
            elif isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.01)
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor, stage: Stage = unobserved) -> Tensor:
        x = run(self.features, images, stage, self.feature_stages)
        x = stage("flatten", self.avgpool(x).flatten(1))
        return run(self.classifier, x, stage, CLASSIFIER_STAGES)


DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
PRESETS: Presets = {
    f"vgg{layers}{ending}": partial(VGG, depths=depths, batch_norm=bool(ending))
    for ending in ("", "_bn")
    for layers, depths in DEPTHS.items()
}
