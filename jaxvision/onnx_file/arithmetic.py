"""JAX's primitives that compute, as ONNX nodes. A rule takes the graph, the operands and the primitive's parameters."""

import math
from collections.abc import Callable
from string import ascii_lowercase
from typing import Any

import numpy as np

from jaxvision.onnx_file.graph import Graph, Tensor, unsupported

Rule = Callable[..., Any]


def _node(operator: str, **attributes: Any) -> Rule:
    return lambda g, *operands, **_: g.add(operator, *operands, **attributes)


def _like(x: Tensor, number: float) -> Tensor:
    return Tensor.of(number, x.dtype)


def _select(g: Graph, which: Tensor, *cases: Tensor) -> str:
    if which.dtype != bool:
        raise unsupported("a choice among more than two arrays")
    if cases[0].dtype == bool:  # onnxruntime has no Where for truth values
        return g.add("Or", g.add("And", which, cases[1]), g.add("And", g.add("Not", which), cases[0]))
    return g.add("Where", which, cases[1], cases[0])


def _maximum(g: Graph, x: Tensor, y: Tensor) -> str:
    is_relu = y.constant is not None and not y.shape and y.constant == 0
    return g.add("Relu", x) if is_relu and x.dtype == np.float32 else g.add("Max", x, y)


def _round(g: Graph, x: Tensor, rounding_method: Any) -> str:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return g.add("Round", x)
    return g.add("Mul", g.add("Sign", x), g.add("Floor", g.add("Add", g.add("Abs", x), _like(x, 0.5))))


def _atan2(g: Graph, y: Tensor, x: Tensor) -> str:
    zero = _like(x, 0)
    half_turn = g.add("Where", g.add("Less", y, zero), _like(x, -math.pi), _like(x, math.pi))
    angle = g.add("Where", g.add("Equal", y, zero), zero, g.add("Atan", g.add("Div", y, x)))
    return g.add("Add", angle, g.add("Where", g.add("Less", x, zero), half_turn, zero))


_SAME = "add sub mul div neg abs sign exp log sqrt sin cos tanh atan erf floor ceil pow min and or not"
# These broadcast, so they take operands that are not expanded.
ELEMENTWISE: dict[str, Rule] = {
    **{name: _node(name.capitalize()) for name in _SAME.split()},
    **{name: _node(theirs) for name, theirs in {"eq": "Equal", "lt": "Less", "gt": "Greater"}.items()},
    "le": _node("LessOrEqual"),
    "ge": _node("GreaterOrEqual"),
    "logistic": _node("Sigmoid"),
    "rem": _node("Mod", fmod=1),
    "max": _maximum,
    "round": _round,
    "atan2": _atan2,
    "select_n": _select,
    "ne": lambda g, x, y: g.add("Not", g.add("Equal", x, y)),
    "erfc": lambda g, x: g.add("Sub", _like(x, 1), g.add("Erf", x)),
    "rsqrt": lambda g, x, **_: g.add("Reciprocal", g.add("Sqrt", x)),
    "square": lambda g, x: g.add("Mul", x, x),
    "log1p": lambda g, x, **_: g.add("Log", g.add("Add", x, _like(x, 1))),
    "log2": lambda g, x, **_: g.add("Div", g.add("Log", x), _like(x, math.log(2))),
    "expm1": lambda g, x, **_: g.add("Sub", g.add("Exp", x), _like(x, 1)),
    "integer_pow": lambda g, x, y: g.add("Pow", x, _like(x, y)),
    "clamp": lambda g, low, x, high: g.add("Min", g.add("Max", x, low), high),
    "is_finite": lambda g, x: g.add("Less", g.add("Abs", x), _like(x, math.inf)),
    "convert_element_type": lambda g, x, new_dtype, **_: g.cast(x, new_dtype),
}


def _reduction(operator: str) -> Rule:
    def rule(g: Graph, x: Tensor, axes: Any, **_: Any) -> str:
        y = g.add(operator, g.cast(x, np.int32) if x.dtype == bool else x, axes, keepdims=0, noop_with_empty_axes=1)
        return g.cast(y, bool) if x.dtype == bool else y

    return rule


def _position(operator: str) -> Rule:
    return lambda g, x, axes, index_dtype: g.cast(g.add(operator, x, axis=axes[0], keepdims=0), index_dtype)


def _dot(g: Graph, x: Tensor, y: Tensor, dimension_numbers: Any, **_: Any) -> str:
    (summed_x, summed_y), (shared_x, shared_y) = dimension_numbers
    own_x, own_y = (
        [axis for axis in range(len(z.shape)) if axis not in (*summed, *shared)]
        for z, summed, shared in ((x, summed_x, shared_x), (y, summed_y, shared_y))
    )
    if len(summed_x) == len(own_y) == 1 and (len(own_x) == 1 or not shared_x):
        x, y = g.transpose(x, [*shared_x, *own_x, *summed_x]), g.transpose(y, [*shared_y, *summed_y, *own_y])
        return g.add("MatMul", x, y)
    left, right = list(ascii_lowercase[: len(x.shape)]), list(ascii_lowercase[-len(y.shape) :][: len(y.shape)])
    for axis_x, axis_y in zip((*summed_x, *shared_x), (*summed_y, *shared_y), strict=True):
        right[axis_y] = left[axis_x]
    result = [left[axis] for axis in (*shared_x, *own_x)] + [right[axis] for axis in own_y]
    return g.add("Einsum", x, y, equation=f"{''.join(left)},{''.join(right)}->{''.join(result)}")


def _edges(padding: Any) -> list[int]:
    return [int(edges[side]) for side in (0, 1) for edges in padding]


def _convolution(g: Graph, x: Tensor, kernel: Tensor, dimension_numbers: Any, **form: Any) -> str:
    if max(form["lhs_dilation"]) > 1 or form["batch_group_count"] > 1:
        raise unsupported("a convolution that dilates its input")
    x, kernel = g.transpose(x, dimension_numbers.lhs_spec), g.transpose(kernel, dimension_numbers.rhs_spec)
    settings = {"strides": form["window_strides"], "dilations": form["rhs_dilation"], "pads": _edges(form["padding"])}
    y = g.add("Conv", x, kernel, group=form["feature_group_count"], **settings)
    return g.add("Transpose", y, perm=np.argsort(dimension_numbers.out_spec).tolist())


def _pool(operator: str) -> Rule:
    def rule(g: Graph, x: Tensor, window_dimensions: Any, window_strides: Any, padding: Any, **form: Any) -> str:
        sizes, ends = window_dimensions[1:-1], [(window_dimensions[n], window_strides[n], *padding[n]) for n in (0, -1)]
        if set(ends) != {(1, 1, 0, 0)} or max(*form["base_dilation"], *form["window_dilation"]) > 1:
            raise unsupported("a pool that is dilated, or that is not over rows and columns")
        order = [0, len(sizes) + 1, *range(1, len(sizes) + 1)]
        settings = {"kernel_shape": sizes, "strides": window_strides[1:-1], "pads": _edges(padding[1:-1])}
        if operator == "MaxPool":
            y = g.add(operator, g.transpose(x, order), **settings)
        else:
            y = g.add(operator, g.transpose(x, order), count_include_pad=1, **settings)
            y = g.add("Mul", y, _like(x, math.prod(sizes)))
        return g.add("Transpose", y, perm=np.argsort(order).tolist())

    return rule


OTHERS: dict[str, Rule] = {
    **{f"reduce_{name}": _reduction(f"Reduce{name.capitalize()}") for name in ("sum", "max", "min", "prod")},
    "reduce_or": _reduction("ReduceMax"),
    "reduce_and": _reduction("ReduceMin"),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumsum": lambda g, x, axis, reverse: g.add("CumSum", x, Tensor.of(axis, np.int64), reverse=int(reverse)),
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _pool("MaxPool"),
    "reduce_window_sum": _pool("AveragePool"),
}
