"""A model together with its weights, its preprocessing and its class names."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxvision import backend
from jaxvision.backend import inference_batch_size
from jaxvision.data.decode import REPLACE, Picture, each_picture, title, try_images, unusable
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError, not_finite, some, unknown
from jaxvision.files import PathLike, expanded, refuse_existing
from jaxvision.models import FAMILIES, describe
from jaxvision.models.modes import mode
from jaxvision.models.network import RUN_OPTIONS, Network
from jaxvision.models.stages import Variables
from jaxvision.ported.model import Ported
from jaxvision.reports.notebook import html_table
from jaxvision.reports.progress import Progress
from jaxvision.reports.table import shape_text
from jaxvision.store.saved_model import carry_membership, make_config, write_model
from jaxvision.traces import kept

Pictures = Picture | Iterable[Picture]
Precision = Literal["float32", "bfloat16"]


class Guess(TypedDict):
    index: int
    label: str
    probability: float


class Prediction(TypedDict):
    path: str
    top: list[Guess]


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model with its weights, ready to use: in evaluation mode, and in float32 whatever dtype trained it.

    Calling it gives the logits of preprocessed images. Change a field with `dataclasses.replace`.

    Attributes:
        model: any Linen module that maps images to logits.
        variables: what `model.apply` takes.
        preprocess: how an image becomes the model's input. `predict` needs it.
        class_names: in the order of the model's outputs.
        membership: a run's record of the images that it trained on, which `evaluate` leaves out.
        dtype: of the computation. "bfloat16" is quicker on chips that have it, and good to about two digits.
            Results are float32 either way, and saving or exporting ignores it.

    Examples:
        >>> model, images = jv.create_model("lenet5", num_classes=2), np.zeros((1, 32, 32, 1), np.float32)
        >>> variables = jax.jit(model.init)(jax.random.key(0), images)
        >>> classifier = jv.Classifier(model, variables, jv.Preprocess(32, (0.5,), (0.5,)), ["cat", "dog"])
        >>> classifier(images).shape
        (1, 2)
        >>> sorted(guess["label"] for guess in classifier.predict(np.zeros((50, 80), np.uint8))[0]["top"])
        ['cat', 'dog']
    """

    model: Any
    variables: Variables = field(repr=False)
    preprocess: Preprocess | None = None
    class_names: Sequence[str] | None = field(default=None, repr=False)
    membership: Path | None = None
    dtype: Precision = "float32"

    def __post_init__(self) -> None:
        names, model, preprocess = self.class_names, self.model, self.preprocess
        if names is not None:
            if isinstance(names, str | set | dict) or not all(isinstance(name, str) for name in names):
                raise InputError("class_names must be a list of strings, in the order of the model's outputs.")
            object.__setattr__(self, "class_names", [str(name) for name in names])
        if not isinstance(preprocess, Preprocess | None):
            raise InputError(f"preprocess must be a jaxvision.Preprocess, not {type(preprocess).__name__}.")
        if self.dtype not in get_args(Precision):
            raise unknown("dtype", self.dtype, get_args(Precision))
        if not isinstance(model, Network):
            if self.dtype != "float32":
                raise InputError(f"Only jaxvision's models take a dtype. Set it inside {type(model).__name__}.")
            return
        self._check_class_count(model.num_classes)
        if preprocess and (preprocess.size, preprocess.size, preprocess.channels) != model.input_shape:
            raise InputError(
                f"The preprocessing gives {preprocess.size}-pixel images of {preprocess.channels} channels, but the "
                f"model has image_size={model.image_size} and in_channels={model.in_channels}, and takes "
                f"{list(model.input_shape)}. Make them agree."
            )

    def __call__(self, images: Float[ArrayLike, "batch h w c"]) -> Float[Array, "batch classes"]:
        """The logits of preprocessed images."""
        return self._apply("__call__", images)

    def features(self, images: Float[ArrayLike, "batch h w c"]) -> Float[Array, "batch features"]:
        """What the head sees."""
        return self._apply("features", images)

    def require_preprocess(self) -> Preprocess:
        """The preprocessing. If the weights came without it, asks for it: a guess would cost accuracy unseen."""
        if self.preprocess is None:
            raise InputError(
                "These weights do not say how their images were preprocessed. Pass --preprocess imagenet, or "
                "--mean and --std (with --resize if images were centre-cropped). In Python: load(..., preprocess=)."
            )
        return self.preprocess

    def predict(self, paths: Pictures, top_k: int = 5, *, flip: bool = False) -> list[Prediction]:
        """The likeliest classes of each image: files, folders of them, PIL images, encoded bytes or uint8 arrays.

        Each entry is `{"path", "top": [{"index", "label", "probability"}]}`. A nameless class is labelled by its index.
        With `flip`, the logits are the mean of each image's and its mirror image's.
        """
        return list(self.predictions(paths, top_k, flip=flip))

    def predictions(
        self, paths: Pictures, top_k: int = 5, *, flip: bool = False, progress: bool = False
    ) -> Iterator[Prediction]:
        """`predict`, one image at a time. Unusable images are passed over, and one error at the end names them."""
        if top_k < 1:
            raise InputError(f"--top-k must be at least 1, not {top_k}.")
        labels = cache(self.labels)
        for path, logits in self._each(paths, "__call__", flip, progress):
            yield {"path": path, "top": _likeliest(class_logits(logits).astype(float), labels(len(logits)), top_k)}

    def embed(self, paths: Pictures) -> Float[np.ndarray, "images features"]:
        """What the head sees of each image. It takes the same as `predict`."""
        if rows := [row for _, row in self.embeddings(paths)]:
            return np.stack(rows)
        size, channels = self.require_preprocess().size, self.require_preprocess().channels
        return np.asarray(self.features(np.zeros((0, size, size, channels), np.float32)))

    def embeddings(self, paths: Pictures, *, progress: bool = False) -> Iterator[tuple[str, np.ndarray]]:
        """`embed`, one image at a time and with its path. Unusable images fare as in `predictions`."""
        return self._each(paths, "features", False, progress)

    def labels(self, outputs: int) -> Sequence[str]:
        """The classes of a head with so many outputs. A single output tells two apart, and speaks for the second."""
        self._check_class_count(outputs)
        names = self.class_names or [str(index) for index in range(max(outputs, 2))]
        return [f"not {names[0]}", names[0]] if len(names) == 1 else names

    def save(self, folder: PathLike, overwrite: bool = False) -> None:
        """Writes `model.safetensors` and `config.json`. With `overwrite`, the folder's other files stay as they are."""
        folder = expanded(folder)
        if folder.is_file():
            raise InputError(f"{folder} already exists as a file, and a saved model is a folder. Choose another name.")
        if not overwrite:
            refuse_existing(folder)
        write_model(folder, make_config(self.model, self.preprocess, self.class_names), self.variables)
        carry_membership(self.membership, folder)

    def _each(self, paths: Pictures, method: str, flip: bool, progress: bool) -> Iterator[tuple[str, np.ndarray]]:
        preprocess, pictures, broken = self.require_preprocess(), each_picture(paths), []
        size, began = inference_batch_size(len(pictures), preprocess.size), time.monotonic()
        forward, variables = self._compiled(method, preprocess, False, flip), jax.device_put(self.variables)
        # The decoder works on the next batch while the model has this one.
        with ThreadPoolExecutor(1) as decoder, Progress(len(pictures), "image", quiet=not progress) as bar:
            upcoming = decoder.submit(try_images, pictures[:size], preprocess)
            for start in range(0, len(pictures), size):
                images, faults = upcoming.result()
                if following := pictures[start + size : start + 2 * size]:
                    upcoming = decoder.submit(try_images, following, preprocess)
                outputs = np.asarray(forward(variables, np.pad(images, [(0, size - len(images))] + [(0, 0)] * 3)))
                for row, output in enumerate(outputs[: len(images)]):
                    path = title(pictures[start + row], start + row)
                    if row in faults:
                        broken.append(f"{path}: {faults[row]}")
                    elif np.isfinite(output).all():
                        yield path, output
                    else:
                        raise not_finite()
                bar.count(start + len(images), time.monotonic() - began)
        if broken:
            raise unusable(broken, REPLACE)

    def _apply(self, method: str, images: Any) -> Array:
        images = images if isinstance(images, jax.Array) else np.asarray(images)
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(
                f"Images must be preprocessed floats, not {images.dtype}. Pass them through classifier.preprocess."
            )
        if images.ndim == 4 and not len(images):
            one = jax.ShapeDtypeStruct((1, *images.shape[1:]), images.dtype)
            result = jax.eval_shape(partial(self._apply, method), one)
            return jnp.zeros((0, *result.shape[1:]), result.dtype)
        return self._compiled(method, None, backend.is_tracing(), False)(self.variables, images)

    def _repr_html_(self) -> str:
        model, preprocess, names = self.model, self.preprocess, self.class_names
        count = sum(leaf.size for leaf in jax.tree.leaves(self.variables.get("params")))
        kind = describe(model)[0] if type(model) in FAMILIES else getattr(model, "title", type(model).__name__)
        shape = preprocess and shape_text((preprocess.size, preprocess.size, preprocess.channels))
        classes = names and f"{len(names):,}: {some(name[:30] for name in names)}"
        rows = [["Classifier", kind], ["parameters", f"{count:,}"], ["input", shape or "no preprocessing"]]
        return html_table([*rows, ["classes", classes or "no names"]], left=2)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @cached_property
    def _compiled(self) -> Callable[[str, Preprocess | None, bool, bool], Any]:
        """Equal models of ours share their programs. A user's module may not be hashable, so it keeps its own."""
        ours = isinstance(self.model, Network)
        program = partial(_shared_program if ours else _program, self.model, self.dtype)
        return program if ours else cache(program)

    def _check_class_count(self, count: int) -> None:
        if self.class_names is not None and len(self.class_names) not in (count, max(count, 2)):
            raise InputError(
                f"There are {len(self.class_names)} class names for a head of {count} classes. Give one name for "
                "each class, or ask for a new head with --num-classes (in Python, num_classes=)."
            )


def class_logits[Logits: (Array, np.ndarray)](logits: Logits) -> Logits:
    """A logit for each class. A single output `z` becomes `[0, z]`, whose softmax is its sigmoid."""
    xp = logits.__array_namespace__()
    return xp.concat([xp.zeros_like(logits), logits], axis=-1) if logits.shape[-1] == 1 else logits


def _likeliest(logits: Float[np.ndarray, " classes"], labels: Sequence[str], count: int) -> list[Guess]:
    weights = np.exp(logits - logits.max())
    probabilities = weights / weights.sum()
    best = np.argsort(-logits, kind="stable")[:count].tolist()
    return [{"index": i, "label": labels[i], "probability": float(probabilities[i])} for i in best]


def forward_function(
    model: nn.Module, method: str, preprocess: Preprocess | None, flip: bool = False, dtype: Precision = "float32"
) -> Callable[[Variables, Any], Array]:
    """A pure `f(variables, images)` in evaluation mode, never in TF32. With `preprocess`, it takes uint8 images."""
    if not callable(getattr(model, method, None)):
        raise InputError(f"{type(model).__name__} has no method `{method}`. Add one to read its {method}.")
    if dtype != "float32" or getattr(model, "dtype", None) in (jnp.bfloat16, jnp.float16, "bfloat16", "float16"):
        model = model.clone(dtype=jnp.dtype(dtype))
    evaluating = mode(model, train=False, method=method)

    def forward(variables: Variables, images: Any) -> Array:
        images = preprocess(images) if preprocess else images.astype(backend.wide(images.dtype))
        with jax.default_matmul_precision("highest"):  # our layers ask for it themselves, a user's may not
            views = jnp.concatenate([images, images[:, :, ::-1]]) if flip else images
            outputs: Any = model.apply(variables, views, method=method, **evaluating)
        outputs = outputs if dtype == "float32" else outputs.astype(jnp.float32)
        return sum(jnp.split(outputs, 2)) / 2 if flip else outputs  # type: ignore[return-value]

    return forward


def identity(model: nn.Module, preprocess: Preprocess | None) -> Any:
    """All that a trace of these depends on, for `traces.kept`. A user's module has code that we cannot see."""
    if type(model) not in (*FAMILIES, Ported):
        return None
    return make_config(model, preprocess, None), [getattr(model, option) for option in RUN_OPTIONS]


def _program(
    model: nn.Module, dtype: Precision, method: str, preprocess: Preprocess | None, nested: bool, flip: bool
) -> Any:
    forward = forward_function(model, method, preprocess, flip, dtype)
    if nested:  # only an outermost program may have compiler options
        return jax.jit(forward)
    forward = kept(forward, preprocess and identity(model, preprocess), "predict", method, flip, dtype)
    if not isinstance(model, Network):
        return backend.jit(forward)
    return backend.jit(backend.in_chunks(forward, model.image_size), single_rows=not model.fast)


_shared_program = lru_cache(maxsize=32)(_program)
