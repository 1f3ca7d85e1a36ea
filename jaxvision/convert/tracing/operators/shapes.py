"""Operators that move elements about."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from jaxvision.convert.tracing.builder import Builder, Operand, Value, arranged, natural, without
from jaxvision.ported.program import Ref

_PADDING = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _transpose(g: Builder, x: Operand, first: int = 0, second: int = -1) -> Value:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return g.value(x).permuted(dims)


def expand(g: Builder, x: Operand, shape: Sequence[int]) -> Value:
    x, shape = g.widened(x, len(shape)), tuple(shape)
    if x.shape == shape:
        return x
    return Value(g.emit("jnp.broadcast_to", g.laid(x), g.sizes(arranged(shape, x.order))), shape, x.order)


def _lead(g: Builder, xs: Sequence[Operand]) -> Value:
    """The part whose layout the others take."""
    return g.value(max(xs, key=lambda x: math.prod(x.shape)))


def _cat(g: Builder, xs: Sequence[Operand], dim: int) -> Operand:
    xs = [x for x in xs if math.prod(x.shape)]
    if len(xs) == 1:
        return xs[0]
    lead = _lead(g, xs)
    return g.call("jnp.concatenate", tuple(g.laid(x, lead.order) for x in xs), axis=lead.axis(dim), order=lead.order)


def _stack(g: Builder, xs: Sequence[Operand], dim: int) -> Value:
    lead = _lead(g, xs)
    dim %= lead.ndim + 1
    order = [old + (old >= dim) for old in lead.order]
    axis = order.index(dim + 1) if dim < lead.ndim else lead.ndim
    order.insert(axis, dim)
    return g.call("jnp.stack", tuple(g.laid(x, lead.order) for x in xs), axis=axis, order=tuple(order))


def _split(g: Builder, x: Operand, _: Any, dim: int) -> list[Value]:
    x, lengths = g.value(x), [part.shape[dim] for part in g.out]
    cuts = len(lengths) if len(set(lengths)) == 1 else g.sizes(accumulate(lengths[:-1]))
    step = g.emit("jnp.split", g.laid(x), cuts, axis=x.axis(dim)).step
    return [Value(Ref(step, n), tuple(part.shape), x.order) for n, part in enumerate(g.out)]


def _unbind(g: Builder, x: Operand, dim: int) -> list[Value]:
    x = g.value(x)
    if g.size(x.shape[dim]) != x.shape[dim]:
        raise NotImplementedError("a loop over the batch")
    step = g.emit("jnp.unstack", g.laid(x), axis=x.axis(dim)).step
    return [Value(Ref(step, n), tuple(part.shape), without(x.order, [dim])) for n, part in enumerate(g.out)]


def padded(g: Builder, x: Operand, amounts: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    """`amounts` are before and after each dimension, from the last one back. A negative one crops."""
    x = g.value(x)
    edges = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    shape, ref = tuple(length + sum(edge) for length, edge in zip(x.shape, edges, strict=True)), g.laid(x)
    if min(amounts, default=0) < 0:
        crops = [slice(-before if before < 0 else None, after if after < 0 else None) for before, after in edges]
        ref = g.emit("index", ref, *arranged(crops, x.order))
    if max(amounts, default=0) > 0:
        options = {"mode": _PADDING[mode]} if mode != "constant" else {"constant_values": value} if value else {}
        widths = arranged([(max(before, 0), max(after, 0)) for before, after in edges], x.order)
        ref = g.emit("jnp.pad", ref, widths, **options)
    return Value(ref, shape, x.order)


def _roll(g: Builder, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    if not dims:
        return g.call("jnp.roll", g.plain(x), shifts[0], order=natural(x.ndim))
    return replace(x, ref=g.emit("jnp.roll", g.laid(x), tuple(shifts), axis=tuple(map(x.axis, dims))))


def _tile(g: Builder, x: Operand, _: Any) -> Value:
    x = g.widened(x, g.out.ndim)
    copies = [new // old for new, old in zip(g.out.shape, x.shape, strict=True)]
    if all(1 in pair for pair in zip(copies, x.shape, strict=True)):
        return expand(g, x, g.out.shape)
    return g.call("jnp.tile", g.laid(x), g.sizes(arranged(copies, x.order)), order=x.order)


def _repeat_each(g: Builder, x: Operand, copies: int, dim: int | None, *_: Any) -> Value:
    x = g.view(x, [math.prod(x.shape)]) if dim is None else g.value(x)
    return g.call("jnp.repeat", g.laid(x), g.size(copies), axis=x.axis(dim or 0), order=x.order)


TABLE: dict[str, Callable[..., Any]] = {
    "alias contiguous clone lift_fresh_copy": lambda g, x, *_: x,
    "view.default view_as reshape reshape_as _unsafe_view flatten unflatten squeeze unsqueeze": lambda g, x, *_: g.view(
        x, g.out.shape
    ),
    "permute": lambda g, x, dims: g.value(x).permuted(dims),
    "transpose swapaxes t": _transpose,
    "mT": lambda g, x: _transpose(g, x, -2),
    "expand expand_as broadcast_to": lambda g, x, *_: expand(g, x, g.out.shape),
    "cat concat concatenate": _cat,
    "stack": _stack,
    "split split_with_sizes chunk": _split,
    "unbind": _unbind,
    "pad": padded,
    "constant_pad_nd": lambda g, x, amounts, value: padded(g, x, amounts, value=value),
    "roll": _roll,
    "flip": lambda g, x, dims: replace(x, ref=g.emit("jnp.flip", g.laid(x), tuple(map(x.axis, dims)))),
    "repeat tile": _tile,
    "repeat_interleave.self_int": _repeat_each,
    "tril": lambda g, x, diagonal: g.call("jnp.tril", g.plain(x), diagonal, order=natural(x.ndim)),
    "triu": lambda g, x, diagonal: g.call("jnp.triu", g.plain(x), diagonal, order=natural(x.ndim)),
}
