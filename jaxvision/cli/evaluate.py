"""`jaxvision evaluate`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jaxvision.cli.weights import WeightsFlags
from jaxvision.files import refuse_existing
from jaxvision.reports.text import printable

LISTED = 30  # classes in the table; --json has them all


@dataclass(kw_only=True)
class Flags(WeightsFlags):
    """Scores a model on a data set."""

    data: str
    """digits, a TensorFlow Datasets name, or a folder."""
    split: Literal["train", "val", "test", "all"] | None = None
    """By default test, else val, else every image that the model's run did not train on."""
    limit: int | None = None
    """Score only the first N examples."""
    skip_broken: bool = False
    """Leave out missing and broken images instead of stopping."""
    plots: Path | None = None
    """A folder for the confusion matrix and a grid of predictions."""
    overwrite: bool = False
    """Replace the plots in that folder."""
    json: bool = False
    """Print one JSON object, with accuracy from 0 to 1."""


def run(flags: Flags) -> None:
    from jaxvision.training.devices import warn_of_idle_gpu
    from jaxvision.training.evaluation import evaluate_split, open_for_evaluation
    from jaxvision.training.plots import draw_scores

    if flags.plots and not flags.overwrite:
        refuse_existing(flags.plots)
    warn_of_idle_gpu()
    classifier = flags.load()
    data, split = open_for_evaluation(
        classifier, flags.data, flags.split, limit=flags.limit, skip_broken=flags.skip_broken
    )
    scores = evaluate_split(classifier, data, split)
    print(json.dumps(scores.to_json()) if flags.json else _report(scores.to_json()))
    if flags.plots:
        draw_scores(flags.plots, scores, data.splits[split], classifier.require_preprocess())


def _report(scores: dict[str, Any]) -> str:
    lines = [
        "{split} accuracy {accuracy:.2%}, top-5 {top5_accuracy:.2%}, loss {loss:.4f}, {examples:,} images".format(
            **scores
        ),
        "",
    ]
    classes = scores["classes"]
    if len(classes) > LISTED:
        lines.append(f"The {LISTED} classes with the lowest F1, of {len(classes):,}:")
        classes = sorted(classes, key=lambda row: (not row["examples"], row["f1"]))[:LISTED]
    lines.append("precision  recall     F1  images  class")
    lines += [
        "{precision:9.3f}  {recall:6.3f}  {f1:5.3f}  {examples:6}  ".format(**row) + printable(row["label"])
        for row in classes
    ]
    return "\n".join(lines)
