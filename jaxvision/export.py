"""Serving artefacts: a classifier as one ONNX file, or as one `jax.export` file that needs only JAX to run."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvision.classifier import Classifier, forward_function
from jaxvision.errors import InputError, not_finite, require_extra
from jaxvision.files import PathLike, atomic, expanded, refuse_ending, refuse_existing
from jaxvision.models.network import Network
from jaxvision.store.saved_model import dump_config, make_config

PLATFORMS = ("cpu", "cuda")
LARGEST = 2_000_000_000  # bytes of weights; both formats end at 2 GiB
BOUND = 1e-4
Served = Callable[[Any], Any]


def export_files(path: PathLike, overwrite: bool = False) -> tuple[Path, ...]:
    """The files to write. Refuses to replace any unasked, and ever to replace a folder."""
    files: tuple[Path, ...] = (expanded(path),)
    if is_onnx(files[0]):
        for library in ("onnx", "onnxruntime"):
            require_extra(library, "onnx", "Writing ONNX")
    else:
        refuse_ending(files[0], "ONNX or a jax.export file, such as model.onnx or model.jax")
        files += (Path(f"{files[0]}.json"),)
    for file in files:
        if file.is_dir():
            raise InputError(f"{file} already exists as a folder. Name a file, such as {file / 'model.jax'}.")
        if not overwrite:
            refuse_existing(file)
    return files


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def export(classifier: Classifier, path: PathLike, overwrite: bool = False) -> float:
    """Writes a function from uint8 images [any batch, height, width, channels] to logits, weights included.

    A name that ends in .onnx gives ONNX, whose metadata holds the class names and says how to bring images to size.
    Any other gives a `jax.export` file, with those in `PATH.json`. The file is read back and run before it takes its
    name, and its relative error against the classifier is returned.

    >>> logits = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images})[0]
    >>> logits = jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call(images)
    """
    artefact, *sidecar = export_files(path, overwrite)
    preprocess, model = classifier.require_preprocess(), classifier.model
    if sum(leaf.nbytes for leaf in jax.tree.leaves(classifier.variables)) > LARGEST:
        raise InputError("These weights are over 2 GB, more than an exported file holds. Serve the saved model.")
    if isinstance(model, Network):  # fast lowerings are chosen for one batch size and one platform
        model = model.clone(fast=False, remat=False, dtype=None)
    serve = partial(forward_function(model, "__call__", preprocess), classifier.variables)
    shape = (preprocess.side, preprocess.side, preprocess.channels)
    about: dict[str, Any] = {"input": {"dtype": "uint8", "shape": ["batch", *shape]}, "output": "logits"}
    about |= make_config(classifier.model, preprocess, classifier.class_names)
    if is_onnx(artefact):
        with atomic(artefact) as draft:
            return _verify(_write_onnx(draft, serve, shape, about), classifier, shape)
    # A JAX that is over three weeks older may not read the file.
    about |= {"platforms": PLATFORMS, "jax_version": jax.__version__}
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.uint8)
    with atomic(sidecar[0]) as sidecar_draft, atomic(artefact) as draft:
        sidecar_draft.write_text(dump_config(about))
        draft.write_bytes(jax.export.export(jax.jit(serve), platforms=PLATFORMS)(images).serialize())
        return _verify(_uncached()(jax.export.deserialize(bytearray(draft.read_bytes())).call), classifier, shape)


def _write_onnx(file: Path, serve: Served, shape: tuple[int, ...], about: dict[str, Any]) -> Served:
    """Returns the function as onnxruntime reads it back."""
    import onnx
    import onnxruntime

    from jaxvision.onnx_file.translate import to_onnx

    model = to_onnx(serve, shape, np.uint8)
    onnx.helper.set_model_props(model, {key: json.dumps(about[key]) for key in ("preprocess", "class_names")})
    file.write_bytes(model.SerializeToString())
    del model
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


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


def _verify(served: Served, classifier: Classifier, shape: tuple[int, ...]) -> float:
    """Black, white and noise through both."""
    images = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    images[0], images[1] = 0, 255
    expected = np.asarray(classifier(jax.jit(classifier.require_preprocess())(images)))
    if not np.isfinite(expected).all():
        raise not_finite()
    logits = np.asarray(served(images))
    error = float(np.abs(logits - expected).max() / (np.abs(expected).max() or 1))
    if not error <= BOUND:
        raise InputError(f"The exported function is off by {error:.1e} (bound {BOUND:.0e}), so nothing was written.")
    return error
