"""Which images a run trains, validates and tests on."""

import logging
from dataclasses import replace

import numpy as np

from jaxvision.data.dataset import Dataset, Split, hold_out
from jaxvision.data.sources import Data, open_dataset
from jaxvision.errors import InputError
from jaxvision.reports.text import printable
from jaxvision.training.config import TrainConfig
from jaxvision.training.defaults import Images

log = logging.getLogger(__name__)


def announce(data: Dataset) -> Dataset:
    """Tells the user how the data was read."""
    log.info("Data: %s", "\n  ".join(map(printable, data.reading)))
    return data


def open_for_training(config: TrainConfig, source: Data) -> Dataset:
    """The data, cut down and divided as `config` asks."""
    data = open_dataset(source, val_fraction=config.val_fraction, skip_broken=bool(config.skip_broken))
    data = limited(data, config.limit or ())
    train = data.split("train")
    if not config.val_as_test:
        return data
    if data.held_out or "val" not in data.splits or "test" in data.splits:
        raise InputError(f"--val-as-test is for data with a validation split and no test split, unlike {data.name}.")
    held = hold_out(train.digests, train.labels, 0.1 if config.val_fraction is None else config.val_fraction)
    splits = {"train": train.select(~held), "val": train.select(held), "test": data.splits["val"]}
    return replace(data, splits={name: split for name, split in splits.items() if len(split)}, held_out=True)


def limited(data: Dataset, limit: tuple[int, ...]) -> Dataset:
    """At most `limit[0]` training images, and `limit[-1]` in each other split."""
    if not limit:
        return data
    splits = {name: first(split, limit[0 if name == "train" else -1]) for name, split in data.splits.items()}
    return replace(data, splits=splits)


def first(split: Split, count: int) -> Split:
    """The first `count` examples or, if those miss a class as in a sorted list, the first few of each class."""
    complete = np.isin(split.labels, split.labels[:count]).all()
    return split.select(slice(count)) if complete else split.by_turns(count)


def look_at(split: Split) -> Images:
    """Judges size and colour by a few images. A broken one is reported later, together with all the others."""
    sound = split.peek(8, lambda image: (max(image.size), image.mode)) or [(224, "RGB")]
    return Images(len(split), max(side for side, _ in sound), all(mode == "L" for _, mode in sound))
