"""Every optimiser and schedule that PyTorch has, step for step against `torch.optim`, in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from jaxvision.training import optimizers, schedules
from jaxvision.training.config import TrainConfig
from jaxvision.training.defaults import GENERAL

STEPS, EPOCH = 20, 3
BOUND = 1e-7
SHAPES = {("fc1", "kernel"): (6, 9), ("fc1", "bias"): (9,), ("fc2", "kernel"): (9, 5), ("head", "kernel"): (5, 3)}
RANDOM = np.random.default_rng(0)
START = {name: RANDOM.normal(size=shape) for name, shape in SHAPES.items()}
INPUTS, TARGETS = RANDOM.normal(size=(3 * STEPS, 16, 6)), RANDOM.normal(size=(3 * STEPS, 16, 3))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def objective(p, x, y, tanh):
    hidden = tanh(tanh(x @ p["fc1", "kernel"] + p["fc1", "bias"]) @ p["fc2", "kernel"])
    return ((hidden @ p["head", "kernel"] - y) ** 2).mean()


def settings(**changes):
    return TrainConfig(**{"learning_rate": 0.03, "weight_decay": 0.1, "schedule": "constant", **changes}).over(GENERAL)


def flat(tree):
    return {(stage, name): leaf for stage in tree for name, leaf in tree[stage].items()}


def ours(config, stage_rates=None, cuts=()):
    """The weights, their moving average and each step's rate."""
    batches = STEPS * config.accumulate
    optimizer = optimizers.make_optimizer(config, batches, EPOCH * config.accumulate, stage_rates=stage_rates)
    params = {stage: {name: START[s, name] for s, name in START if s == stage} for stage, _ in START}

    @jax.jit
    def step(params, state, x, y):
        grads = jax.grad(lambda p: objective(flat(p), x, y, jnp.tanh))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state, rates = jax.jit(optimizer.init)(params), []
    for index in range(batches):
        if index in cuts:
            state = optimizers.with_rate(state, np.asarray(optimizers.rate_of(state)) * 0.5)
        params, state = step(params, state, INPUTS[index], TARGETS[index])
        rates.append(float(optimizers.rate_of(state)))
    return flat(params), flat(optimizers.averaged(state, params)), rates[config.accumulate - 1 :: config.accumulate]


def theirs(config, stage_rates=None, cuts=()):
    """The weights after each step, and each step's rate."""
    params = {name: torch.tensor(value, requires_grad=True) for name, value in START.items()}
    groups = [
        {
            "params": [params[stage, name]],
            "lr": config.learning_rate * (stage_rates or {}).get(stage, 1) * {"bias": config.vector_rate}.get(name, 1),
            "weight_decay": config.weight_decay if name == "kernel" or config.decay_all else 0,
        }
        for stage, name in params
    ]
    betas = config.momentum, config.beta2
    parts = {
        "sgd": lambda: [torch.optim.SGD(groups, momentum=config.momentum, nesterov=config.nesterov)],
        "adam": lambda: [torch.optim.Adam(groups, betas=betas)],
        "adamw": lambda: [torch.optim.AdamW(groups, betas=betas)],
        "muon": lambda: [
            torch.optim.Muon(groups[::2], momentum=config.momentum, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(groups[1::2], betas=betas),
        ],
    }[config.optimizer]()
    schedulers = [scheduler(config, optimizer) for optimizer in parts]
    history, rates = [], []
    for index in range(STEPS * config.accumulate):
        for group in groups if index in cuts else ():
            group["lr"] *= 0.5
        x, y = torch.tensor(INPUTS[index]), torch.tensor(TARGETS[index])
        (objective(params, x, y, torch.tanh) / config.accumulate).backward()
        if (index + 1) % config.accumulate == 0:
            if config.clip:
                assert torch.nn.utils.clip_grad_norm_(params.values(), config.clip) > config.clip or index
            rates.append(groups[-1]["lr"])
            for optimizer, schedule in zip(parts, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            history.append({name: value.detach().numpy().copy() for name, value in params.items()})
    return history, rates


def scheduler(config, optimizer):
    if config.schedule == "one-cycle":
        return lr_scheduler.OneCycleLR(optimizer, config.learning_rate, STEPS, pct_start=config.warmup)
    if config.schedule == "cosine":
        warmup = round(config.warmup * STEPS)
        if not warmup:
            return lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        rise = lr_scheduler.LinearLR(optimizer, 1 / (warmup + 1), total_iters=warmup)
        fall = lr_scheduler.CosineAnnealingLR(optimizer, STEPS - warmup)
        return lr_scheduler.SequentialLR(optimizer, [rise, fall], [warmup])
    factor = config.rate_factor if config.schedule == "step" else 1
    return lr_scheduler.StepLR(optimizer, config.step_epochs * EPOCH, factor)


def error(weights, reference):
    return max(
        np.abs(np.asarray(weights[name]) - value).max() / np.abs(value).max() for name, value in reference.items()
    )


def assert_same_path(config, **more):
    (weights, _, rates), (history, reference_rates) = ours(config, **more), theirs(config, **more)
    assert error(START, history[-1]) > 1e-2
    np.testing.assert_allclose(rates, reference_rates, rtol=BOUND)
    assert error(weights, history[-1]) < BOUND


@pytest.mark.parametrize("schedule", ["constant", "cosine", "one-cycle", "step"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_each_optimizer_under_each_schedule(optimizer, schedule):
    assert_same_path(settings(optimizer=optimizer, schedule=schedule, warmup=0.3, step_epochs=2, rate_factor=0.3))


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": "sgd", "nesterov": True, "schedule": "step", "step_epochs": 2},
        {"optimizer": "sgd", "momentum": 0},
        {"schedule": "cosine", "warmup": 0},
        {"schedule": "one-cycle", "warmup": 0.125},
        {"decay_all": True, "beta2": 0.95, "momentum": 0.8},
        {"optimizer": "sgd", "clip": 0.5},
        {"accumulate": 3, "schedule": "one-cycle", "clip": 0.5},
        {"accumulate": 2, "schedule": "step", "step_epochs": 2},
    ],
    ids=str,
)
def test_options(changes):
    assert_same_path(settings(**changes))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("stage_rates", [None, {"fc1": 0.25, "fc2": 0.5, "head": 1.0}])
def test_stage_and_vector_rates_are_parameter_groups(optimizer, stage_rates):
    assert_same_path(settings(optimizer=optimizer, vector_rate=3), stage_rates=stage_rates)


@pytest.mark.parametrize("changes", [{"optimizer": "sgd"}, {"optimizer": "adam"}, {"accumulate": 2}], ids=str)
def test_a_cut_between_epochs_reaches_the_weights(changes):
    assert_same_path(settings(schedule="plateau", **changes), cuts=(6, 12))


@pytest.mark.parametrize("shapes", [[(3, 2)], [(3,), (1,)], [(), (4,), (2, 2), (5,), (1, 2, 3)]], ids=str)
def test_clipping_counts_tensors_of_every_rank(shapes):
    grads = [np.random.default_rng(0).normal(size=shape).astype(np.float32) + 3 for shape in shapes]
    params = [torch.zeros(shape) for shape in shapes]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad)
    assert torch.nn.utils.clip_grad_norm_(params, 0.5) > 0.5
    for clipped, param in zip(optimizers.clip_by_norm(0.5).update(grads, ())[0], params, strict=True):
        np.testing.assert_allclose(clipped, param.grad, rtol=1e-6)


def test_muon(monkeypatch):
    """PyTorch orthogonalises in bfloat16, which would hide any small difference, so that cast is taken out."""
    monkeypatch.setattr(torch, "bfloat16", torch.float64)
    assert_same_path(settings(optimizer="muon", schedule="cosine"))


def test_the_average_weighs_each_step_by_its_age():
    config = settings(average=0.8, accumulate=2)
    (weights, mean, _), (history, _) = ours(config), theirs(config)
    shares = 0.8 ** np.arange(STEPS)[::-1]
    assert error(weights, history[-1]) < BOUND
    assert error(mean, {name: np.average([step[name] for step in history], 0, shares) for name in START}) < BOUND


@pytest.mark.parametrize("fault", [{"optimizer": "adam"}, {"decay_all": True}, {"warmup": 0.35}], ids=str)
def test_a_planted_fault_is_seen(fault):
    config = settings(optimizer="adamw", schedule="one-cycle", warmup=0.3)
    assert error(ours(replace(config, **fault))[0], theirs(config)[0][-1]) > 1e3 * BOUND


@given(
    losses=st.lists(st.sampled_from([1.0, 0.99995, 0.9, 0.5, 2.0, 0.0]), max_size=40),
    patience=st.integers(0, 3),
    factor=st.sampled_from([0.5, 0.1, 1e-3]),
)
def test_plateau(losses, patience, factor):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    reference = lr_scheduler.ReduceLROnPlateau(optimizer, factor=factor, patience=patience)
    for seen, loss in enumerate(losses, start=1):
        reference.step(loss)
        assert schedules.plateau_rate(0.1, losses[:seen], factor, patience) == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("steps", [1, 2, 3, 10])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.99])
def test_short_runs_train_and_the_rate_stays_down_afterwards(steps, share):
    for schedule in schedules.warmup_cosine(1.0, steps, round(share * steps)), schedules.one_cycle(1.0, steps, share):
        rates = np.asarray(jax.jit(jax.vmap(schedule))(np.arange(30)))
        assert (rates[:steps] > 0).all() and 0.03 < rates.max() <= 1
        assert (rates[steps:] < 1e-5).all()
