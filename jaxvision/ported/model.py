"""The Linen module that runs a program."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from jaxvision.backend import wide
from jaxvision.errors import InputError
from jaxvision.layers import init
from jaxvision.layers.lowerings import lowered
from jaxvision.models.network import Features, Images, Network
from jaxvision.ported.program import IMAGES, Batch, Program, Ref, Step, Tensor, Train, Var
from jaxvision.ported.vocabulary import LARGEST_SIDE, TABLED, WORDS

Values = dict[int | str, Any]  # the results of steps by their numbers, and tensors by their paths
LARGEST_VALUE = 1 << 31  # numbers in one result, for each image
_REST = "(rest)"  # the steps after the last stage
_WIDENED = ("nn.softmax", "nn.log_softmax", "cumsum", "var")  # these lose too much in 16 bits


class Ported(Network):
    """A PyTorch model's program. Its variables keep the source's paths, and it takes images of one size."""

    program: Program = Program("", (0, 0, 0), {}, ())

    @classmethod
    def of(cls, program: Program) -> "Ported":
        return cls(program.classes, program.input[-1], program.input[0], program=program)

    def setup(self) -> None:
        """The head is a part of the program."""

    def __call__(self, images: Images, train: bool = False) -> Any:  # type: ignore[override]
        """The source's output, with the channels last. In training, dropout needs `rngs={"dropout": key}`."""
        output = self.run(images, train)[len(self.program.steps) - 1]
        return self.stage("head", output.astype(wide(output.dtype))) if self.program.classes else output

    def features(self, images: Images, train: bool = False) -> Features:  # type: ignore[override]
        """What the head sees, averaged over the map if the head is a convolution."""
        if not self.program.heads:
            raise InputError(f"{self.title} does not end in a linear map to classes. Its output is its features.")
        x = _read(self.run(images, train), self.program.steps[self.program.heads[0]].args[0])
        return x.mean(tuple(range(1, x.ndim - 1)))

    @property
    def title(self) -> str:
        return f"The port of {self.program.name}"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.program.input

    @nn.nowrap
    def parts(self, params: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        """Each parameter belongs to the first stage that reads it. Those that no stage covers are the `_REST`."""
        program, owners = self.program, dict[str, str]()
        stages = iter([*program.stages, _REST])
        stage = next(stages)
        for index, step in enumerate(program.steps):
            for var in step.operands(Var):
                owners.setdefault(var.path, "head" if index in program.heads else stage)
            stage = next(stages) if program.stages.get(stage) == index else stage
        parts: dict[str, tuple[str, ...]] = {}
        for path, stage in owners.items():
            if path.startswith("params/"):
                parts[stage] = (*parts.get(stage, ()), path.removeprefix("params/"))
        return parts

    @property
    def fixed(self) -> tuple[str, ...]:
        return tuple(path.removeprefix("params/") for path, tensor in self.program.tensors.items() if tensor.frozen)

    @nn.nowrap
    def require_trainable(self) -> None:
        if reason := self.program.untrainable:
            raise InputError(f"{self.title} can predict, but would not train as its source does. {reason}")

    @nn.compact
    def run(self, images: Images, train: bool) -> Values:
        program, train = self.program, train and not self.is_initializing()
        if train:
            self.require_trainable()
        if images.shape[1:] != program.input:
            raise InputError(
                f"{self.title} is proven for images of shape [batch, {', '.join(map(str, program.input))}], channels "
                f"last, and for no other image size, but got {list(images.shape)}. Resize them, or port it again with "
                "an example of that size."
            )
        values = self._tensors() | {0: self.floats(images)}
        start, last = 1, len(program.steps) - 1
        with lowered(self.fast and not self.is_initializing()), jax.default_matmul_precision("highest"):
            for stage, end in [*program.stages.items(), (_REST, last)]:
                steps = partial(_take_steps, values, range(start, end + 1), train, train and stage not in self.frozen)
                results, statistics = (nn.remat(steps) if self.remat else steps)(self)
                values, start = values | results | statistics, end + 1
                if stage != _REST:
                    values[end] = self.stage(stage, values[end])
                self._put(statistics)
        return values

    @nn.nowrap
    def _tensors(self) -> Values:
        tensors = self.program.tensors
        if self.is_initializing():
            self._put({path: _initial(path, tensor, self.make_rng("params")) for path, tensor in tensors.items()})
        found = flatten_dict(self.variables, sep="/")
        wanted = [path for path in tensors if not path.startswith("unused/")]
        if missing := [path for path in wanted if path not in found]:
            raise InputError(f"The variables lack {missing[0]}. Pass every collection that came with the port.")
        return {path: (jax.lax.stop_gradient if tensors[path].frozen else jnp.asarray)(found[path]) for path in wanted}

    @nn.nowrap
    def _put(self, tensors: dict[str, Array]) -> None:
        for collection, tree in unflatten_dict(tensors, sep="/").items():
            for name, value in tree.items():
                self.put_variable(collection, name, value)


def _take_steps(
    known: Values, numbers: Sequence[int], train: bool, moves_statistics: bool, model: Ported
) -> tuple[dict[int, Any], dict[str, Array]]:
    """The results of these steps, and the running statistics that they changed."""
    values, statistics, images = dict(known), dict[str, Array](), known[IMAGES.step]
    shortened = () if model.observed else model.program.first_token_only
    for number in numbers:
        step = model.program.steps[number]
        switch = moves_statistics if step.word == "batch_norm" else train
        call = step.mapped(partial(_read, values, train=switch))
        if number - 1 in model.program.activated_norms:
            values[number] = values[number - 1]
            continue
        if number in model.program.activated_norms:
            activation = WORDS[model.program.steps[number + 1].word].function
            call = replace(call, options={**call.options, "activation": activation})
        result = _call(_on_first_token(call) if number in shortened else call, model)
        if step.word == "batch_norm":
            result, *moved = result
            if call.options["train"]:
                statistics |= {var.path: value for var, value in zip(step.args[3:5], moved, strict=True)}
                values.update(statistics)
        if isinstance(result, jax.Array):
            if isinstance(images.shape[0], int) and math.prod(result.shape) > LARGEST_VALUE * images.shape[0]:
                raise InputError(f"Step {number} gives over {LARGEST_VALUE:,} numbers an image, which is the limit.")
            if number in model.program.varying and jnp.issubdtype(result.dtype, jnp.floating):
                result = result.astype(images.dtype)  # weights are wider than a 16-bit computation
        values[number] = result
    return {number: values[number] for number in numbers}, statistics


def _read(values: Values, leaf: Any, train: bool = False) -> Any:
    if isinstance(leaf, Batch):
        return leaf.times * values[IMAGES.step].shape[0]
    if isinstance(leaf, Train):
        return train
    if isinstance(leaf, Ref):
        return values[leaf.step] if leaf.part is None else values[leaf.step][leaf.part]
    return values[leaf.path] if isinstance(leaf, Var) else leaf


def _on_first_token(step: Step) -> Step:
    arrays = step.args[: 1 if WORDS[step.word].layer else 2]
    if max(map(jnp.ndim, arrays)) != 3:
        return step
    return replace(step, args=(*(x[..., :1, :] if jnp.ndim(x) > 1 else x for x in arrays), *step.args[len(arrays) :]))


def _call(step: Step, model: Ported) -> Any:
    args, options = step.args, dict(step.options)
    if step.word in _WIDENED and jnp.issubdtype(args[0].dtype, jnp.floating):
        args = args[0].astype(wide(args[0].dtype)), *args[1:]
    sides = args[0].shape[1:3] if step.word in TABLED and not step.word.startswith("jnp") else ()
    sides = (args[0].shape[options["axis"]],) if step.word == "jnp.unstack" else sides
    if max(sides, default=0) > 2 * LARGEST_SIDE:
        raise InputError(f"{step.word} is given a side of {max(sides):,}, past the limit of {2 * LARGEST_SIDE:,}.")
    if step.word == "attend":
        options["observer"] = model
    result = WORDS[step.word].function(*args, **options)
    if step.word == "nn.softmax" and result.ndim == 4 and not model.is_initializing():
        model.sow("attention", "weights", result)
    return result


def _initial(path: str, tensor: Tensor, key: Array) -> Array:
    """Stands in until the source's weights are put in its place. A buffer cannot be made up, so it is NaN."""
    collection, leaf = path.partition("/")[0], path.rpartition("/")[2]
    if tensor.dtype != "float":
        return jnp.zeros(tensor.shape, tensor.dtype)
    if collection == "params" and leaf == "kernel" and len(tensor.shape) > 1:
        return init.torch_default(key, tensor.shape, jnp.float32)
    return jnp.full(tensor.shape, jnp.nan if collection == "buffers" else leaf in ("scale", "var"), jnp.float32)
