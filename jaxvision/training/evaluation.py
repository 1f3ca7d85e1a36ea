"""Scoring a model on a split: every example exactly once."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PyTree

from jaxvision import backend
from jaxvision.backend import compile_aside, explain_memory, inference_batch_size
from jaxvision.classifier import Classifier, class_logits, forward_function, identity
from jaxvision.data.batches import evaluation_batches
from jaxvision.data.cache import Rows
from jaxvision.data.dataset import Dataset, Split, read_membership
from jaxvision.data.sources import Data, open_dataset
from jaxvision.errors import InputError, not_finite
from jaxvision.models.stages import Variables
from jaxvision.reports.progress import Progress
from jaxvision.traces import kept
from jaxvision.training.devices import Devices, leads
from jaxvision.training.scores import Scores
from jaxvision.training.subsets import announce, first

log = logging.getLogger(__name__)
Forward = Callable[[Variables, Array], Array]
Shape = tuple[int, ...]


class Sweep:
    """Runs `function(variables, images, labels)` over whole splits, each in batches of one shape.

    That shape follows from the split's own length, so a run and a later `evaluate` round alike.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        devices: Devices,
        variables: Variables,
        counts: Iterable[int],
        row: Shape,
        dtype: Any,
        side: int,
    ) -> None:
        """`counts` are the splits' lengths, `row` and `dtype` describe an image, and `side` is the model's input's."""
        self.devices, self.programs = devices, {}
        self.pace: float | None = None  # seconds for each example, in the latest sweep
        self.sizes = {n: devices.count * inference_batch_size(-(-n // devices.count), side) for n in counts}
        for size in set(self.sizes.values()):
            lowered = lower_sweep(backend.in_chunks(function, side), devices, variables, (size, *row), dtype)
            self.programs[size] = compile_aside(lowered)

    def __call__(self, variables: Variables, images: Rows, labels: Int[np.ndarray, " n"]) -> PyTree:
        """The function's per-example results, on the host."""
        results: list[PyTree] = []
        size = self.sizes[len(labels)]
        program, start = self.programs[size].result(), time.monotonic()
        with Progress(len(labels), "image", quiet=not leads()) as progress:
            for batch in evaluation_batches(images, labels, size):
                results.append(program(variables, *self.devices.put(batch[:2], self.devices.split)))
                if len(results) > 2:  # the host runs ahead of the device by no more than this
                    results[-3] = jax.device_get(results[-3])
                    progress.count((len(results) - 2) * size, time.monotonic() - start)
        results = jax.device_get(results)
        self.pace = (time.monotonic() - start) / len(labels)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(labels)], *results)


def sweep_once(
    function: Callable[..., PyTree], devices: Devices, variables: Variables, rows: Rows, labels: np.ndarray, side: int
) -> PyTree:
    """The results of a `Sweep` of these rows alone, which must be finite."""
    sweep = Sweep(function, devices, variables, [len(rows)], rows.shape[1:], rows.dtype, side)
    results = sweep(variables, rows, labels)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results)):
        raise not_finite()
    return results


def lower_sweep(
    function: Callable[..., PyTree], devices: Devices, variables: Variables, shape: Shape, dtype: Any
) -> jax.stages.Lowered:
    """A sweep's program, for batches of images of this shape and dtype."""
    batch = devices.like(shape, dtype, devices.split), devices.like(shape[:1], np.int32, devices.split)
    program = backend.jit(function, single_rows=shape[0] == devices.count, out_shardings=devices.replicated)
    return program.lower(variables, *batch)


def outputs(forward: Forward) -> Callable[[Variables, Array, Array], Array]:
    """The step that needs no labels."""
    return lambda variables, images, _: forward(variables, images)


def judge(forward: Forward) -> Callable[[Variables, Array, Array], tuple[Array, Array, Array]]:
    """The evaluation step: each example's prediction, the rank of its true class, and its loss."""

    def step(variables: Variables, images: Array, labels: Array) -> tuple[Array, Array, Array]:
        logits = class_logits(forward(variables, images))
        ranks = (logits > jnp.take_along_axis(logits, labels[:, None], 1)).sum(1)
        return logits.argmax(1), ranks, optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    return step


def evaluate(
    classifier: Classifier, data: Data, split: str | None = None, *, flip: bool = False, **settings: Any
) -> Scores:
    """Scores a classifier on labelled images, whose labels are matched to its classes by name.

    Args:
        classifier: it must have its preprocessing.
        data: anything that `open_dataset` takes or returns.
        split: by default "test", else "val", else every image. An image that the classifier's run trained on counts
            only in "train" and "all".
        flip: take the mean of the logits of each image and its mirror image.
        settings: `limit`, the most examples to score, and `skip_broken`.

    Examples:
        >>> classifier = jv.from_torch(torch_ref.create_model("lenet5"), preprocess=jv.Preprocess(32, (0,), (1,)))
        >>> scores = jv.evaluate(classifier, "digits")
        >>> scores.split, scores.examples, round(scores.loss, 1)  # untrained, so about log(10)
        ('test', 359, 2.3)
    """
    return evaluate_split(classifier, *open_for_evaluation(classifier, data, split, **settings), flip)


def open_for_evaluation(
    classifier: Classifier, source: Data, split: str | None, *, limit: int | None = None, skip_broken: bool = False
) -> tuple[Dataset, str]:
    """The data with the classifier's class numbers, and the name of the split to score."""
    preprocess = classifier.require_preprocess()
    outputs = len(classifier.class_names or ()) or getattr(classifier.model, "num_classes", None)
    if outputs is None:
        blank = jax.ShapeDtypeStruct((1, preprocess.size, preprocess.size, preprocess.channels), jnp.float32)
        outputs = jax.eval_shape(classifier, blank).shape[-1]
    classes = classifier.labels(outputs) if classifier.class_names else max(outputs, 2)
    membership = classifier.membership
    data = announce(open_dataset(source, class_names=classes, membership=membership, skip_broken=skip_broken))
    if split is None and "test" in data.splits:
        split = "test"
    elif split is None and data.held_out and membership is None and not isinstance(source, Dataset):
        log.info("%s has no test or validation split, so all of it is scored.", data.name)
        split = "all"
    elif split is None and "val" not in data.splits:
        raise InputError(f"The model was trained on every image of {data.name}. To score them, pass --split train.")
    split = split or "val"
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, not {limit}.")
    data = replace(data, splits={split: data.split(split)})
    if membership is not None:
        data = data.without(read_membership(membership))
    if split not in data.splits:
        raise InputError(
            f"The model was trained on every image of the {split} split of {data.name}, so a score would say nothing "
            "of new images. Give other images, or pass --split all to score these regardless."
        )
    chosen = data.splits[split]
    return replace(data, splits={split: first(chosen, limit) if limit else chosen}), split


def evaluate_split(classifier: Classifier, data: Dataset, name: str, flip: bool = False) -> Scores:
    """Scores a split whose labels are already the classifier's class numbers."""
    split = data.splits[name]
    return Scores(name, data.class_names, split.labels, *over_split(classifier, split, judge, flip=flip))


def over_split(
    classifier: Classifier, split: Split, step: Callable[[Forward], Any], method: str = "__call__", flip: bool = False
) -> PyTree:
    """Each image's results from the `step` that is made of one of the model's methods."""
    preprocess, devices = classifier.require_preprocess(), Devices(jax.local_devices())
    forward = forward_function(classifier.model, method, preprocess, flip, classifier.dtype)
    function = step(kept(forward, identity(classifier.model, preprocess), "predict", method, flip, classifier.dtype))
    with explain_memory("Close other programs, or use a device with more."):
        variables, images = devices.put(classifier.variables), split.images(preprocess)
        return sweep_once(function, devices, variables, images, split.labels, preprocess.size)
