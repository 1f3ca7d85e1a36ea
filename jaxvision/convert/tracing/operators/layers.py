"""Operators that reach our layers whole: convolutions, linear maps, norms, pools, resizing and attention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from jaxvision.convert.tracing.builder import CHANNELS_LAST, Builder, Operand, Order, Value, natural
from jaxvision.convert.tracing.operators.chance import in_training
from jaxvision.convert.tracing.operators.reductions import reduced
from jaxvision.convert.tracing.operators.shapes import expand, padded
from jaxvision.ported.program import TRAIN

_KERNEL = (2, 3, 1, 0)
_HEADS = (0, 2, 1, 3)
_DEFAULTS: dict[str, Any] = {
    "stride": 1,
    "padding": 0,
    "output_padding": 0,
    "dilation": 1,
    "groups": 1,
    "momentum": 0.1,
    "eps": 1e-5,
}
_DEFAULTS |= {"ceil": False, "count_padding": True, "align_corners": False, "antialias": False, "method": "nearest"}


def _sides(values: Any) -> Any:
    """One number for both sides, if they agree."""
    return (
        values
        if not isinstance(values, Sequence) or isinstance(values, str)
        else (values[0] if len(set(values)) == 1 else tuple(values))
    )


def _unusual(**options: Any) -> dict[str, Any]:
    return {name: _sides(value) for name, value in options.items() if _sides(value) != _DEFAULTS[name]}


def _maps(g: Builder, x: Operand) -> Any:
    if x.ndim != 4:
        raise NotImplementedError("a map without a batch axis")
    return g.laid(x, CHANNELS_LAST)


def _last(x: Value, dim: int) -> Order:
    """As it lies, but with this dimension last, and a batch first."""
    return *sorted((other for other in x.order if other != dim % x.ndim), key=bool), dim % x.ndim


def _weights(g: Builder, kernel: Operand, order: Order, bias: Operand | None) -> tuple[Any, ...]:
    return g.laid(kernel, order, "kernel"), *([] if bias is None else [g.laid(bias)])


def _conv(
    g: Builder, x: Operand, kernel: Operand, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Value:
    if isinstance(padding, str):
        spans = [(size - 1) * step for size, step in zip(kernel.shape[2:], (list(dilation) * 2)[:2], strict=True)]
        rows, columns = spans if padding == "same" else (0, 0)
        x, padding = padded(g, x, (0, columns % 2, 0, rows % 2)), (rows // 2, columns // 2)
    options = _unusual(stride=stride, padding=padding, dilation=dilation, groups=groups)
    return g.call("conv", _maps(g, x), *_weights(g, kernel, _KERNEL, bias), order=CHANNELS_LAST, **options)


def _conv_transpose(g: Builder, x: Operand, kernel: Operand, bias: Any, *form: Any) -> Value:
    options = _unusual(**dict(zip(("stride", "padding", "output_padding", "groups", "dilation"), form, strict=True)))
    return g.call("conv_transpose", _maps(g, x), *_weights(g, kernel, _KERNEL, bias), order=CHANNELS_LAST, **options)


def _on_one_row(operator: Callable[..., Value], *fillers: int | None) -> Callable[..., Value]:
    """A one-dimensional operator by way of its two-dimensional form. `fillers` go before each list of lengths."""

    def one_dimensional(g: Builder, *args: Any) -> Value:
        def lifted(x: Any, filler: int | None) -> Any:
            if isinstance(x, Operand) and x.ndim == 3:
                return g.view(x, (*x.shape[:2], 1, x.shape[2]))
            return [filler, *x] if isinstance(x, list) and x else x

        out, g.out = g.out, g.out.unsqueeze(2)
        return g.view(operator(g, *map(lifted, args, (*fillers, *[None] * len(args)))), out.shape)

    return one_dimensional


def _linear(g: Builder, x: Operand, kernel: Operand, bias: Operand | None) -> Value:
    if kernel.ndim != 2 or (bias is not None and bias.shape != kernel.shape[:1]):
        raise NotImplementedError
    order = _last(g.value(x), -1)
    return g.call("dense", g.laid(x, order), *_weights(g, kernel, (1, 0), bias), order=order)


def _affine(g: Builder, x: Value, scale: Operand | None, bias: Operand | None, shape: Sequence[int]) -> Value:
    x = x if scale is None else g.each("multiply", x, g.view(scale, shape))
    return x if bias is None else g.each("add", x, g.view(bias, shape))


def _standardized(g: Builder, x: Operand, dims: Any, eps: float) -> Value:
    x = g.value(x)
    return replace(x, ref=g.emit("standardize", g.laid(x), axis=tuple(sorted(map(x.axis, dims))), eps=eps))


def _batch_norm(g: Builder, x: Operand, scale: Any, bias: Any, mean: Any, var: Any, train: bool, *rest: Any) -> Value:
    (momentum, eps, *_), x = rest, g.value(x)
    if mean is None:
        others = [dim for dim in range(x.ndim) if dim != 1]
        return _affine(g, _standardized(g, x, others, eps), scale, bias, (x.shape[1], *[1] * (x.ndim - 2)))
    if train and not g.training:
        raise NotImplementedError("running statistics that move in evaluation mode")
    order = _last(x, 1)
    args = (
        g.laid(x, order),
        g.laid(scale, leaf="scale"),
        g.laid(bias),
        g.laid(mean, leaf="mean"),
        g.laid(var, leaf="var"),
    )
    options = _unusual(momentum=momentum, eps=eps)
    return g.call("batch_norm", *args, train=TRAIN if train else False, order=order, **options)


def _instance_norm(g: Builder, x: Value, scale: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Value:
    if mean is not None:
        if rest[0]:
            raise NotImplementedError("running statistics of single images")
        return _batch_norm(g, x, scale, bias, mean, var, *rest)
    return _group_norm(g, x, x.shape[1], scale, bias, rest[2])


def _group_norm(g: Builder, x: Operand, groups: int, scale: Any, bias: Any, eps: float, *_: Any) -> Value:
    order = _last(g.value(x), 1)
    args = g.laid(x, order), g.laid(scale, leaf="scale"), g.laid(bias)
    return g.call("group_norm", *args, groups=groups, order=order, **_unusual(eps=eps))


def _layer_norm(g: Builder, x: Operand, shape: Sequence[int], scale: Any, bias: Any, eps: float, *_: Any) -> Value:
    if len(shape) > 1:
        return _affine(g, _standardized(g, x, range(-len(shape), 0), eps), scale, bias, shape)
    order = _last(g.value(x), -1)
    return g.call("layer_norm", g.laid(x, order), g.laid(scale, leaf="scale"), g.laid(bias), eps=eps, order=order)


def _rms_norm(g: Builder, x: Operand, shape: Sequence[int], scale: Operand | None, eps: float | None) -> Value:
    power = reduced(g, "mean", g.each("jnp.square", x), range(-len(shape), 0), keep=True)
    inverse = g.each("jax.lax.rsqrt", g.each("add", power, torch.finfo(torch.float32).eps if eps is None else eps))
    return _affine(g, g.each("multiply", x, inverse), scale, None, shape)


def _max_pool(g: Builder, x: Operand, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Value:
    if _sides(dilation) != 1:
        raise NotImplementedError("dilation")
    options = {"stride": _sides(stride or size)} | _unusual(padding=padding, ceil=ceil)
    return g.call("max_pool", _maps(g, x), _sides(size), order=CHANNELS_LAST, **options)


def _avg_pool(g: Builder, x: Operand, size: Any, stride: Any, padding: Any, ceil: bool, *rest: Any) -> Value:
    count_padding, divisor = (*rest, None)[:2]
    if divisor is not None:
        raise NotImplementedError("divisor_override")
    if _sides(size) == _sides(x.shape[2:]) and not _sides(padding) and math.prod(g.out.shape[2:]) == 1:
        return _adaptive_avg_pool(g, x, 1)
    options = {} if _sides(stride or size) == _sides(size) else {"stride": _sides(stride)}
    options |= _unusual(padding=padding, ceil=ceil, count_padding=count_padding)
    return g.call("avg_pool", _maps(g, x), _sides(size), order=CHANNELS_LAST, **options)


def _avg_pool_3d(g: Builder, x: Value, size: Any, stride: Any, padding: Any, *rest: Any) -> Value:
    """Only along the depth, which is how PyTorch sums the channels for local response normalisation."""
    if list(size[1:]) != [1, 1] or _sides(stride) != 1 or _sides(padding) or rest[-1] is not None:
        raise NotImplementedError("three-dimensional pooling")
    before = [slice(None)] * (x.axis(2) % x.ndim)
    total, *others = (g.emit("index", g.laid(x), *before, slice(n, n + g.out.shape[2])) for n in range(size[0]))
    for other in others:
        total = g.emit("add", total, other)
    return g.call("divide", total, size[0], order=x.order)


def _adaptive_avg_pool(g: Builder, x: Operand, size: Any) -> Value:
    if tuple(g.out.shape) == tuple(x.shape):
        return g.value(x)
    if _sides(size) == 1:
        return g.view(reduced(g, "mean", x, (-2, -1)), g.out.shape)
    return g.call("adaptive_avg_pool", _maps(g, x), _sides(size), order=CHANNELS_LAST)


def _adaptive_max_pool(g: Builder, x: Value, size: Any) -> list[Value]:
    """Without the places of the maxima."""
    windows, rests = zip(*map(divmod, x.shape[2:], g.out[0].shape[2:]), strict=True)
    if any(rests):
        raise NotImplementedError("windows of several sizes")
    g.out = g.out[0]
    return [_max_pool(g, x, windows, windows, 0, 1, ceil=False)]


def _resize(method: str, antialias: bool = False) -> Callable[..., Value]:
    def operator(g: Builder, x: Operand, size: Any, *rest: Any) -> Value:
        corners, scale = rest if len(rest) == 2 else (False, *rest)
        options = _unusual(method=method, align_corners=corners, antialias=antialias)
        if size is None:
            return g.call("resize", _maps(g, x), scale=_sides(scale), order=CHANNELS_LAST, **options)
        return g.call("resize", _maps(g, x), _sides(size), order=CHANNELS_LAST, **options)

    return operator


def _attention(g: Builder, q: Operand, k: Operand, v: Operand, mask: Any, rate: float, *rest: Any) -> Value:
    (causal, scale, *_), out = rest, g.out
    if isinstance(mask, torch.Tensor) and mask.dtype == torch.bool and mask.all():
        mask = None  # transformers passes one that hides nothing
    if causal:
        mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()

    def heads(x: Operand) -> Value:
        if x.ndim == out.ndim == 4 and x.shape[1] not in (1, out.shape[1]):  # fewer keys and values than queries
            ref = g.emit("jnp.repeat", g.laid(x, _HEADS), out.shape[1] // x.shape[1], axis=2)
            x = Value(ref, (x.shape[0], out.shape[1], *x.shape[2:]), _HEADS)
        x = expand(g, x, (*out.shape[:-2], *x.shape[-2:]))
        return x if out.ndim == 4 else g.view(x, (math.prod(out.shape[:-2]), 1, *x.shape[-2:]))

    q, k, v = map(heads, (q, k, v))
    args = [g.laid(x, _HEADS) for x in (q, k, v)]
    if mask is not None:
        args.append(g.broadcasting(g.value(mask) if out.ndim == 4 else heads(mask), natural(4)))
    options = {} if scale is None or math.isclose(scale**-2, q.shape[-1], rel_tol=1e-14) else {"scale": scale}
    options |= {"rate": rate, "train": in_training(g)} if rate else {}
    return g.view(Value(g.emit("attend", *args, **options), (*q.shape[:-1], v.shape[-1]), _HEADS), out.shape)


TABLE: dict[str, Callable[..., Any]] = {
    "conv2d": _conv,
    "conv1d": _on_one_row(_conv, None, None, None, 1, 0, 1),
    "conv_transpose2d": _conv_transpose,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "max_pool2d": _max_pool,
    "max_pool1d": _on_one_row(_max_pool, None, 1, 1, 0, 1),
    "avg_pool2d": _avg_pool,
    "avg_pool1d": _on_one_row(_avg_pool, None, 1, 1, 0),
    "avg_pool3d": _avg_pool_3d,
    "adaptive_avg_pool2d _adaptive_avg_pool2d": _adaptive_avg_pool,
    "adaptive_avg_pool1d": _on_one_row(_adaptive_avg_pool, None, 1),
    "adaptive_max_pool2d": _adaptive_max_pool,
    "upsample_nearest2d.vec": _resize("nearest"),
    "_upsample_nearest_exact2d.vec": _resize("nearest-exact"),
    "upsample_bilinear2d.vec": _resize("bilinear"),
    "upsample_bicubic2d.vec": _resize("bicubic"),
    "_upsample_bilinear2d_aa.vec": _resize("bilinear", antialias=True),
    "_upsample_bicubic2d_aa.vec": _resize("bicubic", antialias=True),
    "scaled_dot_product_attention": _attention,
}
