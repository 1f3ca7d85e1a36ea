"""The three programs that a plan compiles to: the first state, some steps, and the scores of a split."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from jaxvision import backend
from jaxvision.classifier import forward_function, identity
from jaxvision.data.augment import make_transform
from jaxvision.data.batches import take_batch
from jaxvision.errors import InputError
from jaxvision.layers import init
from jaxvision.models.modes import mode
from jaxvision.models.network import Network
from jaxvision.models.stages import Variables
from jaxvision.traces import kept
from jaxvision.training.devices import Devices
from jaxvision.training.evaluation import Sweep, judge
from jaxvision.training.freezing import After
from jaxvision.training.inputs import Inputs
from jaxvision.training.losses import cross_entropy
from jaxvision.training.optimizers import rate_of
from jaxvision.training.plan import Plan
from jaxvision.training.state import TrainState
from jaxvision.training.step import make_train_step

TRACE = 4096  # steps whose loss, accuracy and rate the device remembers, and so the most between two read-backs
Carry = tuple[TrainState, Float[Array, "steps 3"]]


@dataclass(frozen=True)
class Programs:
    """They compile side by side, in other threads."""

    create: Future[jax.stages.Compiled] | None  # `first_state`; a resumed run needs none
    steps: Future[jax.stages.Compiled] | None  # `take_steps`; a run that only fits its head needs none
    loops: bool  # whether one call of `steps` takes many
    score: Sweep | None


def compile_programs(
    plan: Plan, inputs: Inputs, devices: Devices, variables: Variables | None, resumed: bool
) -> Programs:
    """`variables` are the weights to start from, of which only the shapes are read."""
    # On one device, and copied to the others afterwards: XLA cannot partition the Philox generator.
    traced = jax.jit(partial(first_state, plan), donate_argnums=0).trace(variables, np.uint32(plan.config.seed))
    state = devices.like_each(traced.out_info)
    options = backend.setup_options(state.size)
    create = None if resumed else backend.compile_aside(traced.lower(), options)
    steps = backend.compile_aside(lower_steps(plan, inputs, devices, state)) if plan.steps else None
    score = None
    if others := [name for name in inputs.splits if name != "train"]:
        forward = (
            After(plan.model, inputs.cut).apply
            if inputs.cut
            else forward_function(plan.model, "__call__", plan.preprocess)
        )
        forward = kept(forward, identity(plan.model, plan.preprocess), "after", inputs.cut)
        counts = [len(inputs.splits[name]) for name in others]
        score = Sweep(
            judge(forward), devices, state.variables, counts, *inputs.row(plan, others[0]), plan.preprocess.size
        )
    return Programs(create, steps, _loops(plan, inputs, state), score)


def first_state(plan: Plan, variables: Variables | None, seed: Array) -> TrainState:
    """From these weights, or else from random ones. The seed is an argument, so that all seeds share one program."""
    preprocess, model, classes = plan.preprocess, plan.model, len(plan.data.class_names)
    blank = jnp.zeros((1, preprocess.size, preprocess.size, preprocess.channels))

    def draw(seed: Array, blank: Array) -> Variables:
        return model.init(init.key(seed), blank, **mode(model, train=False))

    if variables is None:
        variables = kept(draw, identity(model, None), "draw")(seed, blank)
    if not isinstance(model, Network):
        shape = jnp.shape(jax.eval_shape(forward_function(model, "__call__", None), variables, blank))
        if shape != (1, classes):
            raise InputError(
                f"{type(model).__name__} gives an output of shape {list(shape)} for one image, "
                f"but {plan.data.name} has {classes} classes. It must return logits, [batch, {classes}]."
            )
    return TrainState.create(variables, plan.optimizer(), jax.random.PRNGKey(seed), frozen=plan.stages.still)


def state_shapes(plan: Plan) -> TrainState:
    """The state, with nothing allocated."""
    return jax.eval_shape(partial(first_state, plan), None, np.uint32(0))


def lower_steps(plan: Plan, inputs: Inputs, devices: Devices, state: PyTree) -> jax.stages.Lowered:
    """The training program, for a state of these shapes. Nothing is placed on a device."""
    batch_size = plan.config.batch_size

    def leaves_after(carry: Carry, data: Any, seed: Array, total: Array, count: Array | None) -> list[Array]:
        step = _make_step(plan, inputs.cut, plan.optimizer(total))

        def one(_: Any, carry: Carry) -> Carry:
            state, trace = carry
            batch = data if inputs.streams else take_batch(data[0], data[1], seed, state.step, batch_size)
            new, metrics = step(state, *devices.share(batch))
            row = jnp.array([metrics["loss"], metrics["accuracy"], rate_of(new.opt_state)], trace.dtype)
            return new, trace.at[state.step % TRACE].set(row)

        # The count is an argument, so a short last stretch needs no program of its own.
        return jax.tree.leaves(one(0, carry) if count is None else jax.lax.fori_loop(0, count, one, carry))

    def take_steps(carry: Carry, *others: Any) -> Carry:
        leaves = kept(leaves_after, plan.identity, "steps", inputs.cut, inputs.streams)(carry, *others)
        return jax.tree.unflatten(jax.tree.structure(carry), leaves)

    row, dtype = inputs.row(plan, "train")
    count, sharding = (batch_size, devices.split) if inputs.streams else (len(inputs.splits["train"]), None)
    data = devices.like((count, *row), dtype, sharding), devices.like((count,), np.int32, sharding)
    carry, seed = (state, devices.like((TRACE, 3), np.float32)), devices.like((), np.uint32)
    program = backend.jit(
        take_steps, single_rows=not _is_lowered(plan), donate_argnums=0, out_shardings=devices.replicated
    )
    return program.lower(
        carry, data, seed, devices.like((), np.float32), np.int32(1) if _loops(plan, inputs, state) else None
    )


def _make_step(plan: Plan, cut: str | None, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    config, classes = plan.config, len(plan.data.class_names)
    loss = partial(cross_entropy, smoothing=config.label_smoothing, class_weights=plan.class_weights)
    if cut:
        return make_train_step(After(_as_trained(plan), cut), optimizer, loss=loss)  # type: ignore[arg-type]
    transform = make_transform(config.augment, plan.transport, classes)
    return make_train_step(_as_trained(plan), optimizer, loss=loss, transform=transform)


def _as_trained(plan: Plan) -> Any:
    """The model with the run's precision and frozen stages. Validation uses it as it is saved."""
    config, model = plan.config, plan.model
    if not isinstance(model, Network):
        return model
    running = {"dtype": jnp.dtype(config.dtype), "remat": config.remat, "frozen": plan.stages.frozen}
    return model.clone(**running, fast=config.options.get("fast", True))


def _is_lowered(plan: Plan) -> bool:
    return isinstance(plan.model, Network) and _as_trained(plan).fast


def _loops(plan: Plan, inputs: Inputs, state: PyTree) -> bool:
    return not inputs.streams and backend.loops_on_device(state.size, _is_lowered(plan))
