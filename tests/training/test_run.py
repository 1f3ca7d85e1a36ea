"""Whole runs, in this process."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxvision as jv
from jaxvision import backend
from jaxvision.data.batches import example_order
from jaxvision.data.settings import Augment
from jaxvision.training import programs, progression
from jaxvision.training.losses import cross_entropy
from jaxvision.training.schedules import plateau_rate


def column(result, name):
    return [row[name] for row in result.history]


def test_a_run_learns_and_its_folder_gives_the_same_scores(fit, linear):
    result = fit(epochs=6)
    assert result.accuracy > 0.8 and (result.scores["split"], result.scores["examples"]) == ("test", 19)
    assert column(result, "step") == [4, 8, 12, 16, 20, 24]
    assert [json.loads(line) for line in (result.folder / "metrics.jsonl").read_text().splitlines()] == result.history
    saved = jv.load(result.folder, model=linear())
    assert jv.evaluate(saved, fit.data).to_json() == result.scores
    assert jv.evaluate(saved, fit.data, "val").loss == result.history[result.best_epoch - 1]["val_loss"]


@pytest.mark.parametrize("weights", ["equal", (1.0, 2.0, 0.5), "balanced"])
def test_the_loop_is_the_public_step_over_the_public_order(fit, linear, weights):
    settings = {"optimizer": "sgd", "schedule": "constant", "weight_decay": 0, "augment": Augment(), "seed": 5}
    result = fit(epochs=2, images={"train": fit.data["train"]}, val_fraction=0, class_weights=weights, **settings)
    images, labels = fit.data["train"]
    weights = {"equal": None, "balanced": 64 / 3 / np.bincount(labels)}.get(weights, weights)
    model, optimizer, preprocess = linear(), optax.sgd(0.02, 0.9), result.classifier.preprocess
    init_key, key = jax.random.key(5, impl="philox4x32"), jax.random.key(5)
    state = jv.TrainState.create(jax.jit(model.init)(init_key, np.zeros((1, 6, 6, 1))), optimizer, key)
    step = jv.make_train_step(
        model,
        optimizer,
        loss=lambda *a: cross_entropy(*a, smoothing=0.1, class_weights=weights),
        transform=lambda _, x, y: (preprocess(x), y),
    )
    losses = []
    for number in range(8):
        order = example_order(5, number, 64, 16)
        state, metrics = step(state, images[order], labels[order])
        losses.append(metrics["loss"])
    np.testing.assert_allclose(column(result, "loss"), np.reshape(losses, (2, 4)).mean(1), rtol=1e-5)
    jax.tree.map(lambda *a: np.testing.assert_allclose(*a, atol=1e-5), result.classifier.variables, state.variables)
    assert result.scores is None and result.best_epoch == 2


def test_streaming_changes_nothing(fit, outcome):
    assert outcome(fit("streamed", stream=True).folder) == outcome(fit("resident").folder)


def test_many_steps_a_dispatch_change_nothing(fit, monkeypatch):
    single = fit("single")
    monkeypatch.setattr(backend, "loops_on_device", lambda *_: True)
    monkeypatch.setattr(programs, "TRACE", 3)  # so that the device's record of steps wraps around
    np.testing.assert_allclose(column(fit("many"), "loss"), column(single, "loss"), rtol=1e-5)


def test_a_run_compiles_three_programs(fit, caplog):
    backend.compiler_options(
        xla_backend_optimization_level=0
    )  # a process tries each compiler option once, on an empty program
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        fit(max_steps=7, schedule="plateau", patience=0, reload_best=True, average=0.5)
    compiled = [record.getMessage() for record in caplog.records if record.getMessage().startswith("Compiling")]
    assert len(compiled) == 3, compiled


def test_the_seed_moves_the_weights_but_not_the_held_out_images(fit, outcome):
    first, second = (fit(f"seed{seed}", images=fit.data["train"], seed=seed, batch_size=12) for seed in (0, 1))
    assert outcome(first.folder)[0] != outcome(second.folder)[0]
    assert (first.folder / "membership.npy").read_bytes() == (second.folder / "membership.npy").read_bytes()


def test_the_saved_settings_repeat_the_run(fit, linear, outcome, tmp_path):
    first = fit(seed=3, augment={"shift": 1}, max_steps=10)
    again = jv.train(jv.TrainConfig(recipe=str(first.folder / "train.json"), out=tmp_path / "b"), linear(), fit.data)
    assert outcome(again.folder) == outcome(first.folder) and column(first, "step") == [4, 8, 10]


def test_the_test_split_chooses_nothing(fit, outcome):
    images, labels = fit.data["test"]
    spoilt = fit("spoilt", images=fit.data | {"test": (images, (labels + 1) % 3)})
    assert outcome(spoilt.folder) == outcome(fit().folder) and spoilt.accuracy < 0.3


def test_val_as_test_validates_on_training_images(fit, blobs):
    data = {"train": blobs(70), "val": fit.data["val"]}
    result = fit(images=data, val_as_test=True)
    assert (result.scores["split"], result.scores["examples"]) == ("test", 21)
    assert len(np.load(result.folder / "membership.npy")) == 64
    assert json.loads((result.folder / "train.json").read_text())["splits"] == {"train": 64, "val": 6, "test": 21}
    with pytest.raises(jv.InputError, match="--val-as-test is for data with a validation split and no test"):
        fit("other", val_as_test=True)


def worsening(fit):
    """Validation labels that contradict the training labels, so that the first epoch is the best."""
    images, labels = fit.data["val"]
    return {"train": fit.data["train"], "val": (images, (labels + 1) % 3)}


def test_early_stopping_keeps_the_best_weights(fit):
    result = fit(images=worsening(fit), epochs=9, early_stop=2, best_by="loss", schedule="constant")
    losses = column(result, "val_loss")
    assert (len(losses), result.best_epoch) == (3, 1) and result.scores["loss"] == losses[0] < losses[2]


def test_without_a_test_split_the_best_epoch_is_not_scored_again(fit, linear, monkeypatch):
    real, scored = progression.score, []
    for module in ("progression", "run"):
        monkeypatch.setattr(
            f"jaxvision.training.{module}.score", lambda r, name, v: scored.append(name) or real(r, name, v)
        )
    result = fit(images=worsening(fit), best_by="loss")
    assert scored == ["val"] * 3 and result.best_epoch == 1
    assert jv.evaluate(jv.load(result.folder, model=linear()), worsening(fit)).to_json() == result.scores


@pytest.mark.parametrize("reload_best", [False, True])
def test_plateau_cuts_the_rate_and_may_reload(fit, reload_best):
    settings = {"schedule": "plateau", "patience": 1, "rate_factor": 1e-5, "best_by": "loss"}
    result = fit(images=worsening(fit), epochs=4, reload_best=reload_best, **settings)
    losses = column(result, "val_loss")
    expected = [plateau_rate(0.02, losses[:seen], 1e-5, 1) for seen in range(4)]
    assert column(result, "learning_rate") == pytest.approx(expected) and expected[3] < expected[2]
    # The last epoch barely moves, so it shows which weights it began from.
    assert losses[3] == pytest.approx(losses[0 if reload_best else 2], abs=1e-3) and losses[2] > losses[0] + 0.01


def test_the_average_is_what_is_validated_and_saved(fit, linear):
    plain, mean = fit("plain"), fit("mean", average=0.9)
    assert column(mean, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5)
    assert column(mean, "val_loss")[-1] != pytest.approx(column(plain, "val_loss")[-1], rel=1e-2)
    assert jv.evaluate(jv.load(mean.folder, model=linear()), fit.data).loss == mean.scores["loss"]


def test_tensorboard_reads_the_events(fit):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = fit()
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    validation = events.Scalars("epoch/val_loss")
    assert [event.step for event in validation] == [4, 8, 12]
    assert [event.value for event in validation] == pytest.approx(column(result, "val_loss"))
    steps = events.Scalars("train/loss")
    assert [event.step for event in steps] == list(range(1, 13))
    assert np.mean([event.value for event in steps[:4]]) == pytest.approx(result.history[0]["loss"])


def test_divergence_stops_the_run_and_keeps_the_last_good_state(fit, linear, tmp_path):
    with pytest.raises(
        jv.InputError, match=r"diverged after step .* not finite.*Kept: the checkpoint.*--learning-rate"
    ):
        # Decay multiplies the weights by -1,000 a step, so they overflow in the fourth epoch or so.
        fit(epochs=9, optimizer="sgd", momentum=0, schedule="constant", learning_rate=1, weight_decay=1001)
    assert np.isfinite(jv.evaluate(jv.load(tmp_path / "run", model=linear()), fit.data).loss)
    assert not (tmp_path / "run/result.json").exists() and "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()


def test_weights_that_overflow_in_the_last_step_are_never_saved(fit, tmp_path):
    settings = {"optimizer": "sgd", "learning_rate": 1e30, "weight_decay": 1e30, "schedule": "constant"}
    with pytest.raises(jv.InputError, match=r"diverged.*Kept: nothing yet"):
        fit(images=fit.data["train"], val_fraction=0, max_steps=1, **settings)
    assert not (tmp_path / "run/model.safetensors").exists()


def test_one_class_stops(fit, linear, blobs, tmp_path):
    with pytest.raises(jv.InputError, match="one class only"):
        fit(module=linear(1), images=(blobs(12)[0], ["cat"] * 12))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [3, 7])
def test_fewer_images_than_a_batch(fit, blobs, count):
    result = fit(images=blobs(count))
    assert column(result, "step") == [1, 2, 3] and result.history[-1]["loss"] < result.history[0]["loss"]


def test_a_folder_with_spaces_and_other_scripts_resumes(fit, outcome):
    result = fit("내 run #1 (100%) ü")
    before = outcome(result.folder)
    (result.folder / "result.json").unlink()
    assert outcome(fit("내 run #1 (100%) ü", resume=True).folder) == before


def test_nothing_is_replaced_unasked(fit, contents, outcome, tmp_path):
    folder = fit().folder
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(jv.InputError, match=r"already holds a run.*--resume.*--overwrite"):
        fit(seed=1)
    with pytest.raises(jv.InputError, match="--class-weights has 2 numbers"):
        fit(overwrite=True, class_weights=(1, 2))
    assert {p: v for p, v in contents(folder).items() if p.name != ".lock"} == {
        p: v for p, v in before.items() if p.name != ".lock"
    }
    assert len(fit(overwrite=True, epochs=2).history) == 2 and (folder / "notes.txt").read_text() == "mine"
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["0000000008"]


@pytest.mark.parametrize(
    ("held", "settings", "message"),
    [
        ("model.safetensors", {}, "holds no run"),
        ("model.safetensors", {"resume": True}, "holds no run"),
        ("checkpoints/epoch3.pt", {"overwrite": True}, "is not from a run"),
    ],
)
def test_a_folder_of_other_things_is_left_alone(fit, contents, tmp_path, held, settings, message):
    (path := tmp_path / "run" / held).parent.mkdir(parents=True)
    path.write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(jv.InputError, match=message):
        fit(**settings)
    assert contents(tmp_path) == before


def test_runs_without_a_name_get_new_folders(fit, linear, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = jv.TrainConfig(epochs=3, batch_size=16, learning_rate=0.02, plots=False)
    folders = [jv.train(replace(config, resume=resume), linear(), fit.data).folder for resume in (False, False, True)]
    assert folders == [Path("runs/Linear-data"), Path("runs/Linear-data-2"), Path("runs/Linear-data-2")]


def test_a_read_only_folder(fit, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir(0o555)
    monkeypatch.setattr("os.access", lambda path, mode: Path(path).stat().st_mode & 0o200)  # as if we were not root
    with pytest.raises(jv.InputError, match="run is read-only"):
        fit()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accumulate": 99}, "more than the run's 12 batches"),
        ({"epochs": 2**30}, r"up to 2\*\*31 steps"),
        ({"reload_best": True}, "--schedule plateau"),
        ({"freeze": "body"}, "named stages"),
        ({"devices": 99}, "JAX sees only"),
        ({"normalize": "weights"}, "No preprocessing came"),
        ({"out": "a\\b"}, "backslash"),
        ({"out": "a**b"}, "cannot go under"),
        ({"model": "lenet"}, "Did you mean 'lenet5'"),
        ({"model": "lenet5", "freeze": "conv9"}, "Unknown stage to freeze 'conv9'"),
        ({"model": "lenet5", "options": {"num_classes": 7}}, "the data has 3"),
        ({"model": "lenet5", "options": {"dtype": "float16"}}, "Use --dtype"),
        ({"recipe": "lenet"}, "Unknown recipe"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(fit, tmp_path, settings, message):
    with pytest.raises(jv.InputError, match=message):
        fit(**settings)
    assert not list(tmp_path.iterdir())


def test_a_module_with_another_class_count_is_refused(fit, linear):
    with pytest.raises(jv.InputError, match=r"shape \[1, 5\].*has 3 classes"):
        fit(module=linear(5))


def test_a_step_too_large_for_the_machine_is_refused(fit, tmp_path):
    with pytest.raises(jv.InputError, match=r"Out of memory.*--batch-size"):
        fit(model="lenet5", image_size=64, options={"channels": (4096, 1, 1)}, batch_size=400_000)
    assert not list(tmp_path.iterdir())
