"""Training both sides of a pair with the same optimiser: jaxvision's own step against `torch.optim`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch

from jaxvision.convert.closeness import relative_error
from jaxvision.convert.tracing.probe import logits_of
from jaxvision.parity.comparison import Pair
from jaxvision.parity.report import Trajectory
from jaxvision.training.state import TrainState
from jaxvision.training.step import make_train_step

RATE = 1e-3


class Optimizers(NamedTuple):
    """The same rule in both libraries. `in_optax` is given a schedule, and `in_torch` parameters and a rate."""

    name: str
    in_optax: Callable[[optax.Schedule], optax.GradientTransformation]
    in_torch: Callable[[Iterable[torch.nn.Parameter], float], torch.optim.Optimizer]


SGD = Optimizers(
    "SGD with momentum",
    lambda rate: optax.sgd(rate, momentum=0.9),
    lambda params, rate: torch.optim.SGD(params, rate, momentum=0.9),
)


def follow(pair: Pair, classes: int, optimizers: Optimizers = SGD, steps: int = 20) -> Trajectory:
    """Takes `steps` steps in float64 while the rate falls along a cosine. Labels change at every step."""
    labels = _labels(pair, classes, steps)
    module, their_losses = _train_torch(pair, labels, optimizers)
    with jax.enable_x64(True):
        variables, inputs = pair.flax_side(np.float64)
        cosine = optax.cosine_decay_schedule(RATE, steps)
        optimizer = optimizers.in_optax(lambda count: cosine(jax.numpy.asarray(count, np.float64)))
        state = TrainState.create(variables, optimizer, jax.random.key(0))
        step = make_train_step(pair.model, optimizer)
        losses: list[Any] = []
        with pair.mode(train=True):
            for batch in labels:
                state, metrics = step(state, inputs, batch)
                losses.append(metrics["loss"])
        errors = [relative_error(*both, max(their_losses)) for both in zip(losses, their_losses, strict=True)]
        return Trajectory(optimizers.name, errors, pair.drift(module, state.variables))


def is_chaotic(pair: Pair, classes: int, steps: int, noise: float) -> bool:
    """Whether PyTorch parts from itself in these steps once its images are changed by the relative amount `noise`.

    BatchNorm over a handful of values does this, and so does a run that diverges. Then no two libraries can agree.
    """
    labels = _labels(pair, classes, steps)
    (_, plain), (_, nudged) = (_train_torch(pair, labels, SGD, size) for size in (0, noise))
    return relative_error(np.array(nudged), np.array(plain)) > max(pair.bounds.trajectory / 100, 100 * noise)


def _labels(pair: Pair, classes: int, steps: int) -> np.ndarray:
    return np.random.default_rng(0).integers(classes, size=(steps, len(pair.images)))


def _train_torch(
    pair: Pair, labels: np.ndarray, optimizers: Optimizers, noise: float = 0.0
) -> tuple[torch.nn.Module, list[float]]:
    module, images = pair.torch_side(np.float64, train=True)
    images *= torch.from_numpy(1 + noise * np.random.default_rng(0).normal(size=images.shape))
    optimizer = optimizers.in_torch(module.parameters(), RATE)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(labels))
    losses = []
    with torch.enable_grad():
        for batch in labels:
            optimizer.zero_grad()
            logits = logits_of(module(images.clone()), torch.Tensor)
            loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch))
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
    return module, losses
