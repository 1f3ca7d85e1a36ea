"""A run's model card: what it learnt from, how well, whose weights it began with, and how to repeat it."""

import re
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from jaxvision.convert.readers.hub import licence_of
from jaxvision.reports.text import printable
from jaxvision.training import backbones
from jaxvision.training.plan import Plan

LISTED = 100  # classes


def model_card(plan: Plan, folder: Path, outcome: dict[str, Any]) -> str:
    """Markdown. It names no path of this machine's, so that it can be shared."""
    config, data, scores = plan.config, plan.data, outcome["scores"]
    name, size = _text(Path(data.name).name), plan.preprocess.size
    counts = ", ".join(f"{len(split):,} {part}" for part, split in data.splits.items())
    lines = [
        f"# A classifier for {name}",
        f"A {_text(getattr(plan.model, 'title', type(plan.model).__name__))} that sorts images into "
        f"{len(data.class_names):,} classes at {size} pixels. It names one of them for any image at all.",
        "## Data",
        f"{name}, with {counts} images. Its fingerprint is `{plan.fingerprint}`.",
        "## Scores",
        _scores(scores, len(outcome["history"]) > 1) if scores else "No images were held out, so it has no score.",
        _classes(plan, scores),
        "## Base weights",
        _base(plan),
        "## Repeating it",
        f"The run {'fitted the head exactly, ' * config.fit_head}took {plan.steps:,} steps and kept the weights "
        f"of epoch {outcome['best_epoch']}. `train.json` holds every setting. From the folder above this one:",
    ]
    name = printable(folder.resolve().name)
    if config.data and (config.model or config.weights):
        lines.append(f"    jaxvision train --recipe {shlex.quote(f'./{name}')}")
    else:
        given = ["model=model"] * (not (config.model or config.weights)) + ["data=data"] * (not config.data)
        lines.append(f"    jv.train(jv.TrainConfig(recipe={name!r}), {', '.join(given)})")
    return "\n\n".join(lines) + "\n"


def _scores(scores: dict[str, Any], chose: bool) -> str:
    low, high = scores["accuracy_interval"]
    return (
        "On the {examples:,} {split} images, accuracy is {accuracy:.2%} ".format(**scores)
        + f"(95% interval {low:.1%} to {high:.1%}), and balanced accuracy is {scores['balanced_accuracy']:.1%}. "
        + f"The weakest class is {_text(scores['weakest_class']['label'])}."
        + " These images also chose the epoch, so new ones may score lower." * (scores["split"] == "val" and chose)
    )


def _classes(plan: Plan, scores: dict[str, Any] | None) -> str:
    counts, names = Counter(plan.data.split("train").labels.tolist()), plan.data.class_names
    scored = {row["label"]: row for row in (scores["classes"] if scores else ()) if row["examples"]}
    rows = ["| Class | Training images | Scored images | Recall |", "| --- | --- | --- | --- |"]
    for number, name in enumerate(names[:LISTED]):
        found = "{examples:,} | {recall:.1%}".format(**scored[name]) if name in scored else "0 |"
        rows.append(f"| {_text(name)} | {counts[number]:,} | {found} |")
    return "\n".join(rows + [f"\nAnd {len(names) - LISTED:,} more."] * (len(names) > LISTED))


def _base(plan: Plan) -> str:
    if not (weights := plan.config.weights):
        return "Those of a classifier in memory, whose licence is not known." if plan.from_classifier else "None."
    licence = (
        backbones.LICENCE
        if weights in {x.weights for x in backbones.FOR_PHOTOGRAPHS + backbones.FOR_SMALL_IMAGES}
        else licence_of(weights)
    )
    name = _text(Path(weights).name if Path(weights).is_absolute() else weights)
    return (
        f"{name}, under the licence {_text(licence)}." if licence else f"{name}. Ask their publisher for the licence."
    )


def _text(text: str) -> str:
    """Users' text, with Markdown's and HTML's marks escaped."""
    return re.sub(r"[\\`*\[\]<>|&~$:@]|(?<!\w)_|_(?!\w)|(?<=www)\.", r"\\\g<0>", printable(text))
