import jax
import numpy as np
import pytest
from PIL import Image

import jaxvision as jv
from jaxvision.models.stages import variable_shapes


@pytest.fixture(scope="session")
def random_variables():
    """Draws a model's variables in NumPy, which needs no compiling. Unlike `init`, it leaves no head at zero."""

    def draw(model):
        rng = np.random.default_rng(0)

        def leaf(path, x):
            if path[-1].key in ("scale", "var"):
                return rng.uniform(0.5, 1.5, x.shape).astype(np.float32)
            return rng.normal(0, np.prod(x.shape[:-1]) ** -0.5 if x.ndim > 1 else 0.1, x.shape).astype(np.float32)

        return jax.tree.map_with_path(leaf, variable_shapes(model))

    return draw


@pytest.fixture(scope="session")
def saved(tmp_path_factory, random_variables):
    """A folder with a saved LeNet, ViT and ResNet, one model without preprocessing, and a picture."""
    folder, grey, colour = tmp_path_factory.mktemp("saved models"), ((0.1,), (0.3,)), ((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
    vit = {"image_size": 16, "width": 16, "depth": 2, "mlp_width": 16}
    for name, model, preprocess in [
        ("lenet", jv.create_model("lenet5", num_classes=3), jv.Preprocess(32, *grey, pad=2)),
        ("vit", jv.create_model("vit_compact", num_classes=3, **vit), jv.Preprocess(16, *colour, crop=8)),
        (
            "resnet",
            jv.create_model("resnet18", num_classes=3, image_size=16, width=4, depths=(1, 1, 1, 1)),
            jv.Preprocess(16, *colour),
        ),
        ("bare", jv.create_model("lenet5", num_classes=3), None),
    ]:
        jv.Classifier(model, random_variables(model), preprocess, ["2", "$a^$", "고양이, cat"]).save(folder / name)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)).save(folder / "a b.png")
    return folder
