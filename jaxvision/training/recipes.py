"""The recipes. Each is a plain `TrainConfig`; whatever it leaves open is chosen as for any other run."""

from jaxvision.errors import about, unknown
from jaxvision.files import expanded
from jaxvision.store.json_fields import field, read_json
from jaxvision.training.config import TrainConfig

# docs/training.md has their accuracies.
RECIPES = {
    # jaxvision train --recipe lenet-mnist
    "lenet-mnist": TrainConfig(
        model="lenet5",
        data="mnist",
        epochs=20,
        batch_size=128,
        learning_rate=8e-3,
        schedule="one-cycle",
        augment={"shift": 2, "rotate": 10},
    ),
    # jaxvision train --recipe alexnet-mnist
    "alexnet-mnist": TrainConfig(
        model="alexnet",
        data="mnist",
        epochs=1,
        batch_size=64,
        learning_rate=5e-4,
        schedule="cosine",
        warmup=0.1,
        clip=1.0,
    ),
    # jaxvision train --recipe vgg16-finetune --data FOLDER
    "vgg16-finetune": TrainConfig(
        weights="timm/vgg16.tv_in1k",
        interpolation="bicubic",  # keeps small images sharper than the weights' own bilinear filter does
        epochs=16,
        batch_size=32,
        learning_rate=1e-4,
        options={"dropout": 0.5},  # as in the paper; timm's has none
        head_rate=10,
        freeze="conv2_2",
        augment={"shift": 4, "brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "erase": 0.25},
    ),
    # jaxvision train --recipe vit-stl10
    "vit-stl10": TrainConfig(
        model="vit_compact",
        data="stl10",
        epochs=100,
        batch_size=128,
        optimizer="muon",
        learning_rate=3e-3,
        weight_decay=0.5,  # with the mixing below, since it would otherwise learn 5,000 images by heart
        schedule="cosine",
        warmup=0.05,
        augment={"brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "mixup": 0.4, "cutmix": 1.0},
    ),
    # jaxvision train --recipe vit-stl10-finetune
    "vit-stl10-finetune": TrainConfig(
        weights="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        data="stl10",
        epochs=3,
    ),
}


def find_recipe(name: str) -> TrainConfig:
    """A recipe by its name, or the settings of an earlier run by its folder or its `train.json`."""
    if name in RECIPES:
        return RECIPES[name]
    path = expanded(name)
    path = path / "train.json" if path.is_dir() else path
    if not path.is_file():
        raise unknown("recipe", name, [*RECIPES, "the train.json of a run"])
    with about(path):
        return TrainConfig.from_json(field(read_json(path), "config", dict))
