"""Scores from per-example results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxvision.reports.notebook import html_table
from jaxvision.reports.text import printable

LISTED = 30  # classes in a printed report


@dataclass(frozen=True, eq=False)
class Scores:
    """How a model did on each example of a split, in the split's order."""

    split: str
    class_names: Sequence[str] = field(repr=False)
    labels: Int[np.ndarray, " examples"] = field(repr=False)
    predictions: Int[np.ndarray, " examples"] = field(repr=False)
    ranks: Int[np.ndarray, " examples"] = field(repr=False)  # of the true class among the logits, from 0
    losses: Float[np.ndarray, " examples"] = field(repr=False)  # plain cross-entropy

    @property
    def examples(self) -> int:
        return len(self.labels)

    @property
    def accuracy(self) -> float:
        """From 0 to 1."""
        return float(np.mean(self.predictions == self.labels))

    @property
    def loss(self) -> float:
        return float(self.losses.mean(dtype=np.float64))

    def __str__(self) -> str:
        return headline(self.to_json())

    def _repr_html_(self) -> str:
        """The weakest classes come first."""
        rows = [
            [row["label"], *(f"{row[key]:.3f}" for key in ("precision", "recall", "f1")), f"{row['examples']:,}"]
            for row in sorted(self.per_class(), key=lambda row: (not row["examples"], row["f1"]))
        ]
        return html_table([["class", "precision", "recall", "F1", "images"], *rows], notes=str(self).splitlines())

    def per_class(self) -> list[dict[str, Any]]:
        """Precision, recall and F1 of each class that occurs or is predicted. An undefined score counts as 0."""
        hits, true, predicted = (
            np.bincount(numbers, minlength=len(self.class_names)).tolist()
            for numbers in (self.labels[self.predictions == self.labels], self.labels, self.predictions)
        )
        return [
            {"label": name, "precision": h / max(p, 1), "recall": h / max(t, 1), "f1": 2 * h / (t + p), "examples": t}
            for name, h, t, p in zip(self.class_names, hits, true, predicted, strict=True)
            if t + p
        ]

    def to_json(self) -> dict[str, Any]:
        overall = {"accuracy": self.accuracy, "top5_accuracy": float(np.mean(self.ranks < 5)), "loss": self.loss}
        return with_doubts({"split": self.split, **overall, "examples": self.examples, "classes": self.per_class()})


def with_doubts(scores: dict[str, Any]) -> dict[str, Any]:
    """Adds what accuracy alone hides: Wilson's 95% interval, the mean recall, and the weakest class."""
    count, share, z = scores["examples"], scores["accuracy"], 1.959964
    reach = z * math.sqrt(share * (1 - share) * count + z**2 / 4)
    interval = [min(1.0, max(0.0, (share * count + z**2 / 2 + sign * reach) / (count + z**2))) for sign in (-1, 1)]
    present = [row for row in scores["classes"] if row["examples"]]
    return scores | {
        "accuracy_interval": interval,
        "balanced_accuracy": sum(row["recall"] for row in present) / len(present),
        "weakest_class": min(present, key=lambda row: (row["recall"], -row["examples"])),
    }


def headline(scores: dict[str, Any]) -> str:
    """Two lines for what `Scores.to_json` gave."""
    (low, high), weakest = scores["accuracy_interval"], scores["weakest_class"]
    right = round(weakest["recall"] * weakest["examples"])
    return (
        "{split} accuracy {accuracy:.2%}, loss {loss:.4f}, {examples:,} images\n".format(**scores)
        + f"95% interval {low:.1%} to {high:.1%}; balanced accuracy {scores['balanced_accuracy']:.1%}; "
        + f"weakest class {printable(weakest['label'])}, {'never recognised: ' * (not right)}"
        + f"{right:,} of {weakest['examples']:,} right"
    )


def report(scores: dict[str, Any]) -> str:
    """The headline, and a row for each class or, if there are many, for the weakest."""
    lines, classes = [headline(scores), ""], scores["classes"]
    if len(classes) > LISTED:
        lines.append(f"Top-5 accuracy {scores['top5_accuracy']:.2%}. The weakest {LISTED} of {len(classes):,} classes:")
        classes = sorted(classes, key=lambda row: (not row["examples"], row["f1"]))[:LISTED]
    lines.append("precision  recall     F1  images  class")
    numbers = "{precision:9.3f}  {recall:6.3f}  {f1:5.3f}  {examples:6}  "
    return "\n".join(lines + [numbers.format(**row) + printable(row["label"]) for row in classes])
