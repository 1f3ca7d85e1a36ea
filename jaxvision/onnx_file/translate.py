"""Walks a traced program. What depends only on the weights is computed now, and the rest becomes nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import JaxprEqn, Literal
from onnx import helper

from jaxvision.onnx_file.arithmetic import ELEMENTWISE, OTHERS
from jaxvision.onnx_file.graph import Graph, Tensor, is_fixed, unsupported
from jaxvision.onnx_file.movement import MOVEMENTS

OPSET = 18
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
IDENTITIES = ("stop_gradient", "copy", "copy_p", "optimization_barrier", "layout_constraint", "xla_metadata_value")


def to_onnx(function: Callable[[Any], Any], shape: tuple[int, ...], dtype: Any) -> onnx.ModelProto:
    """`function` maps "images", any number of arrays of this shape and dtype, to one array, "logits"."""
    (batch,) = jax.export.symbolic_shape("batch")
    program = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((batch, *shape), dtype))
    g, images = Graph("images"), Tensor("images", (batch, *shape), np.dtype(dtype))
    (result,) = _run(g, program, [images])
    result = g.expand(result, program.out_avals[0].shape)
    g.nodes.append(helper.make_node("Identity", [g.name(result)], ["logits"]))

    needed, nodes = {"logits"}, []
    for node in reversed(g.nodes):
        if node.output[0] in needed:
            needed.update(node.input)
            nodes.append(node)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), _named(x.shape))]
        for name, x in (("images", images), ("logits", result))
    )
    graph = helper.make_graph(
        nodes[::-1], "jaxvision", inputs, outputs, [c for c in g.constants.values() if c.name in needed]
    )
    return helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="jaxvision"
    )


def _named(shape: tuple[Any, ...]) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in shape]


def _run(g: Graph, program: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip(jaxpr.constvars, map(Tensor.of, constants), strict=True))
    known |= zip(jaxpr.invars, inputs, strict=True)

    def read(variable: Any) -> Tensor:
        return (
            Tensor.of(variable.val, getattr(variable.aval, "dtype", None))
            if isinstance(variable, Literal)
            else known[variable]
        )

    for equation in jaxpr.eqns:
        known |= zip(equation.outvars, _apply(g, equation, [read(x) for x in equation.invars]), strict=True)
    return [read(x) for x in jaxpr.outvars]


def _apply(g: Graph, equation: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor]:
    name, params = equation.primitive.name, equation.params
    given: list[Any] = [x.aval for x in equation.invars]
    wanted: list[Any] = [x.aval for x in equation.outvars]
    if name in IDENTITIES:
        return operands
    if name in CALLS:
        return _run(g, params.get("jaxpr") or params["call_jaxpr"], operands)
    out = wanted[0].shape
    if len(wanted) == 1 and 0 in out:  # ONNX reads a size of 0 as "unchanged"
        return [Tensor.of(np.zeros([int(size != 0) for size in out], wanted[0].dtype))]
    if name == "concatenate":
        given, operands = map(
            list, zip(*(x for x in zip(given, operands, strict=True) if 0 not in x[0].shape), strict=True)
        )
    if name == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], operands[0].shape, strict=False))
        return [g.reshape(operands[0], tuple(sizes.get(axis, 1) for axis in range(len(out))))]
    if name in ELEMENTWISE:
        shapes = [x.shape for x in operands if x.shape] or [()]
        out = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))
        out = out or (1,) * len(wanted[0].shape)
    else:
        operands = [g.expand(x, whole.shape) for x, whole in zip(operands, given, strict=True)]
    if name != "dim_as_value" and is_fixed(out) and all(x.constant is not None for x in operands):
        arrays = [np.broadcast_to(x.source, out) if name in ELEMENTWISE else x.source for x in operands]
        values = equation.primitive.bind(*arrays, **params)
        return [Tensor.of(value) for value in (values if equation.primitive.multiple_results else [values])]
    if name in MOVEMENTS:
        results = MOVEMENTS[name](g, *operands, **params, out=out)
    elif rule := ELEMENTWISE.get(name) or OTHERS.get(name):
        results = rule(g, *operands, **params)
    else:
        raise unsupported(f"JAX's operation {name}")
    return [Tensor(results, out, wanted[0].dtype)] if isinstance(results, str) else jax.tree.leaves(results)
