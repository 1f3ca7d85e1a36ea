"""A model's stages, parameters, memory and FLOPs, read from its traced program. No weights are allocated."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxvision.errors import InputError
from jaxvision.models.network import Network
from jaxvision.models.stages import blank_images
from jaxvision.reports.notebook import html_table
from jaxvision.reports.table import shape_text, table


@dataclass(frozen=True)
class Layer:
    """One stage, for one image."""

    name: str
    shape: tuple[int, ...]  # of its output, channels last
    parameters: int
    flops: int


@dataclass(frozen=True)
class Summary:
    input_shape: tuple[int, ...]
    parameters: int
    flops: int
    weight_bytes: int  # parameters and running statistics, in float32
    activation_bytes: int  # every stage's output for one image, in float32
    layers: list[Layer]

    def _rows(self) -> list[list[str]]:
        rows = [["stage", "output", "parameters", "FLOPs"], ["input", shape_text(self.input_shape), "", ""]]
        for x in self.layers:
            rows.append([x.name, shape_text(x.shape), *(f"{n:,}" if n else "" for n in (x.parameters, x.flops))])
        return [*rows, ["total", "", f"{self.parameters:,}", f"{self.flops:,}"]]

    def __str__(self) -> str:
        return (
            f"{table(self._rows(), left=2)}\n\nIn float32: weights {self.weight_bytes / 1e6:,.2f} MB, "
            f"with gradients and Adam's state {(self.weight_bytes + 12 * self.parameters) / 1e6:,.2f} MB; "
            f"stage outputs {self.activation_bytes / 1e6:,.2f} MB an image.\n"
            "Shapes have their channels last. FLOPs are for one image's forward pass, at two per multiply-add."
        )

    def _repr_html_(self) -> str:
        return html_table(self._rows(), left=2, most=80)


def summarize(model: Network) -> Summary:
    """Each stage's output shape, parameters and FLOPs, as `jaxvision summary` lists them.

    FLOPs are two per multiply-add of the plain convolutions and matrix products, whatever lowering runs them.

    Examples:
        >>> jv.summarize(jv.create_model("lenet5")).parameters
        61706
    """
    if not isinstance(model, Network):
        raise InputError(f"{type(model).__name__} has no stages. Pass create_model(NAME), or a classifier's .model.")
    plain = model.clone(fast=False, remat=False, dtype=None)

    def trace(images: Any) -> tuple[OrderedDict[str, Any], dict[str, Any]]:
        variables = dict(plain.init(jax.random.key(0), images, mutable=True))
        return OrderedDict(variables.pop("intermediates")["stages"]), variables

    program, (stages, variables) = jax.make_jaxpr(trace, return_shape=True)(blank_images(model))
    so_far: dict[Any, int] = {}  # the FLOPs spent by the time that each value is ready
    total = 0
    for equation in program.eqns:
        total += _flops(equation)
        so_far |= dict.fromkeys(equation.outvars, total)
    ends = [so_far[output] for output in program.jaxpr.outvars[: len(stages)]]
    parts, params = model.parts(variables["params"]), variables["params"] | flatten_dict(variables["params"], sep="/")
    layers = [
        Layer(name, stage.shape[1:], _size([params[path] for path in parts.get(name, ())]), end - start)
        for (name, stage), start, end in zip(stages.items(), [0, *ends], ends, strict=False)
    ]
    input_shape = blank_images(model).shape[1:]
    return Summary(input_shape, _size(variables["params"]), total, 4 * _size(variables), 4 * _size(stages), layers)


def forward_flops(model: Network) -> int:
    """The FLOPs of one image's forward pass. A training step costs about three times as much."""
    return summarize(model).flops


def _flops(equation: JaxprEqn) -> int:
    operands: list[Any] = [operand.aval for operand in (*equation.invars, *equation.outvars)]
    match equation.primitive.name:
        case "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            return 2 * operands[-1].size * math.prod(operands[0].shape[axis] for axis in summed)
        case "conv_general_dilated":
            kernel, output_axis = operands[1], equation.params["dimension_numbers"].rhs_spec[0]
            return 2 * operands[-1].size * kernel.size // kernel.shape[output_axis]
    return sum(_flops(inner) for program in jaxprs_in_params(equation.params) for inner in program.eqns)


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
