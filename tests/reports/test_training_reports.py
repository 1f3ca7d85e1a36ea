"""The confusion matrix, the curves and the progress line."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import confusion_matrix

from jaxvision.reports import progress
from jaxvision.reports.confusion import SHOWN, confusion_counts, save_confusion
from jaxvision.reports.curves import save_curves
from jaxvision.reports.fonts import legible


@given(st.sampled_from([2, 10, 60]), st.integers(1, 300))
def test_counts_are_scikit_learns(classes, count):
    labels, predictions = np.random.default_rng(count).integers(0, classes, (2, count))
    shown, table = confusion_counts(labels, predictions)
    whole = confusion_matrix(labels, predictions, labels=range(classes))
    assert len(shown) <= SHOWN and table[:, : len(shown)].tolist() == whole[np.ix_(shown, shown)].tolist()
    assert table.sum(1).tolist() == whole[shown].sum(1).tolist()


def test_a_thousand_classes_show_their_commonest_mix_ups(tmp_path):
    labels = np.arange(5000) % 1000
    predictions = np.where(labels == 977, 412, labels)
    shown, table = confusion_counts(labels, predictions)
    assert table[list(shown).index(977), list(shown).index(412)] == 5
    names = [f"$\\frac{{{n}$ 고양이 with a very long name" for n in range(1000)]  # an error, if it were read as maths
    save_confusion(tmp_path / "confusion.png", labels, predictions, names, "test")
    assert max(Image.open(tmp_path / "confusion.png").size) < 2000


def test_names_borrow_another_font_or_become_numbers(monkeypatch, caplog):
    import matplotlib
    from matplotlib.font_manager import fontManager

    bundled = [entry for entry in fontManager.ttflist if entry.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(fontManager, "ttflist", bundled)
    with legible(["$cat$", "кот", "\N{MATHEMATICAL SCRIPT CAPITAL A}", "고양이"]) as names:
        assert names == ["$cat$", "кот", "\N{MATHEMATICAL SCRIPT CAPITAL A}", "class 3"]
        assert len(matplotlib.rcParams["font.family"]) == 2
    assert len(matplotlib.rcParams["font.family"]) == 1 and "No installed font has 고양이" in caplog.text


def test_curves_of_one_step_without_validation(tmp_path):
    save_curves(tmp_path / "curves.png", [], [{"step": 1, "loss": 1.0, "accuracy": 0.0, "learning_rate": 0.1}], 1)
    assert np.asarray(Image.open(tmp_path / "curves.png")).std() > 0


@pytest.mark.parametrize("redrawn", [True, False])
def test_a_terminal_gets_a_bar_and_a_log_plain_lines(monkeypatch, redrawn):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: redrawn})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    with progress.Progress(10) as bar:
        bar.update(5, 65, "loss 1")
        bar.say("epoch 1")
    text = stream.getvalue()
    assert "5/10  loss 1  1:05 left" in text and text.endswith("epoch 1\n") and "\x1b" not in text
    assert ("\r[########........]" in text, text.count("\n")) == (redrawn, 1 if redrawn else 2)


def test_a_notebook_gets_one_bar_that_moves_and_then_goes(monkeypatch):
    shown = []
    handle = SimpleNamespace(update=lambda data, raw: shown.append(data["text/html"]))
    monkeypatch.setattr("IPython.display.display", lambda data, **_: handle.update(data, True) or handle)
    monkeypatch.setattr(sys, "stderr", type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})())
    with progress.Progress(10) as bar:
        bar.update(5, 65, "loss 1")
        bar.update(6, 50, "loss 1")
    assert [html[:19] for html in shown] == ['<progress value="5"', '<progress value="6"', ""]
