"""`jaxvision parity`."""

import flax.linen as nn
import pytest

import jaxvision as jv
from jaxvision.parity.twins import random_twin


def test_a_name(cli):
    result = cli("parity", "lenet5", "--activation", "tanh")
    assert result.returncode == 0
    assert "20 steps of SGD" in result.stdout and "The two agree." in result.stdout
    assert ["conv1", "2x28x28x6", "156"] in [line.split()[:3] for line in result.stdout.splitlines()]


def test_saved_weights(cli, tmp_path):
    model = jv.create_model("lenet5")
    jv.Classifier(model, random_twin(model)[1]).save(tmp_path)
    assert cli("parity", tmp_path, "--no-float64").returncode == 0


def test_a_large_model_leaves_the_steps_to_a_narrow_member(cli, monkeypatch):
    monkeypatch.setattr("jaxvision.parity.compare.SMALL", 1000)
    result = cli("parity", "lenet5")
    assert result.returncode == 0
    assert "20 steps of SGD" in result.stdout and "narrow member" in result.stdout


def test_a_mismatch_is_status_one(cli, monkeypatch):
    monkeypatch.setattr("jaxvision.models.lenet.flatten", lambda x: nn.tanh(x[:, 0, 0]))
    result = cli("parity", "lenet5", "--no-float64")
    assert result.returncode == 1
    assert "First mismatch: flatten" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vgg61"], "Did you mean"),
        (["nowhere/model.pt"], "model.pt"),
        (["--eps", "1e-5"], "need a model"),
        (["lenet5", "--steps", "-1"], "negative"),
        (["lenet5", "--image-size", "8"], "at least 16"),
    ],
)
def test_mistakes(cli, arguments, message):
    result = cli("parity", *arguments)
    assert result.returncode == 2 and message in result.stderr
