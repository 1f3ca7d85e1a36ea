"""Operators that act on each element, and those that make a tensor from nothing."""

import math
from collections.abc import Callable
from typing import Any

import torch

from jaxvision.convert.tracing.builder import Builder, Operand, Value, natural
from jaxvision.convert.tracing.operators.chance import as_drop_path
from jaxvision.convert.tracing.tensors import kind_of

_UNARY = {"neg": "jnp.negative", "abs": "absolute", "relu": "relu", "atan": "jnp.arctan", "mish": "jax.nn.mish"}
_UNARY |= {"hardswish": "nn.hard_swish", "hardsigmoid": "nn.hard_sigmoid", "detach": "jax.lax.stop_gradient"}
_UNARY |= {name: f"nn.{name}" for name in ("silu", "selu", "relu6", "log_sigmoid")}
_UNARY |= {name: f"jax.lax.{name}" for name in ("rsqrt", "erf")}
_UNARY |= {name: f"jnp.{name}" for name in ("exp", "expm1", "log", "log1p", "log2", "sqrt", "square", "sin", "cos")}
_UNARY |= {name: f"jnp.{name}" for name in ("tanh", "sign", "floor", "ceil", "trunc", "isnan", "logical_not")}
_BINARY = {"pow": "power", "floor_divide": "floor_divide", "remainder": "remainder"}
_BINARY |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_BINARY |= {name: f"jnp.{name}" for name in ("maximum", "minimum", "logical_and", "logical_or", "where")}
_BINARY |= {"atan2": "jnp.arctan2", "max.other": "jnp.maximum", "min.other": "jnp.minimum"}


def _each(word: str) -> Callable[..., Value]:
    return lambda g, *operands: g.each(word, *operands)


def _logical(word: str) -> Callable[..., Value]:
    def operator(g: Builder, *operands: Operand) -> Value:
        if g.out.dtype != torch.bool:
            raise NotImplementedError("bits of whole numbers")
        return g.each(word, *operands)

    return operator


def _scaled(g: Builder, x: Any, factor: float) -> Any:
    return x if factor == 1 else g.each("multiply", x, factor) if isinstance(x, Value) else x * factor


def _divide(g: Builder, x: Operand, y: Any, rounding: str | None = None) -> Value:
    if rounding is None:
        return g.each("divide", x, y)
    rounded = g.each("floor_divide", x, y) if rounding == "floor" else g.each("jnp.trunc", g.each("divide", x, y))
    return g.each("astype", rounded, "int32") if kind_of(g.out.dtype) == "int32" else rounded


def _gelu(g: Builder, x: Value, approximate: str) -> Value:
    return g.each("gelu" if approximate == "none" else "nn.gelu", x)


def _hardtanh(g: Builder, x: Value, low: float, high: float) -> Value:
    if (low, high) == (0, 6):
        return g.each("nn.relu6", x)
    bounded = g.each("jax.lax.stop_gradient", g.each("clamp", x, low, high))
    inside = g.each("jnp.logical_and", g.each("greater", x, low), g.each("less", x, high))
    return g.each("jnp.where", inside, x, bounded)


def _elu(g: Builder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        raise NotImplementedError
    return _scaled(g, g.each("nn.elu", x, alpha), scale)


def _prelu(g: Builder, x: Value, slopes: Operand) -> Value:
    return g.each("leaky_relu", x, g.view(slopes, (math.prod(slopes.shape), *[1] * (x.ndim - 2))))


def _sigmoid(g: Builder, x: Value) -> Value:
    y = g.each("nn.sigmoid", x)
    g.endings[y.ref] = "sigmoid", x
    return y


def _cast(g: Builder, x: Operand, *_: Any) -> Operand:
    """Floats stay as they are, since the program's precision is chosen when it runs."""
    if g.out.dtype.is_floating_point and g.out.dtype.itemsize < 4:
        raise NotImplementedError("rounding to 16 bits")
    if g.out.dtype in (torch.uint8, torch.int8, torch.int16):
        raise NotImplementedError("narrow whole numbers")
    return x if kind_of(g.out.dtype) == kind_of(g.given[0].dtype) else g.each("astype", x, kind_of(g.out.dtype))


def filled(g: Builder, value: Any) -> Operand:
    """A tensor like the operator's result. It is a constant, unless its size depends on the batch."""
    if isinstance(value, Value):
        return g.call("jnp.broadcast_to", g.plain(value), g.sizes(g.out.shape), order=natural(g.out.ndim))
    value = torch.as_tensor(value, dtype=torch.float64).item()
    if g.sizes(g.out.shape) == tuple(g.out.shape):
        return torch.full(g.out.shape, value, dtype=torch.float64 if g.out.is_floating_point() else g.out.dtype)
    value = {"float": float, "int32": int, "bool": bool}[kind_of(g.out.dtype)](value)
    return g.call("jnp.full", g.sizes(g.out.shape), value, order=natural(g.out.ndim))


def _copy(g: Builder, _: Operand, source: Operand, *rest: Any) -> Value:
    x = g.value(source)
    x = x if kind_of(g.out.dtype) == kind_of(g.given[1].dtype) else g.each("astype", x, kind_of(g.out.dtype))
    if x.shape == tuple(g.out.shape):
        return x
    return g.call("jnp.broadcast_to", g.plain(x), g.sizes(g.out.shape), order=natural(g.out.ndim))


TABLE: dict[str, Callable[..., Any]] = {
    **{name: _each(word) for name, word in (_UNARY | _BINARY).items()},
    "add": lambda g, x, y, alpha: g.each("add", x, _scaled(g, y, alpha)),
    "sub": lambda g, x, y, alpha: g.each("subtract", x, _scaled(g, y, alpha)),
    "rsub": lambda g, x, y, alpha: g.each("subtract", y, _scaled(g, x, alpha)),
    "mul": lambda g, x, y: as_drop_path(g, x, y) or g.each("multiply", x, y),
    "div": _divide,
    "reciprocal": lambda g, x: g.each("divide", 1, x),
    "addcmul": lambda g, x, y, z, factor: g.each("add", x, _scaled(g, g.each("multiply", y, z), factor)),
    "round.default": _each("jnp.round"),
    "bitwise_not": _logical("jnp.logical_not"),
    "bitwise_and __and__": _logical("jnp.logical_and"),
    "bitwise_or __or__": _logical("jnp.logical_or"),
    "masked_fill": lambda g, x, mask, value: g.each("jnp.where", mask, value, x),
    "clamp clip clamp_min": _each("clamp"),
    "clamp_max": lambda g, x, high: g.each("clamp", x, None, high),
    "leaky_relu": _each("leaky_relu"),
    "softplus": _each("softplus"),
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "elu": _elu,
    "prelu": _prelu,
    "sigmoid": _sigmoid,
    "to _to_copy type_as": _cast,
    "copy": _copy,
    "zero zeros zeros_like new_zeros empty empty_like new_empty": lambda g, *_: filled(g, 0),
    "ones ones_like new_ones": lambda g, *_: filled(g, 1),
    "fill full full_like": lambda g, _, value, *rest: filled(g, value),
    "new_full": lambda g, _, shape, value, *rest: filled(g, value),
    "arange.default": lambda g, end, *_: g.call("jnp.arange", g.size(end), order=(0,)),
}
