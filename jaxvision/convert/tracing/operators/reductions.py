"""Operators that sum, or choose, along axes. Products of matrices are among them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxvision.convert.tracing.builder import Builder, Operand, Value, natural, without


def reduced(g: Builder, word: str, x: Operand, dims: Any = None, keep: bool = False, **options: Any) -> Value:
    x = g.value(x)
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    dims = sorted({dim % x.ndim for dim in dims}, key=x.order.index)
    axes = tuple(map(x.axis, dims))
    options = {"axis": axes[0] if len(axes) == 1 else axes} | ({"keepdims": True} if keep else {}) | options
    shape = tuple(1 if dim in dims else length for dim, length in enumerate(x.shape) if keep or dim not in dims)
    return Value(g.emit(word, g.laid(x), **options), shape, x.order if keep else without(x.order, dims))


def _plain(word: str) -> Callable[..., Value]:
    """For a schema that has the dimensions and `keepdim` next, or that reduces everything."""

    def operator(g: Builder, x: Operand, *rest: Any) -> Value:
        return reduced(g, word, x, *(rest[:2] if len(rest) > 1 else ()))

    return operator


def _spread(word: str) -> Callable[..., Value]:
    def operator(g: Builder, x: Operand, *rest: Any) -> Value:
        dims, correction, keep = rest if len(rest) == 3 else (None, rest[0], False)
        ddof = 1 if correction is None else correction + 0
        return reduced(g, word, x, dims, keep, **({"ddof": ddof} if ddof else {}))

    return operator


def _norm(g: Builder, x: Operand, power: float, dims: Any, keep: bool, *_: Any) -> Value:
    if power == 2:
        return reduced(g, "length", x, dims, keep)
    if power not in (1, math.inf):
        raise NotImplementedError
    return reduced(g, "sum" if power == 1 else "max", g.each("absolute", x), dims, keep)


def _max(g: Builder, x: Operand, dim: int, keep: bool) -> list[Value]:
    return [reduced(g, word, x, dim, keep) for word in ("first_max", "argmax")]


def _min(g: Builder, x: Operand, dim: int, keep: bool) -> list[Value]:
    values, places = _max(g, g.each("jnp.negative", x), dim, keep)
    return [g.each("jnp.negative", values), places]


def _place(word: str) -> Callable[..., Value]:
    def operator(g: Builder, x: Operand, dim: int | None, keep: bool) -> Value:
        return g.view(reduced(g, word, g.view(x, [math.prod(x.shape)]) if dim is None else x, dim or 0), g.out.shape)

    return operator


def _softmax(name: str) -> Callable[..., Value]:
    def operator(g: Builder, x: Value, dim: int, *_: Any) -> Value:
        y = replace(x, ref=g.emit(f"nn.{name}", g.laid(x), **({} if x.axis(dim) == -1 else {"axis": x.axis(dim)})))
        if math.prod(x.shape) == g.batch * x.shape[dim]:
            g.endings[y.ref] = name, x
        return y

    return operator


def _matmul(g: Builder, x: Operand, y: Operand) -> Value:
    return Value(g.emit("matmul", g.plain(x), g.plain(y)), tuple(g.out.shape), natural(g.out.ndim))


def _add_product(g: Builder, offset: Operand, x: Operand, y: Operand, beta: float, alpha: float) -> Value:
    if (beta, alpha) != (1, 1):
        raise NotImplementedError
    return g.each("add", _matmul(g, x, y), offset)


def _einsum(g: Builder, equation: str, xs: Sequence[Operand], *_: Any) -> Value:
    return g.call("jnp.einsum", equation.replace(" ", ""), *map(g.plain, xs), order=natural(g.out.ndim))


TABLE: dict[str, Callable[..., Any]] = {
    **{name: _plain(name) for name in ("mean", "sum", "prod", "any", "all")},
    "amax max.default": _plain("max"),
    "amin min.default": _plain("min"),
    "max.dim": _max,
    "min.dim": _min,
    "argmax": _place("argmax"),
    "argmin": _place("argmin"),
    "var": _spread("var"),
    "std": _spread("deviation"),
    "linalg_vector_norm": _norm,
    "cumsum": lambda g, x, dim, *_: replace(x, ref=g.emit("cumsum", g.laid(x), axis=x.axis(dim))),
    "softmax _softmax": _softmax("softmax"),
    "log_softmax _log_softmax": _softmax("log_softmax"),
    "matmul mm bmm": _matmul,
    "addmm baddbmm": _add_product,
    "einsum": _einsum,
}
