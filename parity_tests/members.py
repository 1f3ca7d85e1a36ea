"""Which models each level of parity runs on. All of it follows from the table of names."""

from jaxvision.models import MODELS, create_model
from jaxvision.parity.twins import narrow

FLAGSHIPS = ["lenet5", "alexnet", "alexnet_tv", "vgg16", "vit_b16", "resnet50"]
FLAGSHIPS += ["dinov2_s14", "convnext_tiny", "mobilenet_v3_large", "efficientnet_b0"]

# Names that differ only in width and depth share a narrow member, which takes the first one's name.
_first_names = {narrow(model): name for name, model in reversed(MODELS.items())}
NARROW = {name: model for model, name in reversed(_first_names.items())}


def variant(name, **options):
    return narrow(create_model(name)).clone(**options)


# Every option away from its default at least once; test_float64.py checks that none is missed.
VARIANTS = {
    "lenet5-options": variant(
        "lenet5",
        activation="tanh",
        pool="max",
        in_channels=3,
        image_size=29,
        padding=2,
        channels=(4, 8, 12),
        hidden=9,
        num_classes=3,
    ),
    "alexnet-lrn": variant("alexnet", lrn=True, in_channels=1, image_size=70, dropout=0.2),
    "vgg-plain": variant("vgg11", fast=False, in_channels=2, image_size=32, dropout=0.2),
    "vit-tutorial": variant(
        "vit_b16", num_heads=8, eps=1e-5, pool="mean", in_channels=1, dropout=0.1, attention_dropout=0.1, drop_path=0.1
    ),
    "vit-plain-remat": variant("vit_b16", fast=False, remat=True, mlp_width=None),
    "dinov2-registers": variant(
        "dinov2_s14",
        registers=2,
        class_position=False,
        position_grid=4,
        antialias=False,
        pool="cls+mean",
        image_size=27,
    ),
    "convnext-plain-remat": variant(
        "convnext_tiny", fast=False, remat=True, in_channels=1, depths=(1, 2, 1, 1), width=4, eps=1e-2, drop_path=0.1
    ),
    "efficientnet-plain": variant(
        "efficientnet_b0", fast=False, in_channels=1, depth_percent=40, momentum=0.3, dropout=0.1
    ),
    "resnet-plain-remat": variant(
        "resnet18", fast=False, remat=True, in_channels=1, depths=(1, 1, 1, 1), drop_path=0.1
    ),
}
