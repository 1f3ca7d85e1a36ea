"""Folders that earlier code wrote must open in every later release. Never regenerate these fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxvision as jv
from tests.convert.samples import error

FIXTURES = Path(__file__).parents[1] / "fixtures"


def column(result, name):
    return [row[name] for row in result.history]


def test_format_version_1_still_opens():
    """The folder was written by the first release, and its logits by PyTorch. Never regenerate it."""
    folder = FIXTURES / "saved_model_v1"
    classifier = jv.load(folder)
    images = np.sin(np.arange(2 * 32 * 32 * 3, dtype=np.float32) * 0.37).reshape(2, 32, 32, 3) * [[[[1]]], [[[3]]]]
    assert error(classifier(images), json.loads((folder / "logits.json").read_text())) < 1e-5
    assert classifier.class_names == ["circle", "square", "étoile"]
    assert classifier.preprocess == jv.Preprocess(32, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3), 36, interpolation="bicubic")


def test_a_run_folder_of_format_1_opens_and_resumes(tmp_path):
    """The fixture was stopped part of the way through its second epoch. It must never be regenerated."""
    folder = shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    first = json.loads((folder / "metrics.jsonl").read_text())
    assert jv.evaluate(jv.load(folder), "digits", "val").loss == pytest.approx(first["val_loss"], rel=1e-4)
    result = jv.train(jv.TrainConfig(out=folder, resume=True, plots=False))
    assert result.history[0] == first and column(result, "epoch") == [1, 2, 3]
    assert column(result, "loss") == pytest.approx([2.2397, 1.8595, 1.7024], rel=1e-2)


def test_a_stopped_run_of_release_0_1_0_ends_where_its_unbroken_twin_did(tmp_path):
    runs = shutil.copytree(FIXTURES / "runs_0.1.0", tmp_path / "runs")
    resumed, whole = (jv.train(jv.TrainConfig(out=runs / x, resume=True, plots=False)) for x in ("stopped", "finished"))
    assert column(whole, "loss") == pytest.approx([2.392084, 2.362483, 2.336930]) and "95% interval" in str(whole)
    assert column(resumed, "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)
    for classifier in resumed.classifier, jv.load(runs / "finished"):
        assert jv.evaluate(classifier, "digits", limit=20).loss == pytest.approx(whole.scores["loss"], rel=1e-5)
        assert (classifier.preprocess.levels, classifier.preprocess.background) == ((0, 65535), 255)
