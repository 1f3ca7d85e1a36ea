"""What a data set holds, and what is wrong with it. Every image is decoded in full."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from PIL import Image

from jaxvision.data.cache import digest
from jaxvision.data.choose import histogram_statistics
from jaxvision.data.dataset import Dataset, Split
from jaxvision.data.decode import BadImage, in_threads, with_image
from jaxvision.data.sources import Data, open_dataset
from jaxvision.reports.notebook import html_table


@dataclass(frozen=True)
class Survey:
    """Plain values, ready for a table or for JSON."""

    counts: dict[str, dict[str, int]]  # by split, then by class; unusable images are not counted
    sizes: list[tuple[int, int, int]]  # width, height and how many, the commonest first
    mean: list[float]  # of each channel of the first split, at full size, from 0 to 1
    std: list[float]
    broken: list[str]
    duplicates: list[list[tuple[str, str]]]  # the split and name of images with the same pixels in several splits

    @property
    def facts(self) -> list[str]:
        """All but the counts, as lines of text."""
        lines = []
        if self.sizes:
            widths, heights, _ = zip(*self.sizes, strict=True)
            common = ", ".join(f"{width} x {height} ({count:,})" for width, height, count in self.sizes[:3])
            span = f", ...; widths {min(widths)} to {max(widths)}, heights {min(heights)} to {max(heights)}"
            lines.append(f"Sizes: {common}{span if len(self.sizes) > 3 else ''}")
        for title, values in (("Mean", self.mean), ("Standard deviation", self.std)):
            lines.append(f"{title} ({next(iter(self.counts))}): " + " ".join(f"{value:.4f}" for value in values))
        lines += [f"Missing or broken: {len(self.broken):,}", *(f"  {line}" for line in self.broken)]
        lines.append(f"Identical images in several splits: {len(self.duplicates):,}")
        return lines + ["  " + " = ".join(f"{name} ({split})" for split, name in group) for group in self.duplicates]

    def _repr_html_(self) -> str:
        rows = [[name, f"{sum(counts.values()):,}"] for name, counts in self.counts.items()]
        return html_table([["split", "usable images"], *rows], notes=[x for x in self.facts if not x.startswith(" ")])


def inspect(data: Data) -> Survey:
    """Decodes every image, and gives the counts, sizes, statistics, broken files and copies that it finds.

    Examples:
        >>> found = jv.inspect("digits")
        >>> found.sizes, found.broken
        ([(8, 8, 1797)], [])
    """
    return survey(open_dataset(data))[0]


def survey(dataset: Dataset) -> tuple[Survey, Split]:
    """The survey, and the usable images of the first split."""
    counts, broken = {}, list(dataset.skipped)
    usable: list[Split] = []
    sizes: Counter[tuple[int, int]] = Counter()
    copies = defaultdict(list)
    histogram, colour = np.zeros((3, 256), np.int64), False
    pool = dataset.listing.pool
    for name, split in dataset.splits.items():
        good = np.ones(len(split), bool)
        rows = split.rows.tolist()
        for number, result in enumerate(in_threads(lambda row: with_image(pool.picture(row), _measure), rows)):
            if isinstance(result, BadImage):
                good[number] = False
                broken.append(pool.describe(rows[number], result))
                continue
            size, pixels, values = result
            sizes[size] += 1
            copies[size, pixels].append((name, pool.name(rows[number])))
            if not usable:
                histogram += values
                colour |= len(values) == 3
        usable.append(split.select(good))
        tally = np.bincount(split.labels[good], minlength=len(dataset.class_names)).tolist()
        counts[name] = dict.fromkeys(dataset.class_names, 0)
        for label, count in zip(dataset.class_names, tally, strict=True):
            counts[name][label] += count  # ImageNet calls two classes "crane"
    mean, std = np.array(histogram_statistics(histogram[: 3 if colour else 1])).tolist() if usable[0] else ([], [])
    shared = [group for group in copies.values() if len({split for split, _ in group}) > 1]
    return Survey(counts, [(*size, count) for size, count in sizes.most_common()], mean, std, broken, shared), usable[0]


def _measure(image: Image.Image) -> tuple[tuple[int, int], bytes, np.ndarray]:
    pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes()
    return image.size, digest(pixels), np.array(image.histogram()).reshape(-1, 256)
