"""The pictures of a run and of an evaluation."""

from pathlib import Path

import numpy as np

from jaxvision.data.augment import canvas
from jaxvision.data.dataset import Split
from jaxvision.data.preprocess import Preprocess
from jaxvision.reports.confusion import save_confusion
from jaxvision.reports.curves import save_curves
from jaxvision.reports.figure import Target
from jaxvision.reports.fonts import legible
from jaxvision.reports.grid import save_grid
from jaxvision.store.journal import Journal
from jaxvision.training.plan import Plan
from jaxvision.training.scores import Scores
from jaxvision.training.subsets import first

SHOWN = 24  # images in a grid


def draw_run(folder: Path, plan: Plan, journal: Journal, best_epoch: int, scores: Scores | None) -> None:
    if journal.step:
        save_curves(folder / "curves.png", journal.curve, journal.epochs, best_epoch)
    shown = first(plan.data.split("train"), SHOWN)  # before augmentation
    images = np.asarray(shown.images(canvas(plan.config.augment, plan.transport)))
    with legible(plan.data.class_names) as names:
        save_grid(folder / "samples.png", images, [names[label] for label in shown.labels], title="Training images")
    if scores:
        draw_scores(folder, scores, plan.data.split(scores.split), plan.preprocess)


def draw_scores(folder: Path, scores: Scores, split: Split, preprocess: Preprocess) -> None:
    draw_confusion(folder / "confusion.png", scores)
    draw_predictions(folder / "predictions.png", scores, split, preprocess)


def draw_confusion(target: Target, scores: Scores) -> None:
    with legible(scores.class_names) as names:
        save_confusion(target, scores.labels, scores.predictions, names, _title(scores))


def draw_predictions(target: Target, scores: Scores, split: Split, preprocess: Preprocess) -> None:
    """A grid with a row of the worst mistakes under images from all over the split."""
    wrong = scores.predictions != scores.labels
    worst = np.argsort(-scores.losses * wrong, kind="stable")[: min(8, wrong.sum())]
    others = np.setdiff1d(np.arange(scores.examples), worst)
    shown = np.concatenate([others[:: max(1, len(others) // SHOWN)][: SHOWN - len(worst)], worst])
    images = np.asarray(split.select(shown).images(preprocess))
    with legible(scores.class_names) as names:
        titles = [names[scores.predictions[i]] + f"\n(is {names[scores.labels[i]]})" * int(wrong[i]) for i in shown]
        save_grid(target, images, titles, wrong[shown], f"{_title(scores)}; the worst mistakes come last")


def _title(scores: Scores) -> str:
    return f"{scores.split}: {scores.accuracy:.2%} of {scores.examples:,} right"
