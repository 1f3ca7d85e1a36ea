"""Stand-ins for the data and the weights that the docs and the notebooks name."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxvision as jv
from jaxvision.convert.state_dicts import to_variables
from jaxvision.data import sources
from tests.convert.samples import random_state


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The working folder. A folder called `mnist` or `stl10` takes the place of that download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "list_tfds", lambda name, _: pytest.fail(f"{name} has no stand-in"))
    random, sideways = np.random.default_rng(0), Image.Exif()
    sideways[0x0112] = 6

    def save(path, size, mode="RGB"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(random.integers(256, size=(3, 4, 3), dtype=np.uint8))
        blotches.resize(size).convert(mode).save(path, exif=sideways)

    for number in range(10):
        label = ["sound", "scratched"][number % 2]
        save(f"mnist/{number % 2}/{number}.png", (28, 28), "L")
        save(f"stl10/{label}/{number}.png", (96, 96))
        save(f"photos/{label}/IMG_{number}.JPG", (400, 300))
        for split in ("train", "val"):
            save(f"animals/{split}_images/{number}.jpg", (60, 50))
            with Path(f"animals/{split}.csv").open("a") as table:
                print(f"{number}.jpg,{label}", file=table)
    save("photo.jpg", (400, 300))
    save("otter.jpg", (400, 300))


@pytest.fixture
def stand_in(desk):
    """Saves small random weights under a hub id, which is then a path. With `timm/` here, none goes to the hub."""
    Path("timm").mkdir()

    def save(hub_id, name, **options):
        model = jv.create_model(name, image_size=32, num_classes=3, **options)
        variables = to_variables(model, random_state(model))
        jv.Classifier(model, variables, jv.Preprocess.imagenet(32, 36, "bicubic"), list("abc")).save(hub_id)

    return save
