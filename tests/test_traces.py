"""Traced programs that the command keeps between runs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxvision as jv
from jaxvision import traces
from jaxvision.classifier import identity
from jaxvision.files import TRACED
from jaxvision.training.config import DEFINING
from jaxvision.training.plan import new_plan

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="traces are kept on a CPU only")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(TRACED, str(tmp_path / "traced"))
    return tmp_path / "traced"


def doubled(x, identity="doubling", calls=None):
    def function(x):
        (calls if calls is not None else []).append(x.shape)
        return {"twice": 2 * x}

    return jax.jit(traces.kept(function, identity))(x)["twice"]


def test_a_trace_serves_only_its_own_identity_shapes_and_source(folder, monkeypatch):
    calls = []
    for x, name in [(np.ones(2), "a"), (np.zeros(2), "a"), (np.ones(3), "a"), (np.ones(2), "b"), (np.arange(2), "a")]:
        np.testing.assert_array_equal(doubled(x, name, calls), 2 * x)
    assert len(calls) == len([*folder.iterdir()]) == 4
    monkeypatch.setattr(traces, "_surroundings", lambda: ["another version"])
    doubled(np.ones(2), "a", calls)
    assert len(calls) == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + bytes(40) + b[139:]])
def test_a_damaged_trace_is_replaced(folder, damage):
    doubled(np.ones(2))
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    calls = []
    assert [doubled(np.ones(2), calls=calls).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert len(calls) == 1


def test_a_cache_that_cannot_be_written_is_passed_over(folder):
    folder.write_text("a file is in the way")
    assert doubled(np.ones(2)).tolist() == [2, 2]


def test_a_users_own_code_is_never_kept(folder):
    class Changed(type(jv.create_model("lenet5"))):
        pass

    assert identity(Changed(), None) is None
    doubled(np.ones(2), None)
    assert not folder.exists()


def test_every_option_of_a_model_is_in_its_identity():
    changes = {bool: lambda x: not x, int: lambda x: x * 2 + 16, float: lambda x: x + 0.125}
    for name in ("lenet5", "alexnet", "vgg11", "resnet18", "vit_ti16", "convnext_atto", "efficientnet_b0"):
        model = jv.create_model(name)
        values = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
        others = [{key: changes[type(value)](value)} for key, value in values.items() if type(value) in changes]
        for other in [*others, {"dtype": jnp.bfloat16}, {"frozen": ("head",)}]:
            assert identity(model.clone(**other), None) != identity(model, None), (name, other)


def test_a_runs_identity_has_every_setting_but_the_seed_and_the_datas_name():
    def plan(labels, **settings):
        data = {"train": (np.random.default_rng(0).integers(256, size=(24, 8, 8, 1), dtype=np.uint8), labels)}
        return new_plan(jv.TrainConfig(model="lenet5", val_fraction=0, **settings), None, data)[0].identity

    even, uneven = np.arange(24) % 2, np.arange(24) // 16
    assert plan(even) == plan(uneven, seed=1) != plan(even, learning_rate=0.5)
    assert plan(even, class_weights="balanced") != plan(uneven, class_weights="balanced")
    assert plan(even)[1].keys() >= set(DEFINING)


def test_a_run_gives_the_same_weights_from_python_and_from_new_or_kept_traces(cli, tmp_path, monkeypatch):
    def weights(name):
        flags = "--model vit_compact --option depth=1 --option width=16 --max-steps 3 --limit 64 16 --no-plots"
        assert cli("train", *flags.split(), "--out", tmp_path / name).returncode == 0
        return load_file(tmp_path / name / "model.safetensors")

    without = weights("without")
    monkeypatch.setenv(TRACED, str(tmp_path / "traced"))
    np.testing.assert_equal(weights("new"), without)
    monkeypatch.setattr(jax.export, "export", lambda *a, **k: pytest.fail)
    np.testing.assert_equal(weights("kept"), without)
