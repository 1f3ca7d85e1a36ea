"""An ONNX graph under construction, whose only unknown size is the batch."""

import ast
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from jax.export import is_symbolic_dim
from onnx import helper, numpy_helper

from jaxvision.errors import InputError

Shape = tuple[Any, ...]  # whole numbers, and multiples of the symbolic batch


@dataclass(frozen=True, eq=False)
class Tensor:
    """A node's output, or a constant. It may have 1 where the program's array repeats it along an axis."""

    source: str | np.ndarray
    shape: Shape
    dtype: Any

    @classmethod
    def of(cls, value: Any, dtype: Any = None) -> "Tensor":
        array = np.asarray(value, dtype)
        return cls(array, array.shape, array.dtype)

    @property
    def constant(self) -> np.ndarray | None:
        return None if isinstance(self.source, str) else self.source


def unsupported(what: str) -> InputError:
    return InputError(
        f"This model uses {what}, which jaxvision cannot write as ONNX. Export it to a .jax file instead."
    )


def is_fixed(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape)


@dataclass
class Graph:
    images: str  # the input's name
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[Tensor, onnx.TensorProto] = field(default_factory=dict)

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """A node. Each input is a name, a `Tensor`, or a list of sizes or axes."""
        names = [self.name(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [name := f"{operator}{len(self.nodes)}"], **attributes))
        return name

    def name(self, x: Any) -> str:
        if isinstance(x, list | tuple):
            return self._sizes(x)
        if isinstance(x, str) or x.constant is None:
            return getattr(x, "source", x)
        if x not in self.constants:
            self.constants[x] = numpy_helper.from_array(x.constant, f"constant{len(self.constants)}")
        return self.constants[x].name

    def cast(self, x: Any, dtype: Any) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == tuple(shape):
            return x
        if x.constant is not None:
            return Tensor.of(x.constant.reshape(shape))
        if [size for size in shape if size != 1] == list(x.shape):  # onnxruntime moves transposes through this form
            added = [axis for axis, size in enumerate(shape) if size == 1]
            return Tensor(self.add("Unsqueeze", x, added), tuple(shape), x.dtype)
        unknown = [not isinstance(size, int) for size in shape]
        sizes = [-1 if is_unknown else size for size, is_unknown in zip(shape, unknown, strict=True)]
        return Tensor(self.add("Reshape", x, sizes if sum(unknown) == 1 else list(shape)), tuple(shape), x.dtype)

    def transpose(self, x: Tensor, order: Any) -> Tensor:
        if (order := [int(axis) for axis in order]) == sorted(order):
            return x
        if x.constant is not None:
            return Tensor.of(x.constant.transpose(order))
        return Tensor(self.add("Transpose", x, perm=order), tuple(x.shape[axis] for axis in order), x.dtype)

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        if x.constant is not None and is_fixed(shape):
            return Tensor.of(np.broadcast_to(x.constant, shape))
        return Tensor(self.add("Expand", x, shape), shape, x.dtype)

    def _sizes(self, sizes: Any) -> str:
        if not any(map(is_symbolic_dim, sizes)):
            return self.name(Tensor.of(sizes, np.int64))
        return self.add("Concat", *(self._size(ast.parse(str(size), mode="eval").body) for size in sizes), axis=0)

    def _size(self, formula: ast.expr) -> str:
        """JAX prints a size as Python would write it, such as `mod(- 1, 4*batch)`."""
        match formula:
            case ast.Constant(number):
                return self.name([number])
            case ast.Name("batch"):
                return self.add("Shape", self.images, end=1)
            case ast.UnaryOp(ast.USub(), operand):
                return self.add("Neg", self._size(operand))
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as operator, right):
                return self.add(type(operator).__name__[:3], self._size(left), self._size(right))
            case ast.Call(ast.Name("mod" | "min" | "max" | "floordiv" as name), operands):
                return self.add({"floordiv": "Div"}.get(name, name.capitalize()), *map(self._size, operands))
        raise unsupported(f"an array of the size {ast.unparse(formula)}")
