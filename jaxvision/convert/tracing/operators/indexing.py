"""Operators that read or write a part of a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from jaxvision.convert.tracing.builder import Builder, Operand, Value, natural, without

_ALL = slice(None)


def _at(x: Value, dim: int, part: Any) -> tuple[Any, ...]:
    return *[_ALL] * (x.axis(dim) % x.ndim), part


def _range(g: Builder, x: Value, dim: int, start: int | None, end: int | None, step: int) -> slice:
    first, last = (g.size(bound or 0) for bound in (start, end))
    return slice(first or None, None if end is None or end >= x.shape[dim] else last, step if step > 1 else None)


def _slice(g: Builder, x: Operand, dim: int, *bounds: Any) -> Operand:
    if tuple(g.out.shape) == tuple(x.shape):
        return x
    x = g.value(x)
    return g.call("index", g.laid(x), *_at(x, dim, _range(g, x, dim, *bounds)), order=x.order)


def _select(g: Builder, x: Operand, dim: int, index: int) -> Value:
    x = g.value(x)
    if g.size(x.shape[dim]) != x.shape[dim]:
        raise NotImplementedError("one image of the batch by its place, as in a loop over the batch")
    return g.call("index", g.laid(x), *_at(x, dim, index), order=without(x.order, [dim]))


def _into_slice(g: Builder, x: Operand, values: Operand, dim: int, *bounds: Any) -> Value:
    x = g.value(x)
    part = _range(g, x, dim, *bounds)
    return replace(x, ref=g.emit("update", g.laid(x), g.laid(values, x.order), *_at(x, dim, part)))


def _into_selection(g: Builder, x: Operand, values: Operand, dim: int, index: int) -> Value:
    x = g.value(x)
    return replace(x, ref=g.emit("update", g.laid(x), g.laid(values, without(x.order, [dim])), *_at(x, dim, index)))


def _take(g: Builder, x: Operand, dim: int, indices: Operand) -> Value:
    """`indices`, of any shape, take the place of the dimension."""
    x, dim = g.value(x), dim % x.ndim
    order: list[int] = []
    for old in x.order:
        order += range(dim, dim + indices.ndim) if old == dim else [old + (indices.ndim - 1) * (old > dim)]
    return g.call("jnp.take", g.laid(x), g.plain(indices), axis=x.axis(dim), order=tuple(order))


def _indices(g: Builder, indices: Sequence[Operand | None]) -> list[Any]:
    if any(index is not None and index.dtype == torch.bool for index in g.given[1]):
        raise NotImplementedError("a mask, in whose place torch.where keeps the shapes fixed")
    return [_ALL if index is None else g.plain(index) for index in indices]


def _index(g: Builder, x: Operand, indices: Sequence[Operand | None]) -> Value:
    match [(dim, index) for dim, index in enumerate(indices) if index is not None]:
        case [(dim, index)]:
            return _take(g, x, dim, index)
    return g.call("index", g.plain(x), *_indices(g, indices), order=natural(g.out.ndim))


def _index_put(g: Builder, x: Operand, indices: Sequence[Any], values: Operand, accumulate: bool) -> Value:
    if len(indices) == 1 and not accumulate and g.given[1][0].dtype == torch.bool and not values.ndim:
        mask = g.view(indices[0], (*indices[0].shape, *[1] * (x.ndim - indices[0].ndim)))
        return g.each("jnp.where", mask, values, x)
    word = "accumulate" if accumulate else "update"
    return g.call(word, g.plain(x), g.plain(values), *_indices(g, indices), order=natural(x.ndim))


def _gather(g: Builder, x: Operand, dim: int, indices: Operand, *_: Any) -> Value:
    x = g.value(x)
    if any(x.shape[other] != indices.shape[other] for other in range(x.ndim) if other != dim % x.ndim):
        raise NotImplementedError("indices of another shape")
    return g.call("jnp.take_along_axis", g.laid(x), g.laid(indices, x.order), axis=x.axis(dim), order=x.order)


def _unfold(g: Builder, x: Operand, dim: int, size: int, step: int) -> Value:
    dim %= x.ndim
    fake, places = g.out, torch.arange(x.shape[dim]).unfold(0, size, step)
    g.out = fake.movedim(-1, dim + 1)
    return _take(g, x, dim, places).permuted([*(n for n in range(fake.ndim) if n != dim + 1), dim + 1])


TABLE: dict[str, Callable[..., Any]] = {
    "slice": _slice,
    "select": _select,
    "slice_scatter": _into_slice,
    "select_scatter": _into_selection,
    "index_select": _take,
    "embedding": lambda g, table, indices, *_: _take(g, table, 0, indices),
    "index _unsafe_index": _index,
    "index_put": _index_put,
    "gather": _gather,
    "unfold": _unfold,
    "one_hot": lambda g, x, classes: g.call("jax.nn.one_hot", g.plain(x), classes, order=natural(g.out.ndim)),
}
