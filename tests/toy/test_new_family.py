"""A family is three files and a line in each table of names. This adds one so, and asks everything of it."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import jaxvision as jv  # noqa: E402
import torch_ref  # noqa: E402
from jaxvision import models  # noqa: E402
from jaxvision.convert import families  # noqa: E402
from jaxvision.parity.twins import narrow, random_images, random_twin  # noqa: E402
from parity_tests.test_bfloat16 import error_ratios  # noqa: E402
from tests.convert.samples import error, identical  # noqa: E402
from tests.toy import converter, model, twin  # noqa: E402


@pytest.fixture(autouse=True)
def lines_in_the_tables(monkeypatch):
    monkeypatch.setitem(models.FAMILIES, model.Toy, model.FAMILY)
    monkeypatch.setitem(models.MODELS, "toy", model.FAMILY.presets["toy"])
    monkeypatch.setitem(torch_ref.MODELS, "toy", twin.PRESETS["toy"])
    monkeypatch.setitem(families.CONVERTERS, model.Toy, converter.ToyConverter())


def test_it_trains_saves_and_exports(cli, tmp_path):
    labels = np.arange(90) % 3
    images = np.random.default_rng(0).integers(100, size=(90, 8, 8, 3)) + 100 * np.eye(3)[labels][:, None, None]
    images = images.astype(np.uint8)
    result = jv.train(jv.TrainConfig(model="toy", epochs=6, plots=False, out=tmp_path / "run"), data=(images, labels))
    assert (result.accuracy, result.config.learning_rate) == (1, 0.03)
    assert cli("export", result.folder, tmp_path / "toy.jax").returncode == 0
    logits = jax.export.deserialize(bytearray((tmp_path / "toy.jax").read_bytes())).call(images)
    assert error(logits, result.classifier(result.classifier.preprocess(images))) < 1e-5
    assert "mix" in cli("summary", "toy").stdout


def test_it_converts_both_ways(cli, tmp_path):
    module, variables = random_twin(jv.create_model("toy", width=5))
    torch.save(module.state_dict(), tmp_path / "bare.pt")
    assert "--model toy" in cli("convert", tmp_path / "bare.pt", tmp_path / "saved").stderr
    for classifier in jv.from_torch(module), jv.load(tmp_path / "bare.pt", model="toy"):
        assert classifier.model == jv.create_model("toy", width=5) and identical(classifier.variables, variables)
        back = jv.to_torch(classifier).state_dict()
        assert all(torch.equal(value, back[key]) for key, value in module.state_dict().items())


@pytest.mark.parametrize("fast", [True, False])
def test_it_passes_every_level_of_parity(fast):
    member = narrow(jv.create_model("toy", fast=fast))
    module, variables = random_twin(member)
    report = jv.compare(module, member, variables, random_images(member, batch=3), train=True)
    assert report.ok and [stage.name for stage in report.stages] == ["stem", "pool", "mix", "head"]
    assert all(stage.parameters[0] == stage.parameters[1] for stage in report.stages)
    assert report.worst("float32") < 1e-4 and max(report.worst("float64"), report.worst("gradient")) < 1e-9
    assert len(report.trajectory.losses) == 20 and report.trajectory.error < 1e-7


def test_bfloat16_loses_no_more_than_autocast():
    assert max(error_ratios(jv.create_model("toy"))) < 2
