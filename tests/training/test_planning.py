"""The run for a user who names no model, and `time`. Clocks are made up, so nothing here depends on speed."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision.convert.readers import hub
from jaxvision.convert.state_dicts import to_variables
from jaxvision.summary import forward_flops
from jaxvision.training import backbones, measuring, opening
from jaxvision.training.backbones import Machine, choose
from jaxvision.training.defaults import Images
from tests.convert.samples import random_state

LAPTOP, CARD = Machine(3e11, 3e11, "float32", 8, 12), Machine(3e13, 2e14, "bfloat16", 20, 30)
PHOTOS, THUMBNAILS = Images(540, 500, False), Images(5000, 32, False)


def chosen(images, machine=LAPTOP, **settings):
    choice = choose(jv.TrainConfig(**settings), images, images.count // 9, machine)
    return choice.backbone.is_dinov2, choice.backbone.scale, choice.backbone.size, choice.depth


def test_the_choice_follows_the_images_the_time_and_the_machine():
    assert chosen(PHOTOS) == (True, "small", 140, "head")
    assert chosen(replace(PHOTOS, count=100)) == (True, "base", 168, "head")
    assert chosen(PHOTOS, time=120) == (True, "base", 196, "top")
    assert chosen(PHOTOS, CARD) == (True, "base", 224, "whole")
    assert chosen(THUMBNAILS) == (False, "small", 144, "whole")
    assert chosen(THUMBNAILS, time=30) == (False, "small", 80, "head")


def test_the_users_settings_stand():
    assert chosen(PHOTOS, image_size=100)[2:] == (100, "head")
    assert chosen(THUMBNAILS, freeze="body")[3] == chosen(THUMBNAILS, epochs=0)[3] == "head"
    assert chosen(PHOTOS, epochs=3)[3] == chosen(PHOTOS, learning_rate=1e-5)[3] == "whole"


@given(st.integers(2, 10**6), st.sampled_from([32, 500]), st.floats(0.1, 1e4), st.sampled_from([LAPTOP, CARD]))
def test_a_time_is_met_or_refused_with_one_that_would_be(count, side, seconds, machine):
    images = Images(count, side, False)
    try:
        choice = choose(jv.TrainConfig(time=seconds), images, 0, machine)
    except jv.InputError as error:
        least = int(re.search(r"--time (\d+)", str(error))[1])
        assert least > seconds
        choice = choose(jv.TrainConfig(time=(seconds := least)), images, 0, machine)
    assert machine.fixed + min(count, 1000) * choice.backbone.flops / machine.rate <= seconds


def test_a_backbones_flops_are_near_the_models():
    flops = forward_flops(jv.create_model("dinov2_s14", image_size=140, registers=4))
    assert backbones.Backbone(True, "small", 140).flops == pytest.approx(flops, rel=0.02)


@pytest.fixture
def backbone(tmp_path, monkeypatch):
    """Tiny random weights stand in for every backbone, under its name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measuring, "_measure", lambda *_: LAPTOP)
    model = jv.create_model("dinov2_s14", width=16, depth=2, num_heads=2, position_grid=2, num_classes=2)
    classifier = jv.Classifier(model, to_variables(model, random_state(model)), jv.Preprocess.imagenet())
    for scale in backbones.WIDTHS:
        classifier.save(name := backbones.Backbone(True, scale, 0).weights)
    return name


@pytest.fixture
def photos(blobs):
    images, labels = blobs(45, side=70, channels=3)
    return np.maximum(images // 2, 200 * np.eye(3, dtype=np.uint8)[labels, None, None]), labels


def test_with_no_model_a_backbone_gets_a_fitted_head(backbone, photos, caplog, outcome):
    caplog.set_level("INFO", "jaxvision")
    result = jv.train(jv.TrainConfig(image_size=28, epochs=0, out="a"), data=photos)
    assert f"{backbone}, under the licence apache-2.0" in caplog.text
    assert (result.accuracy, [row["step"] for row in result.history]) == (1, [0])
    assert [p["top"][0]["index"] for p in jv.load("a").predict(photos[0][:6])] == photos[1][:6].tolist()
    Path("a/result.json").unlink()
    first = outcome(Path("a"))
    assert outcome(jv.train(jv.TrainConfig(out="a", resume=True), data=photos).folder) == first


def test_without_the_weights_it_stops_with_the_remedy(photos, monkeypatch, tmp_path):
    def unreachable(*_):
        raise jv.InputError("Could not reach the hub.")

    monkeypatch.setattr(hub, "_download", unreachable)
    with pytest.raises(jv.InputError, match=r"dinov2.*Could not reach.*--model resnet18"):
        jv.train(jv.TrainConfig(out=tmp_path / "run"), data=photos)
    assert not any(tmp_path.iterdir())


def test_small_grey_images_keep_lenet(blobs, tmp_path):
    result = jv.train(jv.TrainConfig(out=tmp_path, sanity_check=True, plots=False), data=blobs(30, side=28))
    assert result.config.model == "lenet5"


@pytest.fixture
def one_second_a_step(monkeypatch):
    """And no time for anything else."""
    monkeypatch.setattr(measuring.Clock, "seconds", 0.0)
    monkeypatch.setattr(opening, "_pace", lambda *_: 1.0)
    monkeypatch.setattr(opening, "agreed", lambda _: 0.0)  # scoring takes no time


def test_a_timed_run_is_recorded_and_repeats_on_a_machine_of_any_speed(fit, outcome, one_second_a_step, monkeypatch):
    result = fit("a", time=31.5, epochs=None)
    assert (result.config.max_steps, result.history[-1]["step"]) == (30, 30)
    assert result.history[-1]["learning_rate"] < 0.01 * result.config.learning_rate  # the schedule ran its course
    monkeypatch.setattr(opening, "_pace", None)
    assert outcome(fit("b", recipe=str(result.folder), epochs=None).folder) == outcome(result.folder)


def test_a_time_that_is_too_short_or_contradicted(fit, one_second_a_step, tmp_path):
    with pytest.raises(jv.InputError, match="Pass --time 13 or more"):
        fit(time=5, epochs=None)
    with pytest.raises(jv.InputError, match="Leave out --epochs"):
        fit(time=50, epochs=3)
    assert not any(tmp_path.iterdir())


def test_steps_that_harm_a_fitted_head_are_not_kept(backbone, photos):
    harmful = {"learning_rate": 0.5, "optimizer": "sgd", "clip": 0, "epochs": 1, "best_by": "loss", "plots": False}
    config = jv.TrainConfig(weights=backbone, image_size=28, fit_head=True, average=0.5, **harmful)
    result = jv.train(config, data=photos)
    assert (len(result.history), result.best_epoch, result.accuracy) == (2, 1, 1)
    assert jv.evaluate(jv.load(result.folder), photos, "all").accuracy == 1


def test_the_model_card(cli, tmp_path, monkeypatch, outcome):
    monkeypatch.chdir(tmp_path)
    assert cli("train", "--max-steps", 2, "--limit", 64, "--no-plots", "--out", "my run").returncode == 0
    card, scores = (
        Path("my run/model_card.md").read_text(),
        json.loads(Path("my run/result.json").read_text())["scores"],
    )
    assert f"{scores['accuracy']:.2%} (95% interval {scores['accuracy_interval'][0]:.1%}" in card
    assert str(tmp_path) not in card
    assert cli(*shlex.split(card.splitlines()[-1])[1:], "--no-plots", "--out", "again").returncode == 0
    assert outcome(Path("again")) == outcome(Path("my run"))


def test_a_card_keeps_names_as_text_and_never_replaces_the_users(fit, blobs, tmp_path):
    images, labels = blobs(30)
    data = images, np.array(["<script>", "a|b", "![x](y)"])[labels]
    card = fit(images=data).folder / "model_card.md"
    assert all(f"| {name} |" in card.read_text() for name in (r"\<script\>", r"a\|b", r"!\[x\](y)"))
    card.write_text("mine")
    fit(images=data, overwrite=True)
    assert card.read_text() == "mine"


def test_no_failure_to_find_a_licence_stops_a_run(monkeypatch):
    def broken(*_):
        raise OverflowError("from deep inside a network library")

    monkeypatch.setattr(hub, "_download", broken)
    assert hub.licence_of("hf:owner/name") is None


def test_a_licence_is_read_from_the_weights_card(tmp_path):
    assert hub.licence_of(str(tmp_path)) is None
    (tmp_path / "README.md").write_text("---\ntags: []\nlicense: cc-by-nc-4.0\n---\n")
    assert hub.licence_of(str(tmp_path)) == "cc-by-nc-4.0"
