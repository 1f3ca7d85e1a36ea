"""From one captured forward pass to steps."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from jaxvision.convert.tracing.builder import CHANNELS_LAST, Builder, Value, natural
from jaxvision.convert.tracing.capture import Capture, place_of, scope_of
from jaxvision.convert.tracing.operators import OPERATORS
from jaxvision.convert.tracing.tensors import Source, Tensors
from jaxvision.convert.tracing.widening import Widened
from jaxvision.errors import InputError
from jaxvision.ported.program import IMAGES, Step

_WRITES_THROUGH = {"slice": "slice_scatter", "select": "select_scatter"}
_KEEPS_ORDER = (
    "alias contiguous view reshape flatten unflatten squeeze unsqueeze view_as to dropout detach lift_fresh_copy"
)


@dataclass(frozen=True)
class _Lost:
    """Stands for a tensor that was changed through a view which cannot be undone."""

    place: str


def translate(capture: Capture, tensors: Tensors, classifier: bool) -> tuple[list[Step], str]:
    """The steps, and the name of the function that turned a classifier's logits into its output, if any did."""
    g = Builder(tensors, capture.batch, capture.training)
    inputs: list[Any] = []
    for node in capture.graph.find_nodes(op="placeholder"):
        if node.name not in capture.inputs:
            inputs.append(Value(IMAGES, tuple(node.meta["val"].shape), CHANNELS_LAST))
            continue
        key, tensor = capture.inputs[node.name]
        if tensors.values.get(key) is tensor and tensor.is_floating_point():
            inputs.append(Value(Source(key), tuple(tensor.shape), natural(tensor.ndim)))
        elif tensor.requires_grad:
            raise InputError(f"{key} wants a gradient, but is not one of its parameters. Make it an nn.Parameter.")
        else:
            inputs.append(tensor.detach().clone())
    outputs = _Walk(g, capture.root, capture.inputs).run(inputs)
    g.scope, g.target, ending = (), "", ""
    if classifier:
        logits = g.view(outputs[0], (capture.batch, capture.graph.output_node().args[0][0].meta["val"][0].numel()))  # type: ignore[index,union-attr]
        ending, logits = g.endings.get(g.origin(logits.ref), ("", logits))
        result = g.plain(g.view(logits, (capture.batch, torch.Size(logits.shape).numel() // capture.batch)))
    else:
        result = _packed(g, capture.tree, [g.laid(x, CHANNELS_LAST) if x.ndim == 4 else g.plain(x) for x in outputs])
    g.emit("output", result)
    return g.steps, ending


def _packed(g: Builder, tree: Any, arrays: list[Any]) -> Any:
    if isinstance(tree, dict):
        return g.emit("dict", tuple(tree), *(_packed(g, part, arrays) for part in tree.values()))
    if isinstance(tree, tuple | list):
        return g.emit(type(tree).__name__, *(_packed(g, part, arrays) for part in tree))
    return None if tree is None else arrays[tree]


class _Walk:
    """Goes through a graph in order. An in-place operator also changes every tensor that shares its memory."""

    def __init__(self, g: Builder, root: GraphModule, keys: Any = None, outer: Node | None = None) -> None:
        self.g, self.root, self.keys, self.outer = g, root, keys or {}, outer
        self.values: dict[Node, Any] = {}
        self.bases: dict[Node, Node] = {}  # for each view, what it is a view of
        self.views: dict[Node, list[Node]] = {}

    def run(self, inputs: list[Any]) -> Any:
        self.values = dict(zip(self.root.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in self.root.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = operator.attrgetter(node.target)(self.root)
            elif node.op == "call_function":
                if self.outer is None:
                    self.g.scope, self.g.target = scope_of(node) if "nn_module_stack" in node.meta else ((), "")
                self._take(node)
        return map_arg(self.root.graph.output_node().args[0], self.read)

    def read(self, node: Node) -> Any:
        if node not in self.values:  # a view of something that has changed since
            self.values[node] = self.read(self.bases[node]) if _is_in_place(node) else self._result(node)
        if isinstance(value := self.values[node], _Lost):
            raise InputError(f"It changes a tensor through a view, in {value.place}. Write that without in-place.")
        return value

    def _take(self, node: Node) -> None:
        if "assert" in str(node.target) or "profiler" in str(node.target):
            return
        first = node.args[0] if node.args and isinstance(node.args[0], Node) else None
        result = self._result(node)
        if first is not None and _is_in_place(node):
            self._write(first, result, node)
        self.values[node] = result
        if isinstance(result, Value) and result.order[:1] == (0,) and result.shape[0] == self.g.batch:
            self.g.note_rows(result)
        if first is not None and _shares_memory(node, first):
            self.bases[node] = first
            self.views.setdefault(first, []).append(node)

    def _result(self, node: Node) -> Any:
        g, (args, kwargs) = self.g, _arguments(node, self.read)
        if node.target is operator.getitem:
            if args[1] >= len(args[0]) and node.users:
                raise self._refusal(node.args[0], "the places of the maxima")  # type: ignore[arg-type]
            return args[0][args[1]] if args[1] < len(args[0]) else None
        if str(node.target) == "wrap_with_set_grad_enabled":
            results = _Walk(g, args[1]).run(list(args[2:]))
            return [g.each("jax.lax.stop_gradient", x) if isinstance(x, Value) and not args[0] else x for x in results]
        if str(node.target) == "wrap_with_autocast" and (args[0] != "cpu" or not args[2]):
            return _Walk(g, args[4]).run(list(args[5:]))
        outs = tree_leaves(node.meta.get("val"))
        if not all(isinstance(x, torch.Tensor) and all(type(n) is int for n in x.shape) for x in outs if x is not None):
            raise self._refusal(node, "a number or a shape that depends on the data")
        if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace not in ("aten", "prims"):
            raise self._refusal(node, "a custom operator")
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        is_batched = name_of(node) != "expand" and any(
            g.sizes(x.shape) != tuple(x.shape) for x in outs if x is not None
        )
        if not (is_random or is_batched or any(isinstance(x, Value) for x in tree_leaves((args, kwargs)))):
            with Widened():  # a constant. The copy keeps an in-place operator from changing what others have read
                args = (args[0].clone(), *args[1:]) if _is_in_place(node) else args
                return node.target(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and g.sizes(args[0].shape) != tuple(args[0].shape):
            args = g.value(args[0]), *args[1:]
        given = examples_of(node)
        g.given, g.out, name = by_schema(node.target, *given), node.meta["val"], name_of(node)
        try:
            translator = OPERATORS.get(f"{name}.{node.target._overloadname}") or OPERATORS.get(name)
            if translator is None or node.target.namespace != "aten":
                raise NotImplementedError
            return translator(g, *by_schema(node.target, args, kwargs))
        except NotImplementedError as lack:
            if is_random or str(lack) or (parts := _decomposed(node, given)) is None:
                raise self._refusal(node, str(lack)) from None
            operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Value | torch.Tensor)]
            return _Walk(g, parts, outer=self.outer or node).run(operands)

    def _write(self, node: Node, value: Any, writer: Node) -> None:
        """Gives the node a new value, carries that to the tensor that owns the memory, and forgets its views."""
        g = self.g
        while node in self.bases:
            base, name = self.bases[node], name_of(node)
            if isinstance(value, _Lost) or _is_in_place(node):
                pass
            elif name in _WRITES_THROUGH:
                args, g.out = by_schema(node.target, *_arguments(node, self.read)), base.meta["val"]
                if isinstance(value, Value) or isinstance(args[0], Value):
                    value = OPERATORS[_WRITES_THROUGH[name]](g, args[0], value, *args[1:])
                else:
                    value = getattr(torch, _WRITES_THROUGH[name])(args[0].to(value.dtype), value, *args[1:])
            elif name in _KEEPS_ORDER.split():
                shape = base.meta["val"].shape
                value = g.view(value, shape) if isinstance(value, Value) else value.reshape(shape)
            elif name in ("permute", "transpose"):
                ndim = value.ndim
                marks = node.target(torch.empty(tuple(range(ndim)), device="meta"), *node.args[1:]).shape  # type: ignore[operator]
                value = g.value(value).permuted([marks.index(dim) for dim in range(ndim)])
            else:
                value = _Lost(place_of(self.outer or writer))
            node = base
        if (key := self.keys.get(node.name, [""])[0]) in g.tensors.values and not key.endswith("num_batches_tracked"):
            raise InputError(f"It changes {key} as it runs, in {place_of(writer)}, which only BatchNorm may do.")
        self.values[node], stale = value, list(self.views.get(node, ()))
        while stale:
            self.values.pop(view := stale.pop(), None)
            stale += self.views.get(view, ())

    def _refusal(self, node: Node, form: str) -> InputError:
        outer = self.outer or node
        return InputError(
            f"It uses {outer.target}{f' ({form})' if form else ''}, which jaxvision cannot port, in {place_of(outer)}. "
            "Write that part with other operators."
        )


def _arguments(node: Node, read: Callable[[Node], Any]) -> tuple[Any, Any]:
    return map_arg(node.args, read), map_arg(node.kwargs, read)


def examples_of(node: Node) -> tuple[Any, Any]:
    """Its arguments, with tensors that have a shape and no numbers."""
    return _arguments(node, lambda source: source.meta.get("val"))


def name_of(node: Node) -> str:
    name = getattr(node.target, "_opname", "")
    return name if name.endswith("__") else name.removesuffix("_")


def _is_in_place(node: Node) -> bool:
    name = getattr(node.target, "_opname", "")
    return name != name_of(node)


def _shares_memory(node: Node, other: Node) -> bool:
    tensors = (tree_leaves(x.meta.get("val")) for x in (node, other))
    ours, theirs = ({x.untyped_storage()._cdata for x in xs if isinstance(x, torch.Tensor)} for xs in tensors)
    return _is_in_place(node) or bool(ours & theirs)


def by_schema(target: Any, args: Any, kwargs: Any) -> list[Any]:
    rest = target._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _decomposed(node: Node, given: Any) -> GraphModule | None:
    """PyTorch's own definition of a rare operator in terms of others, or None if it has none."""
    target: Any = node.target
    if _is_in_place(node):
        target = getattr(getattr(torch.ops.aten, name_of(node), None), target._overloadname, None)
    flat, structure = tree_flatten(given)
    places = [place for place, x in enumerate(flat) if isinstance(x, torch.Tensor)]

    def call(*tensors: torch.Tensor) -> Any:
        filled = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([filled.get(place, x) for place, x in enumerate(flat)], structure)
        return target(*args, **kwargs)

    table = {op: rule for op, rule in core_aten_decompositions().items() if op._opname not in OPERATORS}
    table |= {target: decomposition_table[target]} if target in decomposition_table else {}
    try:
        with torch.no_grad():
            blanks = tree_map_only(torch.Tensor, torch.Tensor.detach, [flat[place] for place in places])
            parts = make_fx(call, table, tracing_mode="fake")(*blanks)
    except Exception:  # then the operator is refused under its own name
        return None
    return None if any(part.target in (target, node.target) for part in parts.graph.nodes) else parts
