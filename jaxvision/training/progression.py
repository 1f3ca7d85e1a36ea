"""Training as a function from one state to the next. Nothing here writes a file or prints."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxvision.data.cache import Rows
from jaxvision.models.stages import Variables
from jaxvision.store.journal import Journal, Row
from jaxvision.training import programs
from jaxvision.training.devices import Devices
from jaxvision.training.optimizers import averaged, with_rate
from jaxvision.training.plan import Plan
from jaxvision.training.schedules import plateau_rate
from jaxvision.training.scores import Scores
from jaxvision.training.state import TrainState

CURVE_POINTS = 200


@dataclass(frozen=True)
class Run:
    """What stays the same from the first step to the last."""

    plan: Plan
    devices: Devices
    programs: programs.Programs
    batches: Iterator[Any]  # the data for each call of the training program
    held_out: Mapping[str, Rows]
    saved_weights: Callable[[], Variables]  # those of the best epoch, which only the disk holds


@dataclass(frozen=True)
class RunState:
    """All that changes. `advance` uses up `train`, so only the state that it returns stays readable."""

    train: TrainState
    journal: Journal
    best_scores: Scores | None = None  # on validation, unless the best epoch came before a resume
    loss: float = math.nan  # the mean over the latest steps, and
    pace: float = math.nan  # the seconds that each took

    @property
    def variables(self) -> Variables:
        """The weights to validate and save: their moving average, if there is one."""
        return self.train.replace(params=averaged(self.train.opt_state, self.train.params)).variables


def advance(run: Run, state: RunState, most: int) -> RunState:
    """Takes up to `most` steps, and validates if they end an epoch. Only timings depend on how a run is divided."""
    plan, step, start = run.plan, state.journal.step, time.perf_counter()
    end = min(plan.steps, (step // plan.epoch_steps + 1) * plan.epoch_steps)
    count = min(most, programs.TRACE, end - step)
    train, rows = take_steps(run, state.train, step, count)
    seconds = time.perf_counter() - start
    for number, (loss, _, _) in enumerate(rows, step):
        _require_finite("loss", loss, number)
    journal = state.journal.with_steps(rows, seconds, math.ceil(plan.steps / CURVE_POINTS))
    state = RunState(train, journal, state.best_scores, sum(row[0] for row in rows) / count, seconds / count)
    return _after_plateau(run, _validated(run, state, rows[-1][2])) if journal.step == end else state


def take_steps(run: Run, train: TrainState, step: int, count: int) -> tuple[TrainState, list[list[float]]]:
    """Takes `count` steps from `step`, and only then reads back the loss, accuracy and rate of each."""
    assert run.programs.steps is not None
    program, size = run.programs.steps.result(), programs.TRACE
    numbers = np.uint32(run.plan.config.seed), np.float32(run.plan.steps), np.zeros((size, 3), np.float32)
    seed, total, trace = run.devices.put(numbers)
    for repeats in [np.int32(count)] if run.programs.loops else [None] * count:
        train, trace = program((train, trace), next(run.batches), seed, total, repeats)
    return train, np.asarray(trace)[np.arange(step, step + count) % size].tolist()


def score(run: Run, split: str, variables: Variables) -> Scores:
    assert run.programs.score is not None
    labels = run.plan.data.split(split).labels
    return Scores(split, run.plan.data.class_names, labels, *run.programs.score(variables, run.held_out[split], labels))


def is_over(plan: Plan, journal: Journal) -> bool:
    patience = plan.config.early_stop
    stalled = patience and journal.epochs and len(journal.epochs) - plan.best_epoch(journal) >= patience
    return journal.step >= plan.steps or bool(stalled)


def best_variables(run: Run, state: RunState) -> Variables:
    latest = run.plan.best_epoch(state.journal) == len(state.journal.epochs)
    return state.variables if latest else run.saved_weights()


def cut_rate(plan: Plan, journal: Journal) -> float | None:
    """The new rate, if the plateau schedule cuts it after the latest epoch."""
    config = plan.config
    if config.schedule != "plateau":
        return None
    losses = [epoch["val_loss"] for epoch in journal.epochs]
    before, now = (
        plateau_rate(config.learning_rate, seen, config.rate_factor, config.patience) for seen in (losses[:-1], losses)
    )
    return now if now < before else None


def validation(run: Run, state: RunState) -> tuple[Scores | None, Row]:
    """The scores on the validation split, if there is one, and their part of an epoch's row."""
    scores = score(run, "val", state.variables) if "val" in run.held_out else None
    row: Row = {"val_loss": scores.loss, "val_accuracy": scores.accuracy} if scores else {}
    _require_finite("validation loss", row.get("val_loss", 0), state.journal.step)
    return scores, row


def _validated(run: Run, state: RunState, rate: float) -> RunState:
    scores, row = validation(run, state)
    journal = state.journal.with_epoch(rate, run.plan.config.batch_size, row)
    is_best = run.plan.best_epoch(journal) == len(journal.epochs)
    return replace(state, journal=journal, best_scores=scores if is_best else state.best_scores)


def _after_plateau(run: Run, state: RunState) -> RunState:
    if (rate := cut_rate(run.plan, state.journal)) is None:
        return state
    train = state.train.replace(opt_state=with_rate(state.train.opt_state, run.devices.put(np.float32(rate))))
    if run.plan.config.reload_best and run.plan.best_epoch(state.journal) != len(state.journal.epochs):
        best = run.saved_weights()
        params = {name: best["params"][name] for name in train.params}
        train = train.replace(params=params, collections={name: best[name] for name in train.collections})
    return replace(state, train=train)


def _require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise FloatingPointError(f"after step {step}: the {what} became {value}, which is not finite")
