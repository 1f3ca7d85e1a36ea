"""Learning-rate schedules with PyTorch's meaning. Past its last step, each stays at its last value."""

import math
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike


def warmup_cosine(peak: float, steps: int, warmup: int) -> optax.Schedule:
    """A straight rise that reaches `peak` at step `warmup`, then half a cosine down to zero at step `steps`.

    This is `LinearLR(start_factor=1 / (warmup + 1))`, then `CosineAnnealingLR`: no step is wasted at rate zero.
    """
    warmup = min(warmup, steps - 1)
    return _on_floats(optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps))


def one_cycle(peak: float, steps: int, rise: float = 0.3) -> optax.Schedule:
    """`OneCycleLR(pct_start=rise)`. optax's namesake peaks a step later and stops a step short of the floor."""
    return _cycle(peak / 25, peak, peak / 25e4, steps, rise)


def one_cycle_momentum(steps: int, rise: float = 0.3) -> optax.Schedule:
    """The momentum, or Adam's first beta, that `OneCycleLR` moves against the rate."""
    return _cycle(0.95, 0.85, 0.95, steps, rise)


def _cycle(start: float, turn: float, end: float, steps: int, rise: float) -> optax.Schedule:
    steps = max(steps, 2)  # PyTorch would take a lone step at the final rate
    top = rise * steps - 1

    def ease(a: float, b: float, done: Array, length: float) -> Array:
        return b + (a - b) / 2 * (1 + jnp.cos(jnp.pi * jnp.clip(done / (length or 1), 0, 1)))

    def schedule(step: Array) -> Array:
        return jnp.where(step < top, ease(start, turn, step, top), ease(turn, end, step - top, steps - 1 - top))

    return _on_floats(schedule)


def step_decay(rate: float, every: int, factor: float) -> optax.Schedule:
    """`StepLR(step_size=every, gamma=factor)`."""
    return _on_floats(optax.exponential_decay(rate, every, factor, staircase=True))


def _on_floats(schedule: Callable[[Array], ArrayLike]) -> optax.Schedule:
    """Dividing an int32 count gives float32 even where the weights are float64."""
    return lambda count: schedule(jnp.asarray(count, float))


def plateau_rate(rate: float, losses: Iterable[float], factor: float, patience: int) -> float:
    """The rate after `ReduceLROnPlateau(factor=factor, patience=patience)` has seen one loss per epoch.

    It is a function of the history, so a resumed run needs no state for it. optax's rule cuts an epoch sooner.
    """
    best, waited = math.inf, 0
    for loss in losses:
        best, waited = (loss, 0) if loss < best * (1 - 1e-4) else (best, waited + 1)
        if waited > patience:
            waited = 0
            if rate * (1 - factor) > 1e-8:
                rate *= factor
    return rate
