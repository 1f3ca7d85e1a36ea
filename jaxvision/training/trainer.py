"""The compiled side of a run: its state, its data on the devices, and the programs that advance and score it."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxvision.classifier import forward_function
from jaxvision.convert.saved import eval_mode
from jaxvision.data.augment import canvas, make_transform
from jaxvision.data.batches import fits_on_device, stream_batches, take_batch
from jaxvision.data.settings import Augment
from jaxvision.errors import InputError
from jaxvision.layers import backend
from jaxvision.models.network import Network
from jaxvision.models.stages import Variables, stage_shapes
from jaxvision.training.devices import Devices, check_memory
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
SMALL_MODEL = 10_000_000  # parameters; below this, a step is too short for Python to keep an accelerator busy
LOOPING_PLATFORMS = ("gpu", "tpu")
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
        self.transform: Any = make_transform(config.augment, preprocess, len(plan.data.class_names))
        # Decoding every split now finds a broken file before any time is spent on training.
        self.inputs: dict[str, Any] = {
            name: split.images(canvas(config.augment, preprocess) if name == "train" else preprocess)
            for name, split in plan.data.splits.items()
        }
        self._batches: Iterator[Any] | None = None

    def shapes(self) -> PyTree:
        """The state, with nothing allocated."""
        return jax.eval_shape(self._create, None, np.uint32(0))

    def start(self, variables: Variables | None = None, restored: PyTree | None = None, step: int = 0) -> None:
        """Makes the state, places the data and compiles. `variables` are donated."""
        config, devices, train = self.plan.config, self.devices, self.plan.data.split("train")
        self.seed = devices.put(np.uint32(config.seed))  # an argument, so that every seed shares one compilation
        if restored is None:
            create = backend.jit(self._create, donate_argnums=0, out_shardings=devices.replicated)
            self.state = create(devices.put(variables), self.seed)
        else:
            self.state = devices.put(restored)
        self.trace = devices.put(np.zeros((TRACE, 3), np.float32))

        forward, model = forward_function(self.plan.model, "__call__", self.plan.preprocess), self.model
        if self._cache_features(forward):
            model, self.transform = After(model, str(self.stages.cut)), None
            forward = After(self.plan.model, str(self.stages.cut)).apply
        others = [len(split) for name, split in self.plan.data.splits.items() if name != "train"]
        self.sweep = Sweep(judge(forward), devices, max(others, default=1), self.plan.preprocess.size)

        images = self.inputs.pop("train")
        self.streams = not fits_on_device(images.nbytes) if config.stream is None else config.stream
        if self.streams:
            hosts = {"process_index": jax.process_index(), "process_count": jax.process_count()}
            span = {"start": step, "stop": self.plan.steps}
            self._batches = stream_batches(
                images, train.labels, seed=config.seed, batch_size=config.batch_size, **span, **hosts
            )
            like = partial(jax.ShapeDtypeStruct, sharding=devices.split)
            data = like((config.batch_size, *images.shape[1:]), images[:1].dtype), like((config.batch_size,), np.int32)
        else:
            data = self.data = devices.put((np.asarray(images), train.labels))
        small = sum(leaf.size for leaf in jax.tree.leaves(self.state.params)) < SMALL_MODEL
        self.loops = small and not self.streams and devices.platform in LOOPING_PLATFORMS
        dispatch = backend.jit(self._dispatch(model), donate_argnums=0, out_shardings=devices.replicated)
        count = np.int32(1) if self.loops else None
        self.program = dispatch.lower((self.state, self.trace), data, self.seed, count).compile()
        check_memory(self.program, devices)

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
        init_key, key = jax.random.split(jax.random.PRNGKey(seed))
        preprocess, model, classes = self.plan.preprocess, self.plan.model, len(self.plan.data.class_names)
        if variables is None:
            blank = jnp.zeros((1, preprocess.size, preprocess.size, preprocess.channels))
            logits, variables = model.init_with_output(init_key, blank, **eval_mode(model))
            if jnp.shape(logits) != (1, classes):
                raise InputError(
                    f"{type(model).__name__} gives an output of shape {list(jnp.shape(logits))} for one image, "
                    f"but {self.plan.data.name} has {classes} classes. It must return logits, [batch, {classes}]."
                )
        return TrainState.create(variables, self.optimizer, key, frozen=self.stages.frozen)

    def _dispatch(self, model: Any) -> Callable[..., Carry]:
        config, labels = self.plan.config, self.plan.data.split("train").labels
        weights = None if config.class_weights == "equal" else config.class_weights
        if weights == "balanced":
            counts = np.bincount(labels, minlength=len(self.plan.data.class_names))
            weights = np.where(counts, len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1), 0)
        loss = partial(cross_entropy, smoothing=config.label_smoothing, class_weights=weights)
        step = make_train_step(model, self.optimizer, loss=loss, transform=self.transform)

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

    def _cache_features(self, forward: Callable[[Variables, Array], Array]) -> bool:
        """Without augmentation, frozen stages give the same output in every epoch. This computes it once."""
        plan, cut = self.plan, self.stages.cut
        if cut is None or plan.config.augment != Augment():
            return False
        counts = [len(split) for split in plan.data.splits.values()]
        seen_once = plan.steps < plan.epoch_steps
        if seen_once or not fits_on_device(4 * stage_shapes(plan.model)[cut].size * sum(counts)):
            return False
        log.info("Computing the output of %s once, for %d images.", cut, sum(counts))
        front = up_to(cut, forward)
        sweep = Sweep(lambda variables, x, _: front(variables, x), self.devices, max(counts), plan.preprocess.size)
        for name, split in plan.data.splits.items():
            self.inputs[name] = sweep(self.state.variables, self.inputs[name], split.labels)
        return True

    def _next_batch(self) -> Any:
        place = partial(jax.make_array_from_process_local_data, self.devices.split)
        return tuple(map(place, next(self._batches)))  # type: ignore[arg-type]
