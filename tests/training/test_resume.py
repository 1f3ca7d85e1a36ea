"""Stopping and carrying on, in this process. `test_processes.py` does the same to real ones."""

import json
import os
import shutil
import signal

import pytest

import jaxvision as jv
from jaxvision.store import run_folder
from jaxvision.training import loop, progression

SETTINGS = {"epochs": 4, "checkpoint_epochs": 1, "augment": {"shift": 1}}


@pytest.fixture
def stop_at(fit, monkeypatch):
    """Starts or resumes a run, and sends this process a signal as it takes the given step."""

    def run(last, number=signal.SIGINT, **settings):
        take_steps = progression.take_steps

        def signalling(run, train, step, count):
            if step + count == last:
                signal.raise_signal(number)
            return take_steps(run, train, step, count)

        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)) as stop:
            patch.setattr(loop, "STRETCH_SECONDS", 1e-9)  # one step a stretch
            patch.setattr(progression, "take_steps", signalling)
            fit(**SETTINGS | settings, resume=True)
        return stop.value

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stream": True, "accumulate": 3, "average": 0.9, "optimizer": "muon", "schedule": "one-cycle"},
        {"schedule": "plateau", "patience": 0, "reload_best": True, "learning_rate": 3.0, "rate_factor": 0.9},
    ],
    ids=["plain", "stateful", "plateau"],
)
def test_interruptions_change_nothing(fit, stop_at, outcome, tmp_path, settings):
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    assert isinstance(stop_at(2, **settings), KeyboardInterrupt)
    assert stop_at(8, signal.SIGTERM, **settings).code == 143
    stop_at(11, **settings)
    assert sorted(int(path.name) for path in (tmp_path / "run/checkpoints").iterdir()) == [8, 11]
    resumed, whole = fit(**SETTINGS | settings, resume=True), fit("whole", **SETTINGS | settings)
    assert outcome(resumed.folder) == outcome(whole.folder) and resumed.scores == whole.scores
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))


def test_a_folder_whose_name_looks_like_a_pattern_or_an_address(fit, stop_at, outcome, caplog):
    out = "запуск [2] *? %41#"
    stop_at(6, out=out)
    assert outcome(fit(out, **SETTINGS, resume=True).folder) == outcome(fit("whole", **SETTINGS).folder)
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_a_read_only_folder_is_named_before_any_work(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # permissions do not bind root
    with pytest.raises(jv.InputError, match=f"{tmp_path.name} is read-only"):
        fit("runs/new", images="./unread")


def test_resume_needs_no_settings_and_repeats_no_event(fit, stop_at, linear, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    stop_at(10)
    shutil.rmtree(tmp_path / "run/checkpoints/0000000010")  # as if killed: the logs are ahead of the checkpoint
    jv.train(jv.TrainConfig(out=tmp_path / "run", resume=True, plots=False), linear(), fit.data)
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 17))


def test_checkpoints_by_elapsed_time(fit, monkeypatch):
    saved = []
    monkeypatch.setattr(loop, "STRETCH_SECONDS", 1e-9)
    monkeypatch.setattr(loop.Checkpoints, "save", lambda self, state, journal, keep: saved.append(journal.step))
    fit(**SETTINGS | {"checkpoint_epochs": 3})
    fit("timed", **SETTINGS, checkpoint_seconds=0)
    assert saved == [12, 16, *range(1, 17)]


def test_resuming_a_finished_run_changes_nothing(fit, contents):
    first = fit(**SETTINGS)
    before = contents(first.folder)
    again = fit(**SETTINGS, resume=True)
    assert contents(first.folder) == before and (again.scores, again.history) == (first.scores, first.history)
    assert jv.evaluate(again.classifier, fit.data).to_json() == first.scores


def test_other_settings_or_data_are_refused(fit, stop_at, contents, tmp_path):
    stop_at(5)
    before = contents(tmp_path / "run/checkpoints")
    with pytest.raises(jv.InputError, match="other settings: --epochs was 4; --seed was 0"):
        fit(**SETTINGS | {"epochs": 5}, seed=1, resume=True)
    with pytest.raises(jv.InputError, match="other settings: --augment was"):
        fit(**SETTINGS | {"augment": {"hflip": 0.5}}, resume=True)
    images, labels = fit.data["train"]
    changed = images.copy()
    changed[7, 0, 0] += 1
    with pytest.raises(jv.InputError, match="other data"):
        fit(**SETTINGS, images=fit.data | {"train": (changed, labels)}, resume=True)
    with pytest.raises(jv.InputError, match="module of your own"):
        jv.train(jv.TrainConfig(out=tmp_path / "run", resume=True))
    assert contents(tmp_path / "run/checkpoints") == before


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.unlink()  # it may have a second name
    path.write_bytes(data)


DAMAGE = {
    "cut arrays": lambda folder: [path.write_bytes(path.read_bytes()[:40]) for path in folder.glob("state/*/0*")],
    "flipped bits": lambda folder: [flip(path, path.stat().st_size // 2) for path in folder.glob("state/*/0*")],
    "no state": lambda folder: shutil.rmtree(folder / "state"),
    "no metadata": lambda folder: (folder / "state/_METADATA").write_text("{"),
    "empty journal": lambda folder: (folder / "journal.json").write_text(""),
    "other step": lambda folder: (path := folder / "journal.json").write_text(
        path.read_text().replace('p": ', 'p": 1')
    ),
    "flipped weights": lambda folder: flip(folder / "model.safetensors", -1),
}


def test_a_damaged_checkpoint_is_never_used(fit, stop_at, outcome, tmp_path, caplog):
    whole = outcome(fit("whole", **SETTINGS).folder)
    stop_at(10)
    for name, damage in DAMAGE.items():
        caplog.clear()
        damage(shutil.copytree(tmp_path / "run", tmp_path / name) / "checkpoints/0000000010")
        assert outcome(fit(name, **SETTINGS, resume=True).folder) == whole
        assert "0000000010 is damaged" in caplog.text, name
    for checkpoint in (tmp_path / "run/checkpoints").iterdir():
        DAMAGE["cut arrays"](checkpoint)
    with pytest.raises(jv.InputError, match=r"0000000008 is damaged.*delete .*checkpoints to resume from the start"):
        fit(**SETTINGS, resume=True)
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert outcome(fit(**SETTINGS, resume=True).folder) == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: "{", "not valid JSON"),
        (lambda record: json.dumps(record | {"format_version": 2}), "format version 2"),
        (lambda record: json.dumps(record | {"config": {"epoch": 1}}), "Unknown setting 'epoch'"),
        (lambda record: json.dumps(record | {"classifier": []}), "'classifier'"),
    ],
)
def test_a_damaged_plan_is_named(fit, stop_at, tmp_path, change, message):
    stop_at(1)
    path = tmp_path / "run/train.json"
    path.write_text(change(json.loads(path.read_text())))
    with pytest.raises(jv.InputError, match=f"train.json.*{message}"):
        fit(**SETTINGS, resume=True)


def test_a_folder_in_use_is_refused(fit, tmp_path):
    with run_folder.locked(tmp_path / "run"), pytest.raises(jv.InputError, match="Another run is using"):
        fit(**SETTINGS)


def test_a_run_folder_does_not_say_where_it_was_written(fit, tmp_path):
    files = [path for path in fit().folder.rglob("*") if path.is_file()]
    assert any("checkpoints" in path.parts for path in files)
    assert not [path for path in files if tmp_path.name.encode() in path.read_bytes()]
