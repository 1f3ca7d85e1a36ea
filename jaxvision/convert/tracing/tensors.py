"""The source's tensors become variables, each stored in the layout in which it is first read."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from jaxvision.ported.program import Tensor, Var
from jaxvision.store.tensors import State

_STATISTICS = {"running_mean": "mean", "running_var": "var"}


@dataclass(frozen=True)
class Source:
    """A tensor that no step has read yet."""

    key: str


class Tensors:
    """Both modes' traces share one of these."""

    def __init__(self, module: torch.nn.Module) -> None:
        state = {key: x for key, x in module.state_dict(keep_vars=True).items() if isinstance(x, torch.Tensor)}
        named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        self.values: dict[str, torch.Tensor] = state | dict(named)
        self.keys: dict[int, list[str]] = defaultdict(list)
        for key, tensor in state.items():
            self.keys[id(tensor)].append(key)
        self.table: dict[str, Tensor] = {}
        self.sources: dict[str, torch.Tensor] = {}  # by the variable's path
        self._paths: dict[int, str] = {}
        self._constants: dict[tuple[Any, ...], str] = {}
        self._folders: set[str] = set()

    def constant(self, tensor: torch.Tensor, owner: str, name: str) -> Source:
        """For a tensor that was computed from no weight, such as a mask. `owner` is the module that reads it."""
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        content = owner, tensor.shape, tensor.dtype, hashlib.sha1(tensor.numpy().tobytes()).digest()
        if content not in self._constants:
            key = f"{owner}.{name}".lstrip(".")
            while key in self.values:
                key += "_"
            self._constants[content], self.values[key] = key, tensor
        return Source(self._constants[content])

    def take(self, source: Source, axes: tuple[int, ...], leaf: str | None) -> tuple[Var, tuple[int, ...]]:
        """The variable, and the transposition that is still needed to give it these axes."""
        tensor = self.values[source.key]
        if id(tensor) not in self._paths:
            *folders, name = source.key.replace("/", "_").split(".")
            collection = "params" if isinstance(tensor, torch.nn.Parameter) else "buffers"
            if collection == "buffers" and (name in _STATISTICS or leaf in _STATISTICS.values()):
                collection, name = "batch_stats", _STATISTICS.get(name, name)
            self._add([collection, *folders, leaf if leaf and name == "weight" else name], tensor, axes)
        path = self._paths[id(tensor)]
        return Var(path), tuple(map(self.table[path].axes.index, axes))

    def keep(self, used: set[str]) -> dict[str, Tensor]:
        """The table of a program that reads `used`. The rest of the state dict is carried along, untouched."""
        self.table = {path: tensor for path, tensor in self.table.items() if path in used}
        self.sources = {path: self.sources[path] for path in self.table}
        read = set(map(id, self.sources.values()))
        for key, *_ in (keys for identity, keys in list(self.keys.items()) if keys and identity not in read):
            tensor = self.values[key]
            self._add(["unused", *key.replace("/", "_").split(".")], tensor, tuple(range(tensor.ndim)))
        return self.table

    def arrays(self) -> State:
        """Views of the source's tensors as they are now, by our paths and in our layouts."""
        return {path: _array(self.sources[path]).transpose(tensor.axes) for path, tensor in self.table.items()}

    def _add(self, parts: list[str], tensor: torch.Tensor, axes: tuple[int, ...]) -> None:
        for end in range(2, len(parts) + 1):  # a name is either a tensor's or a module's
            while (path := "/".join(parts[:end])) in self.table or (end == len(parts) and path in self._folders):
                parts[end - 1] += "_"
        self._folders |= {"/".join(parts[:end]) for end in range(len(parts))}
        path, shape = "/".join(parts), tuple(tensor.shape[axis] for axis in axes)
        frozen = parts[0] == "params" and not tensor.requires_grad
        self.table[path] = Tensor(shape, kind_of(tensor.dtype), tuple(self.keys[id(tensor)]), axes, frozen)
        self.sources[path], self._paths[id(tensor)] = tensor, path


def kind_of(dtype: torch.dtype) -> str:
    """A program has one type of float, which is that of its images."""
    if dtype.is_complex:
        raise NotImplementedError("complex numbers")
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int32"


def _array(tensor: torch.Tensor) -> np.ndarray:
    array = tensor.detach().numpy()
    return array.astype(np.int32) if kind_of(tensor.dtype) == "int32" else array
