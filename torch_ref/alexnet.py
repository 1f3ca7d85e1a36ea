"""AlexNet (Krizhevsky et al., 2012), and torchvision's narrower form of it."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor, nn

from torch_ref.network import Network, Presets, Stage, run, unobserved

FEATURE_STAGES = {1: "conv1", 2: "pool1", 4: "conv2", 5: "pool2", 7: "conv3", 9: "conv4", 11: "conv5", 12: "pool5"}
CLASSIFIER_STAGES = {2: "fc1", 5: "fc2", 6: "head"}


@dataclass(eq=False, repr=False, kw_only=True)
class AlexNet(Network):
    """Five convolutions and three dense layers. Every option keeps the layers at torchvision's indices.

    The "torchvision" variant pads the first convolution by 2, pools the last map to 6x6 whatever the image size,
    drops out before each hidden layer instead of after it, and keeps PyTorch's default initial weights.
    """

    image_size: int = 227
    channels: tuple[int, int, int, int, int] = (96, 256, 384, 384, 256)
    hidden: int = 4096
    dropout: float = 0.5
    lrn: bool = False  # the paper's local response normalisation, before the first two pools
    variant: Literal["paper", "torchvision"] = "paper"

    def setup(self) -> None:
        paper = self.variant == "paper"
        relu, drop = partial(nn.ReLU, inplace=True), partial(nn.Dropout, self.dropout)
        pool = partial(nn.MaxPool2d, 3, 2)

        def norm_pool() -> nn.Module:
            # PyTorch divides alpha by the window, so the paper's 1e-4 is written 5e-4.
            return nn.Sequential(nn.LocalResponseNorm(5, alpha=5e-4, k=2), pool()) if self.lrn else pool()

        c1, c2, c3, c4, c5 = self.channels
        self.features = nn.Sequential(
            *(nn.Conv2d(self.in_channels, c1, 11, 4, 0 if paper else 2), relu(), norm_pool()),
            *(nn.Conv2d(c1, c2, 5, padding=2), relu(), norm_pool()),
            *(nn.Conv2d(c2, c3, 3, padding=1), relu()),
            *(nn.Conv2d(c3, c4, 3, padding=1), relu()),
            *(nn.Conv2d(c4, c5, 3, padding=1), relu(), pool()),
        )
        side = (self.image_size - 35) // 32 if paper else 6
        self.avgpool = nn.Identity() if paper else nn.AdaptiveAvgPool2d(side)
        self.classifier = nn.Sequential(
            *(nn.Identity() if paper else drop(), nn.Linear(c5 * side**2, self.hidden), relu()),
            *(drop(), nn.Linear(self.hidden, self.hidden), nn.Sequential(relu(), drop()) if paper else relu()),
            nn.Linear(self.hidden, self.num_classes),
        )
        for layer in self.modules():
            if paper and isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor, stage: Stage = unobserved) -> Tensor:
        x = run(self.features, images, stage, FEATURE_STAGES)
        x = stage("flatten", self.avgpool(x).flatten(1))
        return run(self.classifier, x, stage, CLASSIFIER_STAGES)


PRESETS: Presets = {
    "alexnet": AlexNet,
    "alexnet_tv": partial(AlexNet, image_size=224, channels=(64, 192, 384, 256, 256), variant="torchvision"),
}
