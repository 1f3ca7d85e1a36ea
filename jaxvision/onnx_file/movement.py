"""JAX's primitives that only move values, as ONNX nodes. A rule also gets `out`, the shape of its result."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxvision.onnx_file.arithmetic import Rule
from jaxvision.onnx_file.graph import Graph, Shape, Tensor, is_fixed, unsupported


def _slice(g: Graph, x: Tensor, starts: Any, ends: Any, steps: Any = None) -> Tensor:
    bounds = list(zip(starts, ends, steps or [1] * len(starts), strict=True))
    axes = [axis for axis, own in enumerate(bounds) if own != (0, x.shape[axis], 1)]
    if not axes:
        return x
    first, last, step = zip(*(bounds[axis] for axis in axes), strict=True)
    shape = tuple((end - start + stride - 1) // stride for start, end, stride in bounds)
    return Tensor(g.add("Slice", x, first, last, axes, step), shape, x.dtype)


def _part(g: Graph, x: Tensor, axis: int, start: Any, size: Any) -> Tensor:
    starts, ends = [0] * len(x.shape), list(x.shape)
    starts[axis], ends[axis] = start, start + size
    return _slice(g, x, starts, ends)


def _window(g: Graph, x: Tensor, starts: dict[int, Any], sizes: Shape) -> Tensor:
    """JAX moves a window that would overhang."""
    first = [jax.core.min_dim(max(int(starts.get(n, 0)), 0), x.shape[n] - size) for n, size in enumerate(sizes)]
    return _slice(g, x, first, [start + size for start, size in zip(first, sizes, strict=True)])


def _dynamic_slice(g: Graph, x: Tensor, *starts: Tensor, slice_sizes: Shape, out: Shape) -> Tensor:
    if any(start.constant is None for start in starts):
        raise unsupported("a slice whose place depends on the image")
    return _window(g, x, {axis: start.constant for axis, start in enumerate(starts)}, slice_sizes)


def _pad(g: Graph, x: Tensor, value: Tensor, padding_config: Any, out: Shape) -> Any:
    for axis, (_, _, between) in enumerate(padding_config):
        if between:  # each value gets an axis of its own, which is padded and merged again
            before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            edges = [between * (n == len(x.shape) + 2 + axis) for n in range(2 * len(x.shape) + 2)]
            padded = g.add("Pad", g.reshape(x, (*before, length, 1, *after)), edges, value)
            shape = (*before, length * (between + 1), *after)
            x = Tensor(g.add("Reshape", padded, shape), shape, x.dtype)
    edges = [low for low, _, _ in padding_config] + [high - between for _, high, between in padding_config]
    return g.add("Pad", x, edges, value) if any(edges) else x


def _gather(g: Graph, x: Tensor, indices: Tensor, dimension_numbers: Any, slice_sizes: Shape, **form: Any) -> Any:
    axes, out = dimension_numbers, form["out"]
    if indices.constant is not None and len(indices.shape) == 1:
        return g.reshape(
            _window(g, x, dict(zip(axes.start_index_map, indices.constant, strict=True)), slice_sizes), out
        )
    shared, indexed, own = axes.operand_batching_dims, axes.start_index_map, axes.start_indices_batching_dims
    if any(slice_sizes[axis] != 1 for axis in indexed):
        raise unsupported("windows at places that an array lists")
    whole = [axis for axis in range(len(x.shape)) if axis not in (*shared, *indexed)]
    x = _slice(g, x, [0] * len(x.shape), [slice_sizes[n] if n in whole else size for n, size in enumerate(x.shape)])
    order = [*own, *(axis for axis in range(len(indices.shape)) if axis not in own)]
    places = g.cast(g.transpose(indices, order), np.int64)
    y = g.add("GatherND", g.transpose(x, [*shared, *indexed, *whole]), places, batch_dims=len(shared))
    # That has the indices' axes in `order`, and then the slices' axes.
    listed = [axis for axis in range(len(out)) if axis not in axes.offset_dims]
    present = [listed[axis] for axis in order[:-1]] + list(axes.offset_dims)
    shape = (*(indices.shape[axis] for axis in order[:-1]), *(slice_sizes[axis] for axis in whole))
    return g.transpose(g.reshape(Tensor(y, shape, x.dtype), tuple(out[axis] for axis in present)), np.argsort(present))


def _scatter(reduction: str) -> Rule:
    def rule(g: Graph, x: Tensor, indices: Tensor, values: Tensor, dimension_numbers: Any, **form: Any) -> Any:
        """Finds where each value goes by gathering the places themselves, for one image."""
        axes = dimension_numbers
        if indices.constant is None or axes.operand_batching_dims:
            raise unsupported("a write whose place depends on the image")
        (rows, order), (updates, _) = (_batch_last(g, z) for z in (x, values))
        if rows.shape[1] != updates.shape[1]:
            raise unsupported("a write to only some of a batch's images")
        shape, sizes = ([size if isinstance(size, int) else 1 for size in z.shape] for z in (x, values))
        windows = iter(sizes[axis] for axis in axes.update_window_dims)
        window = [1 if axis in axes.inserted_window_dims else next(windows) for axis in range(len(shape))]
        numbers = lax.GatherDimensionNumbers(*axes[:3])
        every = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        places = lax.gather(every, indices.constant, numbers, window, mode="clip")
        y = g.add("ScatterND", rows, Tensor.of(places.reshape(-1, 1), np.int64), updates, reduction=reduction)
        moved = g.reshape(Tensor(y, rows.shape, x.dtype), tuple(x.shape[axis] for axis in order))
        return g.transpose(moved, np.argsort(order))

    return rule


def _batch_last(g: Graph, x: Tensor) -> tuple[Tensor, list[int]]:
    """A matrix with a column for each image, and the order of the axes that it was made from."""
    order = sorted(range(len(x.shape)), key=lambda axis: not is_fixed(x.shape[axis : axis + 1]))
    rows = math.prod(size for size in x.shape if isinstance(size, int))
    return g.reshape(g.transpose(x, order), (rows, math.prod(x.shape) // rows)), order


def _update(g: Graph, x: Tensor, values: Tensor, *starts: Tensor, out: Shape) -> Any:
    every = tuple(range(len(out)))
    if any(start.constant is None for start in starts):
        raise unsupported("a write whose place depends on the image")
    indices = Tensor.of([start.constant for start in starts])
    return _scatter("none")(g, x, indices, values, lax.ScatterDimensionNumbers(every, (), every))


def _iota(g: Graph, dtype: Any, dimension: int, out: Shape, **_: Any) -> Tensor:
    end = g.add("Squeeze", out[dimension : dimension + 1])
    counts = Tensor(g.cast(g.add("Range", Tensor.of(0), end, Tensor.of(1)), dtype), (out[dimension],), dtype)
    return g.reshape(counts, tuple(size if axis == dimension else 1 for axis, size in enumerate(out)))


def _split(g: Graph, x: Tensor, sizes: Any, axis: int, out: Shape) -> list[Tensor]:
    return [_part(g, x, axis, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def _stack(g: Graph, *parts: Tensor, axis: int, out: Shape) -> str:
    return g.add("Concat", *(g.add("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def _reverse(g: Graph, x: Tensor, dimensions: Any, out: Shape) -> str:
    back = [-1] * len(dimensions)
    return g.add("Slice", x, back, [-(2**62)] * len(dimensions), dimensions, back)


MOVEMENTS: dict[str, Rule] = {
    "reshape": lambda g, x, dimensions, out, **_: g.reshape(g.transpose(x, dimensions or ()), out),
    "squeeze": lambda g, x, out, **_: g.reshape(x, out),
    "transpose": lambda g, x, permutation, out: g.transpose(x, permutation),
    "concatenate": lambda g, *parts, dimension, out: g.add("Concat", *parts, axis=dimension),
    "slice": lambda g, x, start_indices, limit_indices, strides, out: _slice(
        g, x, start_indices, limit_indices, strides
    ),
    "unstack": lambda g, x, axis, out: [g.reshape(_part(g, x, axis, n, 1), out) for n in range(x.shape[axis])],
    "tile": lambda g, x, reps, out: g.add("Tile", x, reps),
    "dim_as_value": lambda g, dim, out: g.cast(g.add("Squeeze", [dim]), np.int32),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "rev": _reverse,
    "scatter": _scatter("none"),
    "scatter-add": _scatter("add"),
    "split": _split,
    "stack": _stack,
}
