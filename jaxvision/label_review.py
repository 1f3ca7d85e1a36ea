"""Finds labels that are probably wrong, and pictures that occur on both sides of a split."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from jaxtyping import Float

from jaxvision.classifier import Classifier
from jaxvision.data.dataset import Dataset, Split
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import Data, open_dataset
from jaxvision.errors import InputError
from jaxvision.reports.figure import Plot, Target
from jaxvision.reports.fonts import legible
from jaxvision.reports.grid import save_grid
from jaxvision.reports.notebook import html_table
from jaxvision.reports.text import printable
from jaxvision.training.evaluation import outputs, over_split
from jaxvision.training.head import fit_head
from jaxvision.training.subsets import announce

MOST_IMAGES, MOST_TARGETS = 300_000, 100_000_000  # the second is images times classes
NEAR = 0.4  # of the usual distance from an image to its third nearest neighbour
SHOWN = 24


class Suspect(TypedDict):
    path: str
    label: str
    suggested: str
    score: float  # the probability of the suggested class less that of the label, from 0 to 1


class Duplicate(TypedDict):
    path: str
    split: str
    other: str
    other_split: str
    distance: float  # 0: the same picture; 1: as far apart as neighbours usually are


@dataclass(frozen=True, eq=False)
class Review:
    """`suspects` has the likeliest first, and `duplicates` the nearest."""

    suspects: list[Suspect]
    duplicates: list[Duplicate]
    examples: int
    pictures: Split = field(repr=False)  # the suspects' images

    def to_json(self) -> dict[str, Any]:
        return {"suspects": self.suspects, "duplicates": self.duplicates, "examples": self.examples}

    @property
    def sheet(self) -> Plot:
        """The likeliest suspects' pictures, each with its place in the list."""
        return Plot(self.save_sheet)

    def save_sheet(self, path: Target) -> None:
        """Writes the `sheet`."""
        shown = self.suspects[:SHOWN]
        images = self.pictures.select(slice(SHOWN)).images(Preprocess(160, (0,) * 3, (1,) * 3))
        with legible([suspect[key] for suspect in shown for key in ("label", "suggested")]) as names:
            titles = [f"{n + 1}. {names[2 * n]}\nor {names[2 * n + 1]}?" for n in range(len(shown))]
            save_grid(path, np.asarray(images), titles, title="Labels that may be wrong")

    def _counts(self) -> tuple[str, str]:
        copies = f"{len(self.duplicates):,} held-out images have a near copy in another split."
        return f"{len(self.suspects):,} of {self.examples:,} labels may be wrong.", copies

    def __str__(self) -> str:
        (labels, copies), row = self._counts(), "{:3}. {score:4.0%}  {path}: labelled {label}, looks like {suggested}"
        lines = [labels, *(row.format(n, **suspect) for n, suspect in enumerate(self.suspects[:SHOWN], 1)), copies]
        lines += ["  {path} ({split}) and {other} ({other_split})".format(**pair) for pair in self.duplicates[:SHOWN]]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        rows = [[x["path"], x["label"], x["suggested"], f"{x['score']:.0%}"] for x in self.suspects]
        return html_table([["image", "label", "looks like", "score"], *rows], left=3, notes=self._counts())


def review(classifier: Classifier, data: Data, *, skip_broken: bool = False) -> Review:
    """Lists the labels that the other images speak against, and near copies that straddle splits.

    Each image is judged by a linear head that was fitted to the classifier's features of all the other images.

    Args:
        classifier: only its features are used, so its classes need not be the data's.
        data: anything that `open_dataset` takes or returns.
        skip_broken: leave out missing and broken images instead of stopping.

    Examples:
        >>> classifier = jv.from_torch(torch_ref.create_model("lenet5"), preprocess=jv.Preprocess(32, (0,), (1,)))
        >>> labels = np.arange(40) % 2
        >>> images = np.uint8(np.random.default_rng(0).integers(50, size=(40, 32, 32)) + 200 * labels[:, None, None])
        >>> labels[7] = 0
        >>> [(x["label"], x["suggested"]) for x in jv.review(classifier, (images, labels)).suspects]
        [('0', '1')]
    """
    data = announce(open_dataset(data, skip_broken=skip_broken))
    every, names = data.split("all"), data.class_names
    if len(every) > MOST_IMAGES or len(every) * len(names) > MOST_TARGETS:
        raise InputError(
            f"{data.name} has {len(every):,} images of {len(names):,} classes. A review takes up to {MOST_IMAGES:,} "
            f"images, and {MOST_TARGETS:,} images times classes. Review it in parts."
        )
    features = over_split(classifier, every, outputs, "features")
    head = fit_head(features, every.labels, len(names))
    chances = np.exp(head.logits - head.logits.max(1, keepdims=True))
    scores = (1 - chances[np.arange(len(every)), every.labels]) / chances.sum(1)
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0)]
    doubted = every.select(order)
    suspects = [
        Suspect(path=path, label=names[every.labels[n]], suggested=names[chances[n].argmax()], score=float(scores[n]))
        for path, n in zip(doubted.names, order, strict=True)
    ]
    return Review(suspects, _duplicates(data, every, features), len(every), doubted)


def _duplicates(data: Dataset, every: Split, features: Float[np.ndarray, "images features"]) -> list[Duplicate]:
    """Each held-out image against the splits before its own."""
    points = features - features.mean(0)
    points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-12
    sample = np.sort(points[:: len(points) // 200 + 1] @ points.T, axis=1)
    usual = float(np.median(_distance(sample[:, -min(4, len(points))]))) or 1.0
    splits, paths = list(data.splits), every.names
    sides = sum(number * np.isin(every.rows, split.rows) for number, split in enumerate(data.splits.values()))
    found = []
    for number in range(1, len(splits)):
        own, earlier = np.flatnonzero(sides == number), np.flatnonzero(sides < number)
        theirs = points[earlier].T
        for rows in np.array_split(own, len(own) // 256 + 1):
            likeness = points[rows] @ theirs
            for row, other, near in zip(rows, earlier[likeness.argmax(1)], _distance(likeness.max(1)), strict=True):
                if near < NEAR * usual:
                    pair = {"path": paths[row], "split": splits[number], "other": paths[other]}
                    found.append(Duplicate(**pair, other_split=splits[sides[other]], distance=float(near / usual)))  # type: ignore[typeddict-item,index]
    return sorted(found, key=lambda pair: pair["distance"])


def _distance(cosines: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))
