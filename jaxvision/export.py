"""Serving artefacts: a classifier as one `jax.export` file that needs only JAX to run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvision.classifier import Classifier, forward_function
from jaxvision.errors import InputError, not_finite
from jaxvision.files import PathLike, atomic, expanded, refuse_ending, refuse_existing
from jaxvision.models.network import Network
from jaxvision.store.saved_model import dump_config, make_config

PLATFORMS = ("cpu", "cuda")
LARGEST = 2_000_000_000  # bytes of weights; the file format ends at 2 GiB
BOUND = 1e-4


def export_files(path: PathLike, overwrite: bool = False) -> tuple[Path, Path]:
    """The artefact and the JSON file beside it. Refuses to replace either unasked, and ever to replace a folder."""
    files = expanded(path), Path(f"{expanded(path)}.json")
    refuse_ending(files[0], "a jax.export file, such as model.jax")
    for file in files:
        if file.is_dir():
            raise InputError(f"{file} already exists as a folder. Name a file, such as {file / 'model.jax'}.")
        if not overwrite:
            refuse_existing(file)
    return files


def export(classifier: Classifier, path: PathLike, overwrite: bool = False) -> float:
    """Writes a function from uint8 images [any batch, height, width, channels] to logits, weights included.

    `PATH.json` holds the class names and says how to bring images to size. The file is read back and run before it
    takes its name, and its relative error against the classifier is returned.

    >>> serve = jax.export.deserialize(bytearray(Path("model.jax").read_bytes()))
    >>> logits = serve.call(images)
    """
    artefact, sidecar = export_files(path, overwrite)
    preprocess, model = classifier.require_preprocess(), classifier.model
    if sum(leaf.nbytes for leaf in jax.tree.leaves(classifier.variables)) > LARGEST:
        raise InputError("These weights are over 2 GB, more than a jax.export file holds. Serve the saved model.")
    if isinstance(model, Network):  # fast lowerings are chosen for one batch size and one platform
        model = model.clone(fast=False, remat=False, dtype=None)
    serve = partial(forward_function(model, "__call__", preprocess), classifier.variables)
    shape = (preprocess.side, preprocess.side, preprocess.channels)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.uint8)
    config = make_config(classifier.model, preprocess, classifier.class_names)
    about: dict[str, Any] = {
        "input": {"dtype": "uint8", "shape": ["batch", *shape]},
        "output": "logits",
        "platforms": PLATFORMS,
    }
    about["jax_version"] = jax.__version__  # a JAX that is over three weeks older may not read the file
    with atomic(sidecar) as sidecar_draft, atomic(artefact) as artefact_draft:
        sidecar_draft.write_text(dump_config(about | config))
        artefact_draft.write_bytes(jax.export.export(jax.jit(serve), platforms=PLATFORMS)(images).serialize())
        return _verify(artefact_draft, classifier, shape)


@contextmanager
def _uncached() -> Iterator[None]:
    """An exported program holds its weights, and the compilation cache should not keep a copy of those."""
    setting = "jax_persistent_cache_min_compile_time_secs"
    before = getattr(jax.config, setting)
    jax.config.update(setting, math.inf)
    try:
        yield
    finally:
        jax.config.update(setting, before)


def _verify(file: Path, classifier: Classifier, shape: tuple[int, ...]) -> float:
    """Black, white and noise through both."""
    images = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    images[0], images[1] = 0, 255
    expected = np.asarray(classifier(jax.jit(classifier.require_preprocess())(images)))
    if not np.isfinite(expected).all():
        raise not_finite()
    with _uncached():
        logits = np.asarray(jax.export.deserialize(bytearray(file.read_bytes())).call(images))
    error = float(np.abs(logits - expected).max() / (np.abs(expected).max() or 1))
    if not error <= BOUND:
        raise InputError(f"The exported function is off by {error:.1e} (bound {BOUND:.0e}), so nothing was written.")
    return error
