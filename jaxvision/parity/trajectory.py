"""Training both sides of a pair with the same optimiser: jaxvision's own step against `torch.optim`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch

from jaxvision.parity.pair import Pair
from jaxvision.parity.report import Trajectory, relative_error
from jaxvision.training.state import TrainState
from jaxvision.training.step import make_train_step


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


def follow(pair: Pair, classes: int, optimizers: Optimizers = SGD, steps: int = 20, rate: float = 1e-3) -> Trajectory:
    """Takes `steps` steps in float64 while the rate falls along a cosine. Labels change at every step."""
    labels = np.random.default_rng(0).integers(classes, size=(steps, len(pair.images)))

    module, images = pair.torch_side(np.float64, train=True)
    their_optimizer = optimizers.in_torch(module.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(their_optimizer, steps)
    their_losses = []
    with torch.enable_grad():
        for batch in labels:
            their_optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(module(images.clone()), torch.from_numpy(batch))
            loss.backward()
            their_optimizer.step()
            scheduler.step()
            their_losses.append(loss.item())

    with jax.enable_x64(True):
        variables, inputs = pair.flax_side(np.float64)
        cosine = optax.cosine_decay_schedule(rate, steps)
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
