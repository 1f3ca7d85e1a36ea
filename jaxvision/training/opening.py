"""What may come before a run's first step: an exact fit of its head, and a trial of how many steps fit its time."""

import logging
import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvision.classifier import forward_function
from jaxvision.errors import InputError
from jaxvision.training.backbones import FIT_IMAGES
from jaxvision.training.evaluation import outputs, sweep_once
from jaxvision.training.freezing import After
from jaxvision.training.head import fit_head
from jaxvision.training.inputs import Inputs, feeding
from jaxvision.training.measuring import Clock, agreed
from jaxvision.training.optimizers import restart_average
from jaxvision.training.plan import Plan
from jaxvision.training.progression import Run, RunState, score, take_steps, validation

log = logging.getLogger(__name__)
MOST_FITTED = 50_000_000  # numbers in the features or in the targets
MOST_EPOCHS = {True: 30, False: 10_000}  # by whether the weights are pretrained; more would gain nothing
LEAST_STEPS = 10
SAVED_BYTES = 3e8  # a second


def with_fitted_head(run: Run, state: RunState, inputs: Inputs) -> RunState:
    """The state after the fit, which counts as an epoch of no steps. Its loss and accuracy are leave-one-out."""
    plan, start = run.plan, time.perf_counter()
    train, classes = plan.data.split("train"), len(plan.data.class_names)
    most = MOST_FITTED // max(state.train.params["head"]["kernel"].shape)
    most = min(most, max(FIT_IMAGES, 10 * classes)) if plan.steps and not inputs.cut else most
    chosen = replace(train, rows=np.arange(len(train))).by_turns(most)
    if inputs.cut:
        features = partial(After(plan.model, inputs.cut).apply, method="features")
        rows = inputs.splits["train"][chosen.rows]
    else:
        features = forward_function(plan.model, "features", plan.preprocess)  # type: ignore[assignment]
        rows = train.select(chosen.rows).images(plan.preprocess)  # type: ignore[assignment]
    found = sweep_once(outputs(features), run.devices, state.variables, rows, chosen.labels, plan.preprocess.size)
    head = fit_head(found, chosen.labels, classes, plan.class_weights)

    fitted = run.devices.put({"kernel": np.float32(head.kernel), "bias": np.float32(head.bias)})
    params = {**state.train.params, "head": fitted}
    state = replace(
        state, train=state.train.replace(params=params, opt_state=restart_average(state.train.opt_state, params))
    )
    accuracy, seconds = float(np.mean(head.logits.argmax(1) == chosen.labels)), time.perf_counter() - start
    log.info("Fitted the head to %d images. Leaving each out in turn, %.2f%% are right.", len(rows), 100 * accuracy)
    scores, validated = validation(run, state)
    row = {"loss": float(head.losses.mean()), "accuracy": accuracy, **validated}
    return replace(state, journal=state.journal.with_fit(row, len(rows), seconds), best_scores=scores)


def within_time(run: Run, state: RunState, inputs: Inputs, clock: Clock) -> Plan:
    """The plan with as many steps as end on time."""
    plan, config, held_out = run.plan, run.plan.config, {name: len(rows) for name, rows in run.held_out.items()}
    pace = _pace(run, state, inputs)
    scoring = pace / config.batch_size / 3  # an image
    if "val" in held_out:
        sweep: Any = run.programs.score
        if sweep.pace is None:  # unless the head was fitted, and then scored
            score(run, "val", state.variables)
        scoring = agreed(sweep.pace)
    saving = sum(x.nbytes for x in jax.tree.leaves(state.train)) / SAVED_BYTES
    each_epoch = scoring * held_out.get("val", 0) + saving / 3
    others = clock.seconds + scoring * held_out.get("test", 0) + 2 * saving + each_epoch + 1 + config.plots
    steps = int((config.time - others) / (pace + each_epoch / plan.epoch_steps))
    if steps < (least := LEAST_STEPS * config.accumulate) and not config.fit_head:
        needed = math.ceil(1.1 * (others + least * pace))
        raise InputError(f"This run does not fit in {config.time:g} s here. Pass --time {needed} or more.")
    if steps > (most := MOST_EPOCHS[bool(config.weights or plan.from_classifier)] * plan.epoch_steps):
        log.info("It will end early, since more passes over these images would gain nothing.")
    steps = min(steps, most) if steps >= least else 0
    config = replace(config, epochs=math.ceil(steps / plan.epoch_steps), max_steps=steps)
    return replace(plan, config=config, is_untimed=False)


def _pace(run: Run, state: RunState, inputs: Inputs) -> float:
    """The seconds that a step takes, measured on a copy of the state for about a fiftieth of the run's time."""
    with feeding(inputs, run.plan, run.devices, 0) as batches:
        trial = replace(run, batches=batches)
        train, _ = take_steps(trial, jax.tree.map(jnp.copy, state.train), 0, 1)
        for count in (2**power for power in range(1, 12)):
            start = time.monotonic()
            train, _ = take_steps(trial, train, count - 1, count)
            if (seconds := agreed(time.monotonic() - start)) > min(0.01 * run.plan.config.time, 10):
                break
    return seconds / count
