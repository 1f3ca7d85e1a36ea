"""Records a module's forward pass with `torch.export`, and says where in the user's source a thing happened."""

import logging
import random
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node

from jaxvision.errors import InputError
from jaxvision.ported.program import Call

_FRAME = re.compile(r'File "(.*)", line (\d+), in \w+\n +(?!File ")(.*)')
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<"


@dataclass(frozen=True)
class Capture:
    """One forward pass, in one mode."""

    root: GraphModule
    inputs: dict[str, tuple[str, torch.Tensor]]  # for each placeholder but the images: its key and its value
    tree: Any  # the output, with each tensor's number among the graph's outputs
    batch: int
    training: bool

    @property
    def graph(self) -> Graph:
        return self.root.graph


class _Flat(torch.nn.Module):
    """Returns a list of tensors, whatever the module returns."""

    def __init__(self, inner: torch.nn.Module, pick: Callable[[Any], Any]) -> None:
        super().__init__()
        self.inner, self.pick = inner, pick
        self.note: Callable[[Any], None] = print

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        tensors, tree = flattened(self.pick(self.inner(images)))
        self.note(tree)
        return tensors


def flattened(output: Any) -> tuple[list[torch.Tensor], Any]:
    """The tensors in the order in which JAX lists leaves, and plain containers with the number of each."""
    tensors: list[torch.Tensor] = []

    def numbered(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            tensors.append(part)
            return len(tensors) - 1
        if isinstance(part, Mapping):
            return {key: numbered(part[key]) for key in sorted(part)}
        if isinstance(part, tuple | list):
            return (list if isinstance(part, list) else tuple)(map(numbered, part))
        if part is not None:
            raise InputError(f"Its output holds a {type(part).__name__}. Return tensors, in tuples, lists or dicts.")
        return None

    return tensors, numbered(output)


def capture(module: torch.nn.Module, shape: tuple[int, ...], pick: Callable[[Any], Any], training: bool) -> Capture:
    """`shape` is one image's, channels first. No numbers are computed, so the large batch costs nothing."""
    lengths = {*shape, *(length for tensor in (*module.parameters(), *module.buffers()) for length in tensor.shape)}
    primes = (n for n in count(1009, 2) if all(n % factor for factor in range(3, int(n**0.5) + 1, 2)))
    batch = next(n for n in primes if all(length % n for length in lengths if length))
    flat, trees, chance = _Flat(afresh(module), pick).train(training), list[Any](), _generators()
    flat.note = lambda tree: trees.append(tree)
    try:
        with _quiet(), torch.autocast("cpu", enabled=False):
            program = torch.export.export(flat, (_blank(module, batch, *shape),), strict=False)
    except InputError:
        raise
    except Exception as error:  # a user's forward pass may raise anything
        raise InputError(_failure(module, error)) from error
    finally:
        afresh(module)
    if _generators() != chance:
        raise InputError(
            "Its forward pass draws from Python's or NumPy's generator, which a trace cannot see. Use torch's."
        )
    program.graph.eliminate_dead_code()
    known = dict(flat.named_parameters(remove_duplicate=False)) | dict(flat.named_buffers(remove_duplicate=False))
    inputs = {
        spec.arg.name: (spec.target.removeprefix("inner."), (program.constants | known)[spec.target])
        for spec in program.graph_signature.input_specs
        if spec.target is not None
    }
    return Capture(program.graph_module, inputs, trees[-1], batch, training)  # type: ignore[arg-type]


def afresh(module: torch.nn.Module) -> torch.nn.Module:
    """In evaluation mode, by way of training mode, on which modules drop what they have cached from their weights."""
    module.train()
    module.eval()
    return module


def _blank(module: torch.nn.Module, *shape: int) -> torch.Tensor:
    dtype = next((x.dtype for x in module.parameters() if x.is_floating_point()), torch.float32)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        return torch.empty(shape, dtype=dtype)


@contextmanager
def _quiet() -> Iterator[None]:
    """On a failure, PyTorch prints the whole graph so far."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)


def _generators() -> tuple[Any, ...]:
    return random.getstate(), repr(np.random.get_state()[1:3])


def _failure(module: torch.nn.Module, error: Exception) -> str:
    names, path, line = {id(part): name for name, part in module.named_modules()}, "", ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        path = names.get(id(frame.f_locals.get("self")), path)
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            summary = traceback.FrameSummary(frame.f_code.co_filename, number, "")
            line = f" ({summary.filename}, line {number}: {summary.line})"
    place = f"{path or 'its forward pass'}{line}"
    if "DataDependent" in type(error).__name__ or "DynamicOutputShape" in type(error).__name__:
        return f"Its control flow depends on the data, in {place}. Write it with torch.where, or take it out."
    cause = str(error).partition("\n")[0]
    return f"It cannot be traced, in {place}: {cause:.200}. Write that part with PyTorch's own operators."


def _frames(node: Node) -> list[tuple[str, str, str]]:
    """The lines of each `forward` that led to the node, without that of our wrapper."""
    return _FRAME.findall(node.meta.get("stack_trace") or "")[1:]


def scope_of(node: Node) -> tuple[tuple[Call, ...], str]:
    """The calls that the node lies in, and what its own line names its result."""
    stack = list(node.meta.get("nn_module_stack", {}).items())[2:]
    targets = [found[1] if (found := re.match(r"(\w+(?:, \w+)*) [-+*]?= ", code)) else "" for *_, code in _frames(node)]
    targets = targets if len(targets) == len(stack) + 1 else [""] * (len(stack) + 1)
    calls = (
        Call(path.removeprefix("inner.") + "".join(key.partition("@")[1:]), str(kind).rpartition(".")[2], target)
        for (key, (path, kind)), target in zip(stack, targets, strict=False)
    )
    return tuple(calls), targets[-1]


def place_of(node: Node) -> str:
    """The module's path and the user's line."""
    calls = scope_of(node)[0]
    lines = [f" ({file}, line {n}: {code})" for file, n, code in _frames(node) if not file.startswith(_LIBRARIES)]
    return (calls[-1].path.partition("@")[0] if calls else "its forward pass") + "".join(lines[-1:])
