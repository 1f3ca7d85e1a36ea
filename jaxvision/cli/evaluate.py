"""`jaxvision evaluate`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxvision.cli.weights import RunningFlags
from jaxvision.files import refuse_existing


@dataclass(kw_only=True)
class Flags(RunningFlags):
    """Scores a model on a data set."""

    data: str
    """digits, a TensorFlow Datasets name, a folder, a table or an archive."""
    split: Literal["train", "val", "test", "all"] | None = None
    """By default test, else val, else every image. Only train and all count images that the model trained on."""
    limit: int | None = None
    """Score only the first N examples."""
    skip_broken: bool = False
    """Leave out missing and broken images instead of stopping."""
    flip: bool = False
    """Take the mean of the logits of each image and its mirror image. It takes twice as long."""
    plots: Path | None = None
    """A folder for the confusion matrix and a grid of predictions."""
    overwrite: bool = False
    """Replace the plots in that folder."""
    json: bool = False
    """Print one JSON object, with accuracy from 0 to 1."""


def run(flags: Flags) -> None:
    from jaxvision.backend import warn_of_idle_gpu
    from jaxvision.training.evaluation import evaluate_split, open_for_evaluation
    from jaxvision.training.plots import draw_scores
    from jaxvision.training.scores import report

    if flags.plots and not flags.overwrite:
        refuse_existing(flags.plots)
    warn_of_idle_gpu()
    classifier = flags.load()
    data, split = open_for_evaluation(
        classifier, flags.data, flags.split, limit=flags.limit, skip_broken=flags.skip_broken
    )
    scores = evaluate_split(classifier, data, split, flags.flip)
    print(json.dumps(scores.to_json()) if flags.json else report(scores.to_json()))
    if flags.plots:
        draw_scores(flags.plots, scores, data.splits[split], classifier.require_preprocess())
