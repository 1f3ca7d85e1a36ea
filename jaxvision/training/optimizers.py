"""Optimisers as optax chains that follow `torch.optim` step for step."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxvision.backend import fence
from jaxvision.training import schedules
from jaxvision.training.config import Resolved

_TOKENS = re.compile(
    r"cls|registers|positions|\w*(_tokens?|pos_embed(ding)?|position_embeddings|bias_table|layer_scale)"
)


def make_optimizer(
    config: Resolved,
    steps: int,
    epoch_steps: int,
    *,
    stage_rates: Mapping[str, float] | None = None,
    haste: ArrayLike | None = None,
) -> optax.GradientTransformation:
    """The optimiser that `config` describes, for a run of `steps` batches, `epoch_steps` an epoch.

    `stage_rates` multiplies the rate of parameters, by their paths or top-level names. `haste` multiplies the
    pace of a schedule that spans the run. The rate lives in the state: see `rate_of`.
    """
    rate, momentum = _schedules(config, steps // config.accumulate, epoch_steps / config.accumulate)
    if haste is not None and config.schedule in ("cosine", "one-cycle"):
        rate, momentum = (_hastened(schedule, haste) for schedule in (rate, momentum))

    def chain(learning_rate: Array, momentum: Array) -> optax.GradientTransformation:
        links = [clip_by_norm(config.clip)] if config.clip else []
        links += _direction(config, momentum)
        if stage_rates or config.vector_rate != 1:
            links.append(_scale_by_part(stage_rates or {}, config.vector_rate, learning_rate))
        links.append(optax.scale_by_learning_rate(learning_rate))
        return optax.chain(*links, *([average(config.average)] if config.average else []))

    optimizer = optax.inject_hyperparams(chain)(rate, momentum)
    if config.accumulate == 1:
        return optimizer
    return optax.MultiSteps(optimizer, config.accumulate).gradient_transformation()


def rate_of(opt_state: optax.OptState) -> Float[Array, ""]:
    """The rate of the latest update."""
    return getattr(opt_state, "inner_opt_state", opt_state).hyperparams["learning_rate"]  # type: ignore[union-attr]


def with_rate(opt_state: Any, rate: ArrayLike) -> optax.OptState:
    """Sets a rate that follows no schedule, as reduce-on-plateau does between epochs."""
    if isinstance(opt_state, optax.MultiStepsState):
        return opt_state._replace(inner_opt_state=with_rate(opt_state.inner_opt_state, rate))
    return opt_state._replace(hyperparams={**opt_state.hyperparams, "learning_rate": rate})


def _schedules(config: Resolved, updates: int, epoch_updates: float) -> tuple[optax.ScalarOrSchedule, ...]:
    rate, momentum = float(config.learning_rate), float(config.momentum)
    match config.schedule:
        case "cosine":
            return schedules.warmup_cosine(rate, updates, round(config.warmup * updates)), momentum
        case "one-cycle":
            return schedules.one_cycle(rate, updates, config.warmup), schedules.one_cycle_momentum(
                updates, config.warmup
            )
        case "step":
            every = max(1, round(config.step_epochs * epoch_updates))
            return schedules.step_decay(rate, every, config.rate_factor), momentum
    return rate, momentum


def _hastened(schedule: optax.ScalarOrSchedule, haste: ArrayLike) -> optax.ScalarOrSchedule:
    return (lambda count: schedule((count + 0.5) * haste)) if callable(schedule) else schedule


def _direction(config: Resolved, momentum: Array) -> list[optax.GradientTransformation]:
    """Gradients to a step at rate one. SGD and Adam add decay to the gradient; AdamW and Muon add it to the step."""
    mask = None if config.decay_all else decay_mask
    decay = [optax.add_decayed_weights(config.weight_decay, mask)] if config.weight_decay else []
    adam = optax.scale_by_adam(momentum, config.beta2)
    match config.optimizer:
        case "sgd":
            return [*decay, optax.trace(momentum, config.nesterov)]
        case "adam":
            return [*decay, adam]
        case "adamw":
            return [adam, *decay]
    muon = optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(lambda tree, _: orthogonalize(tree)))
    return [optax.partition({True: muon, False: adam}, _hidden_kernels), *decay]


def _scale_by_part(stage_rates: Mapping[str, float], vector_rate: float, rate: Array) -> optax.GradientTransformation:
    """PyTorch's parameter groups: a multiplier for each stage, and another for all but kernels and the head."""

    def factor(path: tuple[Any, ...], step: Array, kernel: bool) -> Array:
        stage, whole = path[0].key, "/".join(str(part.key) for part in path)
        return jnp.asarray(
            stage_rates.get(whole, stage_rates.get(stage, 1)) * (1 if kernel or stage == "head" else vector_rate),
            step.dtype,
        )

    def scale(tree: PyTree, _: PyTree) -> PyTree:
        # As constants they would make each tensor's update a kernel of its own, which doubles the time to compile.
        # XLA sees through a fence that holds only constants, so the rate goes along.
        factors, _ = fence((jax.tree.map_with_path(factor, tree, decay_mask(tree)), rate))
        return jax.tree.map(jnp.multiply, tree, factors)

    return optax.stateless(scale)


def decay_mask(params: PyTree) -> PyTree:
    """True for kernels. Biases, norms' scales, the class token and positions keep their size."""
    return jax.tree.map_with_path(lambda path, p: p.ndim > 1 and not _TOKENS.fullmatch(path[-1].key), params)


def _hidden_kernels(params: PyTree) -> PyTree:
    """Muon suits the kernels between a network's ends; Adam takes the rest."""
    return jax.tree.map_with_path(
        lambda path, kernel: kernel and path[0].key not in ("embed", "head"), decay_mask(params)
    )


def orthogonalize(tree: PyTree) -> PyTree:
    """Muon's step: moves each kernel's singular values near one, then scales it to the size of an AdamW step.

    This is `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`. Kernels of one shape share their matrix products.
    """
    kernels, structure = jax.tree.flatten(tree)
    groups = defaultdict(list)
    for index, kernel in enumerate(kernels):
        groups[kernel.shape].append(index)
    for shape, members in groups.items():
        x = jnp.stack([kernels[index].reshape(-1, shape[-1]) for index in members])
        tall = x.shape[1] > x.shape[2]
        x = x.mT if tall else x
        x /= jnp.maximum(jnp.linalg.norm(x, axis=(1, 2), keepdims=True), 1e-7)
        for _ in range(5):  # Newton-Schulz, with the coefficients of Jordan et al. (2024)
            gram = x @ x.mT
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        x *= 0.2 * x.shape[2] ** 0.5
        for index, step in zip(members, x.mT if tall else x, strict=True):
            kernels[index] = step.reshape(shape)
    return jax.tree.unflatten(structure, kernels)


def clip_by_norm(limit: float) -> optax.GradientTransformation:
    """`torch.nn.utils.clip_grad_norm_`, which adds 1e-6 to the norm where optax adds nothing."""

    def clip(grads: PyTree, _: PyTree) -> PyTree:
        leaves = jax.tree.leaves(grads)
        vectors = [g for g in leaves if g.ndim == 1]  # most tensors are, and one sum over all of them is quicker
        norm = optax.tree.norm([*(g for g in leaves if g.ndim != 1), vectors and jnp.concatenate(vectors)])
        return optax.tree.scale(jnp.minimum(1, limit / (norm + 1e-6)), grads)

    return optax.stateless(clip)


class Average(NamedTuple):
    """The state of `average`."""

    updates: Int[Array, ""]
    params: PyTree


def average(decay: float) -> optax.GradientTransformation:
    """Tracks an exponential moving average of the weights. It goes last in a chain, and changes no update.

    The average is debiased, so the initial weights have no share in it however short the run.
    """

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Average]:
        count = state.updates + 1
        share = (1 - decay) / (1 - decay ** count.astype(float))
        mean = jax.tree.map(lambda m, p, u: m + share.astype(m.dtype) * (p + u - m), state.params, params, updates)
        return updates, Average(count, mean)

    return optax.GradientTransformation(lambda p: Average(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, p)), update)


def restart_average(opt_state: optax.OptState, params: PyTree) -> optax.OptState:
    """For weights that were replaced before the first step."""

    def restart(part: Any) -> Any:
        return part._replace(params=jax.tree.map(jnp.copy, params)) if isinstance(part, Average) else part

    return jax.tree.map(restart, opt_state, is_leaf=lambda part: isinstance(part, Average))


def averaged(opt_state: optax.OptState, params: PyTree) -> PyTree:
    """The moving average in `opt_state`, or `params` if it tracks none."""
    parts = jax.tree.leaves(opt_state, is_leaf=lambda part: isinstance(part, Average))
    return next((part.params for part in parts if isinstance(part, Average)), params)
