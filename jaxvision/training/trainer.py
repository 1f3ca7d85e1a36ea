"""The compiled side of a run: its state, its data on the devices, and the programs that advance and score it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxvision import backend
from jaxvision.backend import check_memory, compile_aside, fits_on_device, return_freed_memory
from jaxvision.classifier import forward_function
from jaxvision.data.augment import canvas, make_transform
from jaxvision.data.batches import stream_batches, take_batch
from jaxvision.data.settings import Augment
from jaxvision.errors import InputError
from jaxvision.models.modes import mode
from jaxvision.models.network import Network
from jaxvision.models.stages import Variables, stage_shapes
from jaxvision.training.devices import Devices
from jaxvision.training.evaluation import Sweep, judge
from jaxvision.training.freezing import After, divide, up_to
from jaxvision.training.losses import cross_entropy
from jaxvision.training.optimizers import averaged, make_optimizer, rate_of, with_rate
from jaxvision.training.plan import Plan
from jaxvision.training.scores import Scores
from jaxvision.training.state import TrainState
from jaxvision.training.step import make_train_step

log = logging.getLogger(__name__)

TRACE = 4096  # steps whose loss, accuracy and rate the device remembers, and so the most between two read-backs
NEEDED_LATER = ("orbax.checkpoint", "tensorboard.summary.writer.record_writer")
Carry = tuple[TrainState, Float[Array, "steps 3"]]


class Trainer:
    """Call `start` with pretrained weights, a restored state or neither; then `advance` and `score`."""

    state: TrainState

    def __init__(self, plan: Plan, devices: Devices) -> None:
        config, preprocess = plan.config, plan.preprocess
        self.plan, self.devices, self.stages = plan, devices, divide(plan.model, config)
        self.optimizer = make_optimizer(config, plan.steps, plan.epoch_steps, stage_rates=self.stages.rates)
        self.model = plan.model
        if isinstance(self.model, Network):
            running = {"dtype": jnp.dtype(config.dtype), "remat": config.remat, "frozen": self.stages.frozen}
            self.model = self.model.clone(**running, fast=config.options.get("fast", True))
        self.transform = make_transform(config.augment, plan.transport, len(plan.data.class_names))
        # Decoding every split now finds a broken file before any time is spent on training.
        self.inputs: dict[str, Any] = {
            name: split.images(canvas(config.augment, plan.transport) if name == "train" else preprocess)
            for name, split in plan.data.splits.items()
        }
        self.cut, size = self._cut(), self.inputs["train"].nbytes
        self.streams = not self.cut and (not fits_on_device(size) if config.stream is None else config.stream)
        self._batches: Iterator[Any] | None = None

    def shapes(self) -> PyTree:
        """The state, with nothing allocated."""
        return jax.eval_shape(self._create, None, np.uint32(0))

    def start(self, variables: Variables | None, restored: PyTree | None, step: int) -> None:
        """Compiles, then makes the state and places the data. `variables` are donated."""
        plan, config, devices, cut = self.plan, self.plan.config, self.devices, self.cut
        self.seed = devices.put(np.uint32(config.seed))  # an argument, so that every seed shares one compilation
        self.trace = devices.put(np.zeros((TRACE, 3), np.float32))
        # On one device, and copied to the others afterwards: XLA cannot partition the Philox generator.
        create = jax.jit(self._create, donate_argnums=0).trace(variables, np.uint32(config.seed))
        self.state = devices.like_each(create.out_info)
        if restored is None:
            options = backend.setup_options(self.state.size)
            creating = compile_aside(create.lower(), options)

        stepping = compile_aside(self.lower_step(self.state))
        forward = forward_function(plan.model, "__call__", plan.preprocess)
        if others := [name for name in self.inputs if name != "train"]:
            scoring = judge(After(plan.model, cut).apply if cut else forward)
            self.sweep = self._sweep(scoring, [len(self.inputs[name]) for name in others], *self._row(others[0]))
        for name in NEEDED_LATER + ("matplotlib.figure",) * config.plots:
            import_module(name)  # while XLA compiles, which leaves Python idle

        self.program = stepping.result()
        check_memory(self.program)
        self.state = devices.put(creating.result()(variables, np.uint32(config.seed)) if restored is None else restored)
        if cut:
            self._cache_features(cut)
        images, labels = self.inputs.pop("train"), plan.data.split("train").labels
        if self.streams:
            hosts = {"process_index": jax.process_index(), "process_count": jax.process_count()}
            span = {"start": step, "stop": plan.steps}
            self._batches = stream_batches(
                images, labels, seed=config.seed, batch_size=config.batch_size, **span, **hosts
            )
        else:
            self.data = devices.put((np.asarray(images), labels))
        return_freed_memory()

    def lower_step(self, state: PyTree) -> jax.stages.Lowered:
        """The program that `advance` runs, for a state of these shapes. Nothing is placed on a device."""
        devices, (row, dtype) = self.devices, self._row("train")
        weights = state.size
        self.loops = not self.streams and backend.loops_on_device(
            weights, getattr(self.model, "fast", False) and isinstance(self.model, Network)
        )
        count = self.plan.config.batch_size if self.streams else len(self.inputs["train"])
        sharding = devices.split if self.streams else None
        data = devices.like((count, *row), dtype, sharding), devices.like((count,), np.int32, sharding)
        carry, seed = (state, devices.like((TRACE, 3), np.float32)), devices.like((), np.uint32)
        dispatch = backend.jit(self._dispatch(self.cut), donate_argnums=0, out_shardings=devices.replicated)
        return dispatch.lower(carry, data, seed, np.int32(1) if self.loops else None)

    def advance(self, step: int, count: int) -> list[list[float]]:
        """Takes `count` steps from `step`, and only then reads back the loss, accuracy and rate of each."""
        carry = self.state, self.trace
        if self.loops:
            carry = self.program(carry, self.data, self.seed, np.int32(count))
        else:
            for _ in range(count):
                carry = self.program(carry, self._next_batch() if self.streams else self.data, self.seed, None)
        self.state, self.trace = carry
        return np.asarray(self.trace)[np.arange(step, step + count) % TRACE].tolist()

    @property
    def variables(self) -> Variables:
        """The weights to validate and save: their moving average, if there is one."""
        return self.state.replace(params=averaged(self.state.opt_state, self.state.params)).variables

    def score(self, name: str, variables: Variables) -> Scores:
        labels = self.plan.data.split(name).labels
        return Scores(name, self.plan.data.class_names, labels, *self.sweep(variables, self.inputs[name], labels))

    def set_rate(self, rate: float) -> None:
        self.state = self.state.replace(opt_state=with_rate(self.state.opt_state, self.devices.put(np.float32(rate))))

    def set_weights(self, variables: Variables) -> None:
        params = {name: variables["params"][name] for name in self.state.params}
        collections = {name: variables[name] for name in self.state.collections}
        self.state = self.state.replace(params=self.devices.put(params), collections=self.devices.put(collections))

    def close(self) -> None:
        """Stops the threads that read ahead."""
        if self._batches is not None:
            self._batches.close()  # type: ignore[attr-defined]

    def _create(self, variables: Variables | None, seed: Array) -> TrainState:
        preprocess, model, classes = self.plan.preprocess, self.plan.model, len(self.plan.data.class_names)
        blank = jnp.zeros((1, preprocess.size, preprocess.size, preprocess.channels))
        if variables is None:
            key = jax.random.key(seed, impl="philox4x32")  # it compiles three times faster than the default
            variables = model.init(key, blank, **mode(model, train=False))
        if not isinstance(model, Network):
            shape = jnp.shape(jax.eval_shape(forward_function(model, "__call__", None), variables, blank))
            if shape != (1, classes):
                raise InputError(
                    f"{type(model).__name__} gives an output of shape {list(shape)} for one image, "
                    f"but {self.plan.data.name} has {classes} classes. It must return logits, [batch, {classes}]."
                )
        return TrainState.create(variables, self.optimizer, jax.random.PRNGKey(seed), frozen=self.stages.frozen)

    def _dispatch(self, cut: str | None) -> Callable[..., Carry]:
        config, labels = self.plan.config, self.plan.data.split("train").labels
        weights = None if config.class_weights == "equal" else config.class_weights
        if weights == "balanced":
            counts = np.bincount(labels, minlength=len(self.plan.data.class_names))
            weights = np.where(counts, len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1), 0)
        loss = partial(cross_entropy, smoothing=config.label_smoothing, class_weights=weights)
        model: Any
        model, transform = (After(self.model, cut), None) if cut else (self.model, self.transform)
        step = make_train_step(model, self.optimizer, loss=loss, transform=transform)

        def dispatch(carry: Carry, data: Any, seed: Array, count: Array | None) -> Carry:
            def one(_: Any, carry: Carry) -> Carry:
                state, trace = carry
                batch = data if self.streams else take_batch(*data, seed, state.step, config.batch_size)  # type: ignore[call-arg]
                new, metrics = step(state, *self.devices.share(batch))
                row = jnp.array([metrics["loss"], metrics["accuracy"], rate_of(new.opt_state)], trace.dtype)
                return new, trace.at[state.step % TRACE].set(row)

            # The count is an argument, so a short last stretch needs no program of its own.
            return one(0, carry) if count is None else jax.lax.fori_loop(0, count, one, carry)

        return dispatch

    def _cut(self) -> str | None:
        """The stage whose output is computed once: without augmentation, frozen stages repeat it in every epoch."""
        plan, cut = self.plan, self.stages.cut
        if cut is None or plan.config.augment != Augment() or plan.steps < plan.epoch_steps:
            return None
        images = sum(map(len, self.inputs.values()))
        return cut if fits_on_device(4 * stage_shapes(plan.model)[cut].size * images) else None

    def _row(self, split: str) -> tuple[tuple[int, ...], Any]:
        """The shape and dtype of one example, as the programs get it."""
        if self.cut:
            return stage_shapes(self.plan.model)[self.cut].shape[1:], np.float32
        return self.inputs[split].shape[1:], np.uint8

    def _cache_features(self, cut: str) -> None:
        plan, kinds = self.plan, dict.fromkeys(self.inputs, self.plan.preprocess) | {"train": self.plan.transport}
        log.info("Computing the output of %s once, for %d images.", cut, sum(map(len, self.inputs.values())))
        for preprocess in dict.fromkeys(kinds.values()):
            names = [name for name in kinds if kinds[name] == preprocess]
            front = up_to(cut, forward_function(plan.model, "__call__", preprocess))
            counts, row = [len(self.inputs[name]) for name in names], self.inputs[names[0]].shape[1:]
            sweep = self._sweep(lambda v, x, _, front=front: front(v, x), counts, row, np.uint8)
            for name in names:
                self.inputs[name] = sweep(self.variables, self.inputs[name], plan.data.split(name).labels)

    def _sweep(self, function: Callable[..., PyTree], counts: Iterable[int], row: tuple[int, ...], dtype: Any) -> Sweep:
        return Sweep(function, self.devices, self.variables, counts, row, dtype, self.plan.preprocess.size)

    def _next_batch(self) -> Any:
        place = partial(jax.make_array_from_process_local_data, self.devices.split)
        return tuple(map(place, next(self._batches)))  # type: ignore[arg-type]
