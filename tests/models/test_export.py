import json
import re
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxvision as jv
from jaxvision.export import export

SERVER = """
import sys
sys.modules["jaxvision"] = sys.modules["flax"] = None  # importing either now fails
import jax, numpy as np
serve = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
np.save("logits.npy", serve.call(np.load("images.npy")))
"""


def pixels(classifier, batch):
    preprocess = classifier.preprocess
    return np.random.default_rng(1).integers(
        256, size=(batch, preprocess.side, preprocess.side, preprocess.channels), dtype=np.uint8
    )


def expected(classifier, images):
    return classifier(jax.jit(classifier.preprocess)(images))


def test_it_serves_in_a_process_without_jaxvision(cli, saved, tmp_path):
    assert cli("export", saved / "lenet", tmp_path / "model.jax").returncode == 0
    classifier = jv.load(saved / "lenet")
    np.save(tmp_path / "images.npy", images := pixels(classifier, 5))
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, check=True)
    assert_allclose(np.load(tmp_path / "logits.npy"), expected(classifier, images), atol=1e-5)
    about = json.loads((tmp_path / "model.jax.json").read_text())
    assert about["jax_version"] == jax.__version__
    assert (about["input"]["shape"], about["class_names"]) == (["batch", 28, 28, 1], classifier.class_names)


@pytest.mark.parametrize("name", ["vit", "resnet", "vgg11", "alexnet"])
def test_every_family_takes_any_batch(saved, tmp_path, random_variables, name):
    if name in ("vit", "resnet"):
        classifier = jv.load(saved / name)
    else:
        own = {"lrn": True} if name == "alexnet" else {"depths": (1, 1, 1, 1, 1)}
        model = jv.create_model(name, image_size=67, channels=(4,) * 5, hidden=8, dtype="bfloat16", **own)
        classifier = jv.Classifier(model, random_variables(model), jv.Preprocess.imagenet(67, 70))
    assert export(classifier, tmp_path / "model.jax") < 1e-5
    served = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    assert served.platforms == ("cpu", "cuda")
    assert not re.search("inlineable|optimization_barrier", served.mlir_module())  # no fence: it suits one back end
    assert jax.eval_shape(served.call, pixels(classifier, 7)).shape == (7, classifier.model.num_classes)


def test_nothing_is_written_if_the_check_fails(saved, tmp_path, monkeypatch):
    classifier = jv.load(saved / "lenet")
    damaged = replace(classifier, variables=jax.tree.map(lambda x: np.asarray(x) * np.nan, classifier.variables))
    with pytest.raises(jv.InputError, match="not finite"):
        export(damaged, tmp_path / "model.jax")
    call = jv.Classifier.__call__
    monkeypatch.setattr(jv.Classifier, "__call__", lambda self, images: 1.001 * call(self, images))
    with pytest.raises(jv.InputError, match="is off by"):
        export(classifier, tmp_path / "model.jax")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("existing", ["model.jax", "model.jax.json"])
def test_nothing_is_replaced_unasked(cli, saved, tmp_path, existing):
    (tmp_path / existing).write_text("mine")
    result = cli("export", saved / "lenet", tmp_path / "model.jax")
    assert result.returncode == 2 and "--overwrite" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_mistakes(cli, saved, tmp_path):
    assert "--mean" in cli("export", saved / "bare", tmp_path / "model.jax").stderr
    assert "as a folder" in cli("export", saved / "lenet", saved / "lenet", "--overwrite").stderr
