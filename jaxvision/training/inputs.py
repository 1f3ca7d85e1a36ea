"""What a run's programs are fed: decoded images or a frozen body's features, resident on the devices or streamed."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any

import jax
import numpy as np

from jaxvision.backend import fits_on_device
from jaxvision.classifier import forward_function, identity
from jaxvision.data.augment import canvas
from jaxvision.data.batches import stream_batches
from jaxvision.data.cache import Rows
from jaxvision.data.settings import Augment
from jaxvision.models.stages import Variables, stage_shapes
from jaxvision.traces import kept
from jaxvision.training.devices import Devices
from jaxvision.training.evaluation import Sweep, outputs
from jaxvision.training.freezing import up_to
from jaxvision.training.plan import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    splits: Mapping[str, Rows]
    cut: str | None  # the stage whose output is computed once, and takes the place of the images
    streams: bool

    def row(self, plan: Plan, split: str) -> tuple[tuple[int, ...], Any]:
        """The shape and dtype of one example, as the programs get it."""
        if self.cut:
            return stage_shapes(plan.model)[self.cut].shape[1:], np.float32
        return self.splits[split].shape[1:], np.uint8


def read_inputs(plan: Plan) -> Inputs:
    """Decodes every split, which finds a broken file before any time is spent on training."""
    config = plan.config
    splits = {
        name: split.images(canvas(config.augment, plan.transport) if name == "train" else plan.preprocess)
        for name, split in plan.data.splits.items()
    }
    cut = cached_stage(plan)
    streams = not fits_on_device(splits["train"].nbytes) if config.stream is None else config.stream
    return Inputs(splits, cut, streams and not cut)


def cached_stage(plan: Plan) -> str | None:
    """Without augmentation, frozen stages would repeat their output in every epoch."""
    cut, images = plan.stages.cut, sum(map(len, plan.data.splits.values()))
    is_short = plan.steps < plan.epoch_steps and not (plan.config.fit_head or plan.config.time)
    if cut is None or plan.config.augment != Augment() or is_short:
        return None
    return cut if fits_on_device(4 * stage_shapes(plan.model)[cut].size * images) else None


def with_features(inputs: Inputs, plan: Plan, devices: Devices, variables: Variables) -> Inputs:
    """`inputs` with the output of its `cut`, if it has one, for each image."""
    if not inputs.cut:
        return inputs
    log.info("Computing the output of %s once, for %d images.", inputs.cut, sum(map(len, inputs.splits.values())))
    kinds, features = dict.fromkeys(inputs.splits, plan.preprocess) | {"train": plan.transport}, dict[str, Rows]()
    for preprocess in dict.fromkeys(kinds.values()):
        images = {name: rows for name, rows in inputs.splits.items() if kinds[name] == preprocess}
        front = up_to(plan.model, inputs.cut, forward_function(plan.model, "__call__", preprocess))
        front = kept(front, identity(plan.model, preprocess), "up to", inputs.cut)
        counts, row = map(len, images.values()), next(iter(images.values())).shape[1:]
        sweep = Sweep(outputs(front), devices, variables, counts, row, np.uint8, preprocess.size)
        features |= {name: sweep(variables, rows, plan.data.split(name).labels) for name, rows in images.items()}
    return replace(inputs, splits=features)


@contextmanager
def feeding(inputs: Inputs, plan: Plan, devices: Devices, step: int) -> Iterator[Iterator[Any]]:
    """The data for each call of the training program from `step` on: the whole split every time, or the next batch."""
    config, images, labels = plan.config, inputs.splits["train"], plan.data.split("train").labels
    if not inputs.streams:
        yield repeat(devices.put((np.asarray(images), labels)))
        return
    hosts = {"process_index": jax.process_index(), "process_count": jax.process_count()}
    span = {"start": step, "stop": plan.steps}
    place = partial(jax.make_array_from_process_local_data, devices.split)
    batches: Any = stream_batches(images, labels, seed=config.seed, batch_size=config.batch_size, **span, **hosts)
    with closing(batches):  # stops the threads that read ahead
        yield (tuple(map(place, batch)) for batch in batches)
