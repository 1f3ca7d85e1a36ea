"""What a run may remove, which images its scores count, and what it leaves of the program around it."""

import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score

import jaxvision as jv
from jaxvision.convert.state_dicts import to_variables
from jaxvision.store.journal import Journal
from jaxvision.training.scores import Scores
from tests.convert.samples import identical, narrow, random_state

USERS = ["train.json", "config.json", "checkpoints/0000000001/a.pt", "plots/curves.png", "metrics.jsonl", ".lock"]


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"mine": 1}')


def photos(folder, blobs, count=30):
    for number, (image, label) in enumerate(zip(*blobs(count), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(folder / f"{label}/{number}.png")
    return folder


@pytest.mark.parametrize("name", USERS)
@pytest.mark.parametrize("flag", ["overwrite", "resume"])
def test_files_that_no_run_wrote_are_never_replaced(fit, tmp_path, contents, name, flag):
    put(tmp_path / "run", name)
    before = contents(tmp_path / "run")
    with pytest.raises(jv.InputError, match=r"not from a run|format_version"):
        fit(**{flag: True})
    assert contents(tmp_path / "run") == before


def test_the_users_files_inside_a_run_outlive_it(fit, tmp_path):
    fit(plots=True)
    mine = "plots/mine.png", "checkpoints/7/a.pt", "tensorboard/events.out.tfevents.1.torch", "b/.partial-12345678/a"
    put(tmp_path / "run", *mine)
    fit(overwrite=True)
    assert all((tmp_path / "run" / name).is_file() for name in mine)
    assert not (tmp_path / "run/plots/curves.png").exists()


@pytest.mark.parametrize("out", ["~/w", "{home}/link", "{home}/w/../w", "{home}"])
def test_the_starting_weights_are_safe_under_any_name(tmp_path, monkeypatch, cli, out):
    monkeypatch.setenv("HOME", str(tmp_path))
    put(tmp_path / "w", "config.json", "model.safetensors")
    (tmp_path / "link").symlink_to(tmp_path / "w")
    done = cli("train", "--weights=~/w", f"--out={out.format(home=tmp_path)}", "--overwrite")
    assert done.returncode == 2 and "would replace the weights that it starts from" in done.stderr


def test_a_runs_own_output_is_never_data(fit, tmp_path, blobs):
    data = photos(tmp_path / "data", blobs)
    before = jv.open_dataset(data)
    for out in "data/runs/first", "data/second":
        fit(out, images=data, plots=True, epochs=1)
    after = jv.open_dataset(data)
    assert (after.fingerprint, after.reading) == (before.fingerprint, before.reading)


def test_images_that_were_trained_on_count_in_no_score(fit, tmp_path, blobs, caplog):
    data = photos(tmp_path / "photos", blobs)
    classifier = fit(images=data, val_fraction=0.2).classifier
    for split in ("train", "test"):
        shutil.copytree(data, tmp_path / "sorted" / split)
    assert jv.evaluate(classifier, tmp_path / "sorted").examples == 6
    assert "Not scoring 24 of the 30 test images" in caplog.text
    assert jv.evaluate(classifier, tmp_path / "sorted", "all").examples == 60
    for name in jv.open_dataset(data, val_fraction=0.2).split("val").names:
        (tmp_path / "sorted/test" / os.path.relpath(name, data)).unlink()
    with pytest.raises(jv.InputError, match="trained on every image of the test split"):
        jv.evaluate(classifier, tmp_path / "sorted")


def test_copies_of_training_images_leave_the_test_split_and_fine_tuning_remembers_them(fit, blobs):
    (images, labels), fresh = fit.data["train"], fit.data["test"]
    test = np.concatenate([images[:5], fresh[0]]), np.concatenate([labels[:5], fresh[1]])
    first = fit(images=fit.data | {"test": test})
    assert first.scores["examples"] == 19
    second = fit("second", first.classifier, {"train": blobs(64, seed=5), "test": test})
    assert second.scores["examples"] == jv.evaluate(second.classifier, {"test": test}).examples == 19


def best(mistakes, examples):
    rows = [{"epoch": n, "val_accuracy": 1 - wrong / examples, "val_loss": 1} for n, wrong in enumerate(mistakes, 1)]
    return Journal(epochs=rows).best_epoch("evidence", examples)


def test_only_a_clear_lead_keeps_an_earlier_epoch():
    assert best([3, 0, 1, 2, 1], 6) == 5
    assert best([90, 30, 33, 80, 81], 5000) == 3
    assert best([30, 34, 38, 42, 46], 5000) == 2  # a slow decline is no less a decline


@given(st.lists(st.integers(0, 50), min_size=2, max_size=12))
def test_the_kept_epoch_is_the_latest_or_the_one_kept_before(mistakes):
    assert best(mistakes, 50) in (len(mistakes), best(mistakes[:-1], 50))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=60))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scores_carry_their_uncertainty(pairs):
    labels, predictions = np.array(pairs).T
    scores = Scores("test", "abc", labels, predictions, labels, np.ones(len(labels))).to_json()
    interval = binomtest(int((labels == predictions).sum()), len(labels)).proportion_ci(method="wilson")
    assert scores["accuracy_interval"] == pytest.approx(interval, abs=1e-6)
    assert scores["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predictions))


def test_a_class_that_is_never_predicted_is_named():
    labels = np.array([0] * 30 + [1, 2])
    text = str(Scores("val", ["big", "middle", "small"], labels, labels % 2, labels, np.ones(32)))
    assert "balanced accuracy 66.7%; weakest class small, never recognised: 0 of 1 right" in text


def test_a_classifier_is_trained_from_its_weights_and_stays_usable(fit, blobs):
    model = narrow("vit_b16", num_classes=3, in_channels=1)
    preprocess = jv.Preprocess(12, (0.3,), (0.2,), interpolation="bicubic")
    start = jv.Classifier(model, jax.device_put(to_variables(model, random_state(model))), preprocess, list("012"))
    result = fit("same", start, learning_rate=0, epochs=1)
    assert identical(result.classifier.variables, start.variables)
    assert result.classifier.preprocess == replace(preprocess, resize=(12, 12))
    other = fit("other", start, blobs(40, classes=2), learning_rate=0, epochs=1).classifier
    assert other.model.num_classes == 2
    assert identical(other.variables["params"]["block1"], start.variables["params"]["block1"])
    shutil.rmtree(result.folder / "checkpoints")
    (result.folder / "result.json").unlink()
    with pytest.raises(jv.InputError, match="model=that classifier"):
        jv.train(jv.TrainConfig(out=result.folder, resume=True), data=fit.data)


def test_training_leaves_logging_and_hooks_as_they_were(fit, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    hook = sys.unraisablehook
    fit(stream=True)
    assert not logging.getLogger().handlers and sys.unraisablehook is hook


@pytest.mark.slow
def test_a_compiled_program_that_was_cut_short_heals(command, tmp_path):
    def train():
        arguments = [*command, "train", "--sanity-check", "--no-plots", "--out", tmp_path / "run", "--overwrite"]
        environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
        return subprocess.run(
            arguments, env=environment | {"JAXVISION_CACHE": tmp_path}, capture_output=True, text=True
        )

    train()
    largest = max((tmp_path / "compiled").iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest, 1000)
    done = train()
    assert done.returncode == 0 and "Warning" not in done.stderr and largest.stat().st_size > 1000


@pytest.mark.slow
def test_a_label_that_the_locale_cannot_spell_is_printed(command, tmp_path, blobs):
    data = photos(tmp_path / "data", blobs, 6)
    (data / "0").rename(data / "고양이")
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([*command, "inspect", data], env=plain, capture_output=True, text=True)
    assert done.returncode == 0 and json.dumps("고양이")[1:-1] in done.stdout
