"""Fine-tuning by stage: what is frozen, how fast the rest learns, and running a model from the middle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxvision.errors import InputError, unknown
from jaxvision.models.network import Network
from jaxvision.models.stages import Variables, blank_images, replace_stage, stage_shapes, variable_shapes
from jaxvision.training.config import Resolved


@dataclass(frozen=True)
class Stages:
    """How a run treats each stage that has weights."""

    frozen: tuple[str, ...] = ()
    rates: dict[str, float] | None = None  # multipliers, by the paths of the parameters that are trained
    cut: str | None = None  # the smallest activation that depends on every frozen stage and on no other
    still: tuple[str, ...] = ()  # the paths of the parameters that are not trained


def divide(model: Any, config: Resolved) -> Stages:
    """Applies `freeze`, `layer_decay` and `head_rate` to the model's stages."""
    if not isinstance(model, Network):
        if config.freeze != "none" or config.layer_decay != 1:
            raise InputError("--freeze and --layer-decay need named stages, which only jaxvision's models have.")
        return Stages()
    if config.freeze == "none" and config.layer_decay == config.head_rate == 1 and not model.fixed:
        return Stages()
    shapes, parts = stage_shapes(model), model.parts(variable_shapes(model)["params"])
    names = [*dict.fromkeys(name for name in (*shapes, *parts) if name != "head"), "head"]
    ends = {name: index + 1 for index, name in enumerate(names[:-1])} | {"none": 0, "body": len(names) - 1}
    if config.freeze not in ends:
        raise unknown("stage to freeze", config.freeze, ends)
    frozen = tuple(name for name in names[: ends[config.freeze]] if name in parts)
    trained = [name for name in names[ends[config.freeze] :] if name in parts]
    rates = {path: config.layer_decay**depth for depth, name in enumerate(reversed(trained)) for path in parts[name]}
    rates |= dict.fromkeys(parts.get("head", ()), config.head_rate)
    if not rates.keys() - set(model.fixed):
        raise InputError(
            "Every parameter is frozen, by --freeze or by the module that was ported. Freeze "
            "less, or call requires_grad_() on the module and port it again."
        )
    between = names[names.index(frozen[-1]) : names.index(trained[0])] if frozen else []
    cut = min((name for name in reversed(between) if name in shapes), key=lambda name: shapes[name].size, default=None)
    return Stages(frozen, rates, cut, (*model.fixed, *(path for name in frozen for path in parts[name])))


def up_to(
    model: Network, stage: str, forward: Callable[[Variables, Array], Array]
) -> Callable[[Variables, Array], Array]:
    """`forward`, returning the output of `stage`. The compiler drops what comes after it."""

    def front(variables: Variables, images: Array) -> Array:
        seen: list[Array] = []

        def note(activation: Array) -> Array:
            seen.append(activation)
            return activation

        with replace_stage(stage, note):
            forward(variables, images)
        # A transformer's last block may have computed only the token that its head reads.
        return jnp.broadcast_to(seen[0], (len(images), *stage_shapes(model)[stage].shape[1:]))

    return front


@dataclass(frozen=True)
class After:
    """Stands in for `model`, but takes the output of `stage` in place of images."""

    model: Network
    stage: str

    def __call__(self, features: Array, train: bool = False) -> Array:
        raise NotImplementedError("Only its signature is read; use `apply`, as with any Linen module.")

    def apply(self, variables: Variables, features: Array, **settings: Any) -> Any:
        unused = jnp.zeros(blank_images(self.model, len(features)).shape)
        with replace_stage(self.stage, lambda computed: jax.lax.convert_element_type(features, computed.dtype)):
            return self.model.apply(variables, unused, **settings)
