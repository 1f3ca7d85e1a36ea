"""Writes steps, and keeps track of how each value's axes lie, so that a transpose is made only where one is needed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from jaxvision.convert.tracing.tensors import Source, Tensors, kind_of
from jaxvision.ported.program import Batch, Call, Ref, Shape, Step, Var

CHANNELS_LAST = (0, 2, 3, 1)
Order = tuple[int, ...]


@dataclass(frozen=True)
class Value:
    """One of PyTorch's tensors. Our array is `tensor.permute(order)`."""

    ref: Ref | Var | Source
    shape: Shape  # PyTorch's
    order: Order

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        """Our axis for PyTorch's `dim`. The last is -1."""
        axis = self.order.index(dim % self.ndim)
        return -1 if axis == self.ndim - 1 and axis else axis

    def permuted(self, dims: Sequence[int]) -> "Value":
        dims = [dim % self.ndim for dim in dims]
        return Value(self.ref, arranged(self.shape, dims), tuple(map(dims.index, self.order)))


Operand = Value | torch.Tensor  # a tensor is a constant, which is known already


def arranged[Item](items: Sequence[Item], order: Iterable[int]) -> tuple[Item, ...]:
    return tuple(items[dim] for dim in order)


def natural(ndim: int) -> Order:
    return tuple(range(ndim))


def without(order: Order, dims: Iterable[int]) -> Order:
    """The order of the dimensions that remain."""
    kept = sorted(set(order) - {dim % len(order) for dim in dims})
    return tuple(kept.index(dim) for dim in order if dim in kept)


class Builder:
    """The trace's batch size is a large prime, so a length that it divides is a multiple of any batch size."""

    def __init__(self, tensors: Tensors, batch: int, training: bool) -> None:
        self.tensors, self.batch, self.training = tensors, batch, training
        self.steps = [Step("images")]
        # Of the operator in hand:
        self.scope: tuple[Call, ...] = ()
        self.target = ""
        self.given: Any = ()  # PyTorch's arguments and its result, without their numbers
        self.out: Any = None
        self.endings: dict[Any, tuple[str, Value]] = {}  # the results that are probabilities, with their logits
        self._reshaped: dict[Any, tuple[Ref | Var, Shape]] = {}

    def emit(self, word: str, *args: Any, **options: Any) -> Ref:
        self.steps.append(Step(word, args, options, self.scope, self.target))
        return Ref(len(self.steps) - 1)

    def call(self, word: str, *args: Any, order: Order, **options: Any) -> Value:
        """A step that gives the operator's result."""
        return Value(self.emit(word, *args, **options), tuple(self.out.shape), order)

    def size(self, length: int) -> int | Batch:
        return Batch(length // self.batch) if length and length % self.batch == 0 else length

    def sizes(self, shape: Iterable[int]) -> tuple[int | Batch, ...]:
        return tuple(map(self.size, shape))

    def value(self, x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        if (sizes := self.sizes(x.shape)) != tuple(x.shape):  # the same for every image, since it was only expanded
            one = x[tuple(slice(1 if isinstance(size, Batch) else None) for size in sizes)]
            return Value(self.emit("jnp.broadcast_to", self.plain(one), sizes), tuple(x.shape), natural(x.ndim))
        owner = self.scope[-1].path.partition("@")[0] if self.scope else ""
        name = {"float": "table", "int32": "indices", "bool": "mask"}[kind_of(x.dtype)]
        return Value(self.tensors.constant(x, owner, name), tuple(x.shape), natural(x.ndim))

    def laid(self, x: Operand | None, order: Order | None = None, leaf: str | None = None) -> Any:
        """The array with its axes in `order`, or else as they lie. `leaf` is our name for it, if it is a weight."""
        if x is None:
            return None
        x = self.value(x)
        order = x.order if order is None else order
        ref, axes = x.ref, tuple(map(x.order.index, order))
        if isinstance(ref, Source):
            ref, axes = self.tensors.take(ref, axes, leaf)
        shape = arranged(x.shape, order)
        moved = [axis for axis, length in zip(axes, shape, strict=True) if length != 1]
        if moved == sorted(moved):
            return self.reshaped(ref, arranged(shape, np.argsort(axes)), shape)
        return self.emit("transpose", ref, axes)

    def plain(self, x: Operand) -> Any:
        """The array as PyTorch has it."""
        return self.laid(x, natural(x.ndim))

    def note_rows(self, x: Value) -> None:
        """Marks a value whose first axis is the batch."""
        if isinstance(x.ref, Ref) and x.ref.part is None:
            self.steps[x.ref.step] = replace(self.steps[x.ref.step], has_rows=True)

    def origin(self, ref: Any) -> Any:
        """What was reshaped to give this."""
        return self.origin(self._reshaped[ref][0]) if ref in self._reshaped else ref

    def reshaped(self, ref: Ref | Var, old: Shape, new: Shape) -> Ref | Var:
        if old == new:
            return ref
        if ref in self._reshaped and (self.steps[ref.step].scope == self.scope or self.steps[ref.step].word == "index"):  # type: ignore[union-attr]
            ref, old = self._reshaped[ref]  # two become one, but a block's last stays, so that blocks stay alike
        if old == new:
            return ref
        index = _only_ones_differ(old, new)
        sizes = self.sizes(new)
        if sum(isinstance(size, Batch) for size in sizes) == 1:
            sizes = tuple(-1 if isinstance(size, Batch) else size for size in sizes)
        result = self.emit("reshape", ref, sizes) if index is None else self.emit("index", ref, *index)
        self._reshaped[result] = ref, old
        return result

    def view(self, x: Operand, shape: Sequence[int]) -> Value:
        """PyTorch's reshape. Axes that it leaves whole, or splits, stay where they lie."""
        x, shape = self.value(x), tuple(shape)
        if shape == x.shape:
            return x
        # Mixed axes go where the last of them lay, which keeps the channels last. The batch stays first.
        lies, groups = x.order, _groups(x.shape, shape)
        groups.sort(key=lambda group: (lies[0] not in group[0], max(map(lies.index, group[0]))))
        before = [dim for dims, _ in groups for dim in dims]
        after = [dim for _, dims in groups for dim in dims]
        ref = self.laid(x)
        if before != [dim for dim in x.order if x.shape[dim] != 1]:
            x = replace(x, ref=ref)
            rest = iter(before)
            order = tuple(dim if x.shape[dim] == 1 else next(rest) for dim in x.order)
            ref, x = self.laid(x, order), replace(x, order=order)
        for dim in (dim for dim, length in enumerate(shape) if length == 1):
            after.insert(min(dim, len(after)), dim)
        return Value(self.reshaped(ref, arranged(x.shape, x.order), arranged(shape, after)), shape, tuple(after))

    def each(self, word: str, *operands: Any, **options: Any) -> Value:
        """An operation on each element. The result lies as the largest operand does, if that is an activation."""
        operands = tuple(x.item() if isinstance(x, torch.Tensor) and x.ndim == 0 else x for x in operands)
        values = [self.value(x) if isinstance(x, Operand) else x for x in operands]
        arrays = [x for x in values if isinstance(x, Value)]
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        lead = max(arrays, key=lambda x: (x.shape == shape and isinstance(x.ref, Ref), math.prod(x.shape)))
        order = self.widened(lead, len(shape)).order if lead.ndim < len(shape) else lead.order
        args = [self.broadcasting(x, order) if isinstance(x, Value) else x for x in values]
        return Value(self.emit(word, *args, **options), shape, order)

    def widened(self, x: Operand, ndim: int) -> Value:
        """With leading axes of length one."""
        more = ndim - x.ndim
        x = self.value(x)
        if not more:
            return x
        old = arranged(x.shape, x.order)
        ref = self.reshaped(self.laid(x), old, (1,) * more + old)
        return Value(ref, (1,) * more + x.shape, (*range(more), *(dim + more for dim in x.order)))

    def broadcasting(self, x: Value, order: Order) -> Any:
        """The array that broadcasts against one that lies in `order`."""
        more = len(order) - x.ndim
        own = tuple(dim - more for dim in order if dim >= more)
        shape = arranged((1,) * more + x.shape, order)
        while len(shape) > x.ndim and shape[0] == 1:
            shape = shape[1:]
        return self.reshaped(self.laid(x, own), arranged(x.shape, own), shape)


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The dimensions that a reshape mixes, with those that they become. Lengths of one are left out."""
    if 0 in old:
        raise NotImplementedError("an empty tensor")
    inputs, outputs = ([dim for dim, length in enumerate(shape) if length != 1] for shape in (old, new))
    groups = []
    while inputs:
        before, after = [inputs.pop(0)], [outputs.pop(0)]
        while (have := math.prod(arranged(old, before))) != (want := math.prod(arranged(new, after))):
            before, after = ([*before, inputs.pop(0)], after) if have < want else (before, [*after, outputs.pop(0)])
        groups.append((before, after))
    return groups


def _only_ones_differ(old: Shape, new: Shape) -> tuple[Any, ...] | None:
    """An index that adds or drops axes of length one, if that is all that a reshape does."""
    if [length for length in old if length != 1] != [length for length in new if length != 1]:
        return None
    index: list[Any] = []
    while old or new:
        if old[:1] == new[:1]:
            index, old, new = [*index, slice(None)], old[1:], new[1:]
        elif old[:1] == (1,):
            index, old = [*index, 0], old[1:]
        else:
            index, new = [*index, None], new[1:]
    while index[-1] == slice(None):
        index.pop()
    return tuple(index)
