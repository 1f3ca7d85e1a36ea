import json
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxvision as jv
from jaxvision.convert.closeness import relative_error
from jaxvision.export import export
from jaxvision.models import FAMILIES

onnxruntime = pytest.importorskip("onnxruntime")

from jaxvision.onnx_file.translate import to_onnx  # noqa: E402


def test_the_command_writes_one_file_that_says_how_to_use_it(cli, saved, tmp_path):
    assert cli("export", saved / "vit", tmp_path / "m.onnx").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    session, classifier = onnxruntime.InferenceSession(tmp_path / "m.onnx"), jv.load(saved / "vit")
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert about["class_names"] == classifier.class_names
    assert jv.Preprocess.from_json(about["preprocess"]) == classifier.preprocess
    assert (session.get_inputs()[0].shape, session.get_inputs()[0].type) == (["batch", 8, 8, 3], "tensor(uint8)")
    for batch in 1, 7:
        images = np.random.default_rng(batch).integers(256, size=(batch, 8, 8, 3), dtype=np.uint8)
        assert (
            relative_error(session.run(None, {"images": images})[0], classifier(classifier.preprocess(images))) < 1e-5
        )
    assert "--overwrite" in cli("export", saved / "vit", tmp_path / "m.onnx").stderr


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lenet5", {"in_channels": 3}),
        ("alexnet", {"lrn": True}),
        ("vgg11_bn", {"depths": (1, 1, 1, 1, 1)}),
        ("resnet50", {"depths": (1, 1, 1, 1)}),
        ("dinov2_s14", {"registers": 2, "pool": "cls+mean"}),
        ("convnext_atto", {}),
        ("mobilenet_v3_small", {}),
    ],
)
def test_every_family(name, options, random_variables, tmp_path):
    model = jv.create_model(name, **FAMILIES[type(jv.create_model(name))].narrow | options)
    preprocess = jv.Preprocess(model.image_size, (0.5,) * 3, (0.3,) * 3, pad=2)
    assert export(jv.Classifier(model, random_variables(model), preprocess), tmp_path / "m.onnx") < 1e-5


def test_what_cannot_be_written_is_named():
    with pytest.raises(jv.InputError, match="operation sort"):
        to_onnx(lambda x: jnp.sort(x), (4,), np.float32)


def test_nothing_is_written_if_onnxruntime_disagrees_or_is_missing(saved, tmp_path, monkeypatch):
    call, classifier = jv.Classifier.__call__, jv.load(saved / "lenet")
    monkeypatch.setattr(jv.Classifier, "__call__", lambda self, images: 1.001 * call(self, images))
    with pytest.raises(jv.InputError, match="is off by"):
        export(classifier, tmp_path / "m.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(jv.InputError, match=r"\[onnx\]"):
        export(classifier, tmp_path / "m.onnx")
    assert not any(tmp_path.iterdir())
