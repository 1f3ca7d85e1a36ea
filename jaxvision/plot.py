"""Pictures of data, of results and of a model's inside. A notebook shows each, and `.save(path)` writes it.

Examples:
    >>> jv.plot.samples("digits", augment={"rotate": 20}).save("samples.png")
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from einops import rearrange
from jaxtyping import Float

from jaxvision import backend
from jaxvision.classifier import Classifier
from jaxvision.data.augment import canvas, make_transform
from jaxvision.data.decode import Picture, load_images
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.settings import Augment
from jaxvision.data.sources import Data, open_dataset
from jaxvision.errors import InputError, unknown
from jaxvision.explain import attention_weights, explain
from jaxvision.models.network import Network
from jaxvision.models.stages import record_stages, stage_shapes
from jaxvision.models.vit import ViT, resample_positions
from jaxvision.reports.curves import save_curves
from jaxvision.reports.figure import Plot, Target
from jaxvision.reports.fonts import legible
from jaxvision.reports.grid import save_grid
from jaxvision.reports.mosaic import save_mosaic
from jaxvision.training.config import TrainConfig
from jaxvision.training.evaluation import evaluate_split, open_for_evaluation
from jaxvision.training.plots import draw_confusion, draw_predictions
from jaxvision.training.run import TrainResult
from jaxvision.training.scores import Scores

MOST_MAPS = 64
MOST_SIDE = 14  # of the grid of patches whose positions are compared


def samples(data: Data, count: int = 16, *, augment: Augment | Mapping[str, Any] | None = None) -> Plot:
    """Training images from each class in turn, with their labels. With `augment`, as a step would change them."""
    dataset = open_dataset(data)
    shown, settings = dataset.split("train").by_turns(count), TrainConfig(augment=augment or {})
    changes: Any = settings.over(TrainConfig(augment=Augment())).augment
    side = min(160, max(shown.peek(8, lambda image: max(image.size)), default=160))
    plain = Preprocess(side, (0,) * 3, (1,) * 3, resize=side * 8 // 7 if changes.crop == "random" else None)
    transform = jax.jit(make_transform(changes, plain, len(dataset.class_names)))
    images, _ = transform(jax.random.key(0), np.asarray(shown.images(canvas(changes, plain))), shown.labels)

    def draw(target: Target) -> None:
        with legible(dataset.class_names) as names:
            pixels = np.uint8(np.round(255 * np.clip(images, 0, 1)))
            title = "Augmented images" if augment else "Training images"
            save_grid(target, pixels, [names[label] for label in shown.labels], title=title)  # type: ignore[arg-type]

    return Plot(draw)


def curves(result: TrainResult) -> Plot:
    """The loss, accuracy and learning rate of each epoch."""
    return Plot(lambda target: save_curves(target, (), result.history, result.best_epoch))


def confusion(scores: Scores) -> Plot:
    """Which classes are taken for which, from what `evaluate` returns."""
    return Plot(lambda target: draw_confusion(target, scores))


def predictions(classifier: Classifier, data: Data, split: str | None = None, *, limit: int | None = None) -> Plot:
    """Images with their predicted classes, and the worst mistakes last. The arguments are those of `evaluate`."""
    dataset, name = open_for_evaluation(classifier, data, split, limit=limit)
    scores, preprocess = evaluate_split(classifier, dataset, name), classifier.require_preprocess()
    return Plot(lambda target: draw_predictions(target, scores, dataset.splits[name], preprocess))


def heat_map(
    classifier: Classifier, picture: Picture, label: str | int | None = None, stage: str | None = None
) -> Plot:
    """What the model looked at, as `jaxvision explain` draws it."""
    return Plot(explain(classifier, picture, label, stage).draw)


def feature_maps(classifier: Classifier, picture: Picture, stage: str) -> Plot:
    """The first 64 channels of a stage's output for one image, on one scale."""
    model = _ours(classifier, Network, "named stages")
    if stage not in (spatial := [name for name, x in stage_shapes(model).items() if x.ndim == 4]):
        raise unknown("stage with feature maps", stage, spatial)
    read = backend.jit(lambda variables, images: record_stages(model, variables, images)[stage][0])
    found = np.asarray(read(classifier.variables, _input(classifier, picture)), np.float32)
    maps = found.transpose(2, 0, 1)[:MOST_MAPS]
    rows = np.pad(maps, [(0, -len(maps) % min(8, len(maps))), (0, 0), (0, 0)], constant_values=np.nan)
    rows = rows.reshape(-1, min(8, len(maps)), *maps.shape[1:])
    title = f"{stage}: {len(maps)} of {found.shape[-1]} channels, each {found.shape[0]} x {found.shape[1]}"
    return Plot(lambda target: save_mosaic(target, rows, title, scale=(maps.min(), maps.max())))


def patches(classifier: Classifier, picture: Picture) -> Plot:
    """An image as a ViT sees it: cut into the patches that become its tokens."""
    model, preprocess = _ours(classifier, ViT, "patches"), classifier.require_preprocess()
    size, grid = model.patch_size, model.image_size // model.patch_size
    image = np.clip(_input(classifier, picture)[0] * np.array(preprocess.std) + np.array(preprocess.mean), 0, 1)
    image = np.broadcast_to(image[: size * grid, : size * grid], (size * grid, size * grid, 3))
    pieces = rearrange(image, "(r h) (c w) k -> r c h w k", h=size, w=size)
    return Plot(lambda target: save_mosaic(target, pieces, f"{grid} x {grid} patches of {size} x {size} pixels"))


def positions(classifier: Classifier) -> Plot:
    """For each patch of a ViT, the cosine of its position's embedding with that of every other patch."""
    model = _ours(classifier, ViT, "embeddings of positions")
    if model.positions != "learned":
        raise InputError("This ViT's positions are a fixed table of sines, so there is nothing learnt to draw.")
    grid = min(model.image_size // model.patch_size, MOST_SIDE)
    table = np.asarray(resample_positions(classifier.variables["params"]["embed"]["positions"], grid))[0, -(grid**2) :]
    table = table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-30)
    cosines = (table @ table.T).reshape((grid,) * 4)
    return Plot(lambda target: save_mosaic(target, cosines, "Similarity of each position to the others", scale=(-1, 1)))


def attention(classifier: Classifier, picture: Picture, blocks: tuple[int, ...] | None = None) -> Plot:
    """Where each head of a ViT looks from the class token. By default, in four blocks from the first to the last."""
    model = _ours(classifier, ViT, "class token")
    blocks = blocks or tuple(np.unique(np.linspace(0, model.depth - 1, 4).round().astype(int)).tolist())
    if not all(0 <= block < model.depth for block in blocks):
        raise InputError(f"This ViT's blocks are numbered from 0 to {model.depth - 1}, so {blocks} cannot be drawn.")
    grid = model.image_size // model.patch_size
    read = backend.jit(lambda *inputs: [x[0, :, 0, -(grid**2) :] for x in attention_weights(model, *inputs)])
    found = np.array(read(classifier.variables, _input(classifier, picture)), np.float32)[list(blocks)]
    maps = (found / np.maximum(found.max(-1, keepdims=True), 1e-30)).reshape(*found.shape[:2], grid, grid)
    names: dict[str, Any] = {
        "rows": [f"block {n}" for n in blocks],
        "columns": [f"head {n}" for n in range(maps.shape[1])],
    }
    title = "Attention from the class token, as a share of each head's peak"
    return Plot(lambda target: save_mosaic(target, maps, title, **names, scale=(0, 1)))


def _ours[Model: Network](classifier: Classifier, kind: type[Model], wanted: str) -> Model:
    if not isinstance(classifier.model, kind):
        name = getattr(classifier.model, "title", type(classifier.model).__name__)
        raise InputError(f"{name} has no {wanted}. Pass a classifier of jaxvision's {kind.__name__}.")
    return classifier.model.clone(dtype=None, remat=False)


def _input(classifier: Classifier, picture: Picture) -> Float[np.ndarray, "1 height width channels"]:
    preprocess = classifier.require_preprocess()
    return np.asarray(preprocess(jax.device_put(load_images([picture], preprocess))))
