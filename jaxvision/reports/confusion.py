"""A confusion matrix that stays legible however many classes there are."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jaxvision.reports.figure import Target, caption, figure

SHOWN = 25  # classes
Numbers = Int[np.ndarray, " examples"]


def confusion_counts(labels: Numbers, predictions: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """The classes worth showing, and their counts: a row for each true class, a column for each prediction.

    Past `SHOWN` classes, those in the commonest mix-ups are kept, and a last column counts all other predictions.
    """
    classes = np.union1d(labels, predictions)
    if cut := len(classes) > SHOWN:
        pairs, counts = np.unique(np.stack([labels, predictions], 1)[labels != predictions], axis=0, return_counts=True)
        ranked = [*pairs[np.argsort(-counts, kind="stable")[: SHOWN**2]].flat, *classes[:SHOWN]]
        classes = np.sort(list(dict.fromkeys(ranked))[:SHOWN])
    table = np.zeros((len(classes) + 1,) * 2, np.int64)
    places = (np.where(np.isin(x, classes), np.searchsorted(classes, x), len(classes)) for x in (labels, predictions))
    np.add.at(table, tuple(places), 1)
    return classes, table[:-1, : len(classes) + cut]


def save_confusion(path: Target, labels: Numbers, predictions: Numbers, names: Sequence[str], title: str) -> None:
    """Each cell shows its count, and is shaded by its share of the true class."""
    classes, table = confusion_counts(labels, predictions)
    ticks = [caption(names[number]) for number in classes]
    if others := ["(others)"] * (table.shape[1] - len(classes)):
        title += f"\nthe {len(classes)} most confused of {len(names):,} classes"
    shares = table / np.maximum(table.sum(1, keepdims=True), 1)
    side = max(4.5, 1.5 + 0.36 * len(classes) + 0.07 * max(map(len, ticks)))
    with figure(path, side, side) as drawing:
        axes = drawing.subplots()
        axes.imshow(shares**0.5, cmap="Blues", vmin=0, vmax=1)  # the root keeps rare mistakes visible
        for row, column in np.argwhere(table):
            colour = "white" if shares[row, column] > 0.35 else "black"
            axes.text(
                int(column),
                int(row),
                table[row, column],
                ha="center",
                va="center",
                size=7,
                color=colour,
                in_layout=False,
            )
        slant, align = (45, "right") if max(map(len, ticks)) > 3 else (0, "center")
        axes.set_xticks(range(table.shape[1]), ticks + others, size=8, rotation=slant, ha=align, rotation_mode="anchor")
        axes.set_yticks(range(len(classes)), ticks, size=8)
        axes.set(xlabel="predicted", ylabel="true")
        axes.set_title(title, size=10)
