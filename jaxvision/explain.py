"""Heat maps of what a model looked at: Grad-CAM for convolutional models, attention rollout for ViTs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxvision import backend
from jaxvision.classifier import Classifier, class_logits
from jaxvision.data.decode import Picture, load_images
from jaxvision.errors import InputError, nearest, not_finite, unknown
from jaxvision.models.network import Images, Network
from jaxvision.models.stages import Variables, blank_images, record_stages, replace_stage, stage_shapes
from jaxvision.models.vit import ViT
from jaxvision.reports.figure import Target, caption
from jaxvision.reports.fonts import legible
from jaxvision.reports.heat import save_heat_map

Heat = Float[Array, "batch rows columns"]  # from 0 to 1 in each image


@dataclass(frozen=True)
class Explanation:
    image: Float[np.ndarray, "height width channels"]  # what the model saw, from 0 to 1
    heat: Float[np.ndarray, "rows columns"]  # from 0 to 1
    label: str
    probability: float
    method: str
    index: int  # of the class

    def draw(self, target: Target) -> None:
        """The image beside its heat map."""
        with legible([self.label], first=self.index) as (name,):
            save_heat_map(target, self.image, self.heat, (f"{caption(name, 34)}: {self.probability:.1%}", self.method))


def explain(
    classifier: Classifier, picture: Picture, label: str | int | None = None, stage: str | None = None
) -> Explanation:
    """The heat map of one image, for the class `label` (a name or an index) or else the likeliest."""
    preprocess = classifier.require_preprocess()
    if not isinstance(classifier.model, Network):
        raise InputError(f"{type(classifier.model).__name__} is not one of jaxvision's models, so it has no stages.")
    model = classifier.model.clone(dtype=None, remat=False)
    rollout = isinstance(model, ViT) or (stage is None and _is_transformer(model, classifier.variables))
    if rollout and (label, stage) != (None, None):
        raise InputError("A ViT's attention rollout is the same for every class. Leave out --label and --stage.")
    names = classifier.labels(model.num_classes)
    chosen = None if label is None else _class_index(label, names)
    stage = None if rollout else cam_stage(model, stage)

    def program(variables: Variables, pixels: Array) -> tuple[Array, Array, Array, Array]:
        images = preprocess(pixels)
        logits = class_logits(record_stages(model, variables, images)["head"])
        classes = logits.argmax(-1) if chosen is None else jnp.array([chosen])
        if rollout:
            heat = attention_rollout(model, variables, images)
        else:
            heat = grad_cam(model, variables, images, classes, stage)
        return images[0], heat[0], classes[0], jax.nn.softmax(logits)[0]

    pixels = load_images([picture], preprocess)
    image, heat, index, probabilities = jax.device_get(backend.jit(program)(classifier.variables, pixels))
    if not np.isfinite(probabilities).all():
        raise not_finite()
    method = "Attention rollout" if rollout else f"Grad-CAM at {stage}"
    image = image * preprocess.std + preprocess.mean
    return Explanation(image, heat, names[index], float(probabilities[index]), method, int(index))


def grad_cam(
    model: Network, variables: Variables, images: Images, classes: Int[Array, " batch"], stage: str | None = None
) -> Heat:
    """Where the evidence for `classes` lies (Selvaraju et al., 2017): `relu(sum_c mean(d logit / d map_c) * map_c)`.

    The maps are those of `stage`: by default, the last stage that is larger than one pixel and is not a pool.
    """
    stage = cam_stage(model, stage)

    def score(maps: Array) -> Array:
        with replace_stage(stage, lambda _: maps):
            logits: Any = model.apply(variables, images)
        logits = jnp.concatenate([-logits, logits], 1) if model.num_classes == 1 else logits
        return jnp.take_along_axis(logits, classes[:, None], axis=1).sum()

    maps = record_stages(model, variables, images)[stage]
    weights = jax.grad(score)(maps).mean((1, 2), keepdims=True)
    return _peak_at_one(jax.nn.relu((weights * maps).sum(-1)))


def cam_stage(model: Network, stage: str | None = None) -> str:
    """The stage that `grad_cam` reads."""
    spatial = [name for name, x in stage_shapes(model).items() if x.ndim == 4 and x.shape[1] > 1]
    if not spatial:
        raise InputError(f"{type(model).__name__} has no feature maps for Grad-CAM. A ViT has attention rollout.")
    if stage is not None and stage not in spatial:
        raise unknown("stage with feature maps", stage, spatial)
    return stage or [name for name in spatial if "pool" not in name or name == spatial[0]][-1]


def attention_rollout(model: Network, variables: Variables, images: Images) -> Heat:
    """How much of each patch reaches the pooled token (Abnar and Zuidema, 2020), whatever the class.

    Each block mixes tokens by the mean of its heads' attention and, for the residual path, the identity. A port is
    taken to pool its first token if it has any besides the patches, and else all.
    """
    blocks = attention_weights(model, variables, images)
    tokens = blocks[0].shape[-1]
    grid = model.image_size // model.patch_size if isinstance(model, ViT) else math.isqrt(tokens)
    by_first = model.pool != "mean" if isinstance(model, ViT) else tokens > grid**2
    pooled = jnp.arange(tokens) == 0 if by_first else jnp.ones(tokens)
    if isinstance(model, ViT) and model.pool == "cls+mean":
        pooled = pooled.astype(jnp.float32).at[-(grid**2) :].set(1 / grid**2)
    flow = jnp.broadcast_to(pooled.astype(jnp.float32), (len(images), tokens))
    for weights in reversed(blocks):
        flow = (flow + jnp.einsum("bq,bqk->bk", flow, weights.mean(1), precision=backend.PRECISION)) / 2
    return _peak_at_one(flow[:, -(grid**2) :].reshape(-1, grid, grid))


def attention_weights(model: Network, variables: Variables, images: Images) -> list[Float[Array, "batch heads q k"]]:
    """The weights of each attention between tokens, in order."""
    sown = model.apply(variables, images, mutable=["attention"])[1].get("attention", {})
    found = jax.tree.leaves([sown[f"block{n}"] for n in range(model.depth)] if isinstance(model, ViT) else sown)
    return [weights for weights in found if weights.shape[-2] == weights.shape[-1]]


def _is_transformer(model: Network, variables: Variables) -> bool:
    """Whether all its attention is among the same tokens, and no map follows that."""
    shapes = {x.shape for x in jax.eval_shape(partial(attention_weights, model), variables, blank_images(model))}
    return len(shapes) == 1 and shapes.pop()[0] == 1 and sum(x.ndim == 4 for x in stage_shapes(model).values()) <= 1


def _peak_at_one(heat: Heat) -> Heat:
    peak = heat.max((1, 2), keepdims=True)
    return heat / jnp.where(peak > 0, peak, 1)


def _class_index(label: str | int, names: Sequence[str]) -> int:
    """A name comes before an index, since classes may be named by numbers."""
    named = [index for index, name in enumerate(names) if name == label]
    named = named or [index for index, name in enumerate(names) if label in name.split(", ")]  # ImageNet's synonyms
    if len(named) > 1:
        raise InputError(f"Classes {named[0]} and {named[1]} are both called {label!r}. Give the index instead.")
    if indices := named or [index for index in range(len(names)) if str(index) == str(label)]:
        return indices[0]
    hint = nearest(str(label), names)
    raise InputError(f"No class is called {label!r}.{hint} Give a name, or an index from 0 to {len(names) - 1}.")
