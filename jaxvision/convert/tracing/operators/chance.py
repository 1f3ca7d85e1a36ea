"""Random operators. A port may draw in training only."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxvision.convert.tracing.builder import Builder, Operand, Value, natural
from jaxvision.ported.program import TRAIN, Ref, Step


def in_training(g: Builder) -> Any:
    if not g.training:
        raise NotImplementedError("random numbers in evaluation mode, so that no two predictions agree")
    return TRAIN


def _dropout(g: Builder, x: Operand, rate: float, train: bool, shared_from: int | None = None) -> Operand:
    if not (train and rate):
        return x
    x = g.value(x)
    along = {"along": tuple(map(x.axis, range(shared_from, x.ndim)))} if shared_from else {}
    return replace(x, ref=g.emit("dropout", g.laid(x), rate, train=in_training(g), **along))


def _noise(g: Builder, kind: str, **options: Any) -> Value:
    return g.call("noise", kind, g.sizes(g.out.shape), train=in_training(g), order=natural(g.out.ndim), **options)


def _bernoulli(g: Builder, _: Operand, chance: Any, *rest: Any) -> Value:
    if not isinstance(chance, float | int):
        raise NotImplementedError("a tensor of probabilities")
    return _noise(g, "bernoulli", p=chance)


def as_drop_path(g: Builder, x: Any, mask: Any) -> Value | None:
    """Recognises `x * mask` as stochastic depth: one draw for each image, divided by its probability."""

    def made_by(word: str, ref: Any) -> Step | None:
        return g.steps[ref.step] if isinstance(ref, Ref) and g.steps[ref.step].word == word else None

    if not (isinstance(x, Value) and isinstance(mask, Value) and (scaled := made_by("divide", mask.ref))):
        return None
    draw, keep = made_by("noise", scaled.args[0]), scaled.args[1]
    is_whole = mask.shape == (x.shape[0], *[1] * (x.ndim - 1)) and x.order[0] == 0
    if not (draw and is_whole and draw.options.get("p") == keep):
        return None
    return replace(x, ref=g.emit("drop_path", g.laid(x), round(1 - keep, 15), train=TRAIN))


def _uniform(g: Builder, _: Operand, low: float, high: float, *rest: Any) -> Value:
    return g.each("add", g.each("multiply", _noise(g, "uniform"), high - low), low)


def _normal(g: Builder, _: Operand, mean: float, deviation: float, *rest: Any) -> Value:
    return g.each("add", g.each("multiply", _noise(g, "normal"), deviation), mean)


TABLE: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "feature_dropout": lambda g, x, rate, train: _dropout(g, x, rate, train, shared_from=2),
    "bernoulli.float bernoulli.p": _bernoulli,
    "rand rand_like": lambda g, *_: _noise(g, "uniform"),
    "randn randn_like": lambda g, *_: _noise(g, "normal"),
    "uniform": _uniform,
    "normal.default": _normal,
}
