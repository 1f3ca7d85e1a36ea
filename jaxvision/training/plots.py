"""The pictures of a run and of an evaluation."""

from pathlib import Path

import numpy as np

from jaxvision.data.augment import canvas
from jaxvision.data.dataset import Split
from jaxvision.data.preprocess import Preprocess
from jaxvision.reports.confusion import save_confusion
from jaxvision.reports.curves import save_curves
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
    with legible(plan.data.class_names) as names:
        _samples(folder, names, plan)
        if scores:
            _scores(folder, names, scores, plan.data.split(scores.split), plan.preprocess)


def draw_scores(folder: Path, scores: Scores, split: Split, preprocess: Preprocess) -> None:
    with legible(scores.class_names) as names:
        _scores(folder, names, scores, split, preprocess)


def _samples(folder: Path, names: list[str], plan: Plan) -> None:
    """Some training images, before augmentation."""
    shown = first(plan.data.split("train"), SHOWN)
    images = np.asarray(shown.images(canvas(plan.config.augment, plan.transport)))
    titles = [names[label] for label in shown.labels]
    save_grid(folder / "samples.png", images, titles, title="Training images")


def _scores(folder: Path, names: list[str], scores: Scores, split: Split, preprocess: Preprocess) -> None:
    """The confusion matrix, and a grid with a row of the worst mistakes under images from all over the split."""
    wrong = scores.predictions != scores.labels
    title = f"{scores.split}: {scores.accuracy:.2%} of {scores.examples:,} right"
    save_confusion(folder / "confusion.png", scores.labels, scores.predictions, names, title)
    worst = np.argsort(-scores.losses * wrong, kind="stable")[: min(8, wrong.sum())]
    others = np.setdiff1d(np.arange(scores.examples), worst)
    shown = np.concatenate([others[:: max(1, len(others) // SHOWN)][: SHOWN - len(worst)], worst])
    titles = [names[scores.predictions[i]] + f"\n(is {names[scores.labels[i]]})" * int(wrong[i]) for i in shown]
    images = np.asarray(split.select(shown).images(preprocess))
    save_grid(folder / "predictions.png", images, titles, wrong[shown], f"{title}; the worst mistakes come last")
