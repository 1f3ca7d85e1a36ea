"""Reads what `torch.save` writes, without PyTorch and without running anything.

`torch.load(weights_only=True)` rejects a whole file for one harmless object, such as an `argparse.Namespace`. Here
every class and function that a pickle names becomes an inert `Record`, and only the records of tensors are read.
"""

import io
import math
import mmap
import pickle
import pickletools
import re
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from jaxvision.errors import InputError

MOST_OBJECTS, DEEPEST, DEEPEST_TUPLE = 5_000_000, 64, 30
LARGEST_EXPANSION = 20  # of the file's size, by compression or by views that share storage

DTYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
}
EARLY_TENSOR = re.compile(r"torch(\.cuda)?\.\w*Tensor")  # pickled with its state, as in files from 2017
# What a damaged archive or pickle can raise on its way through the standard library and NumPy.
DAMAGE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet, so that an optimiser's state costs nothing."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


Groups = dict[str, dict[str, Stored]]  # tensors by name, under the dotted path of the dictionary that holds them


class Record:
    """Stands in for any object: it notes what the pickle would have passed to it."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.args, record.state, record.entries = args, None, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __call__(self, *args: Any) -> "Record":
        return Record(*args)

    def append(self, item: Any) -> None:
        """Subclasses of list are filled this way."""

    add = append


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self.classes: dict[str, type] = {"collections.OrderedDict": type("Ordered", (OrderedDict,), {})}
        self.storages: dict[str, Any] = {}

    def find_class(self, module: str, name: str) -> type:
        if (full := f"{module}.{name}") not in self.classes:
            self.classes[full] = type("Record", (Record,), {"name": full})
        return self.classes[full]

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the older format keeps a module's source beside its class
            return reference[1]
        self.storages[reference[2]] = reference[1]
        return reference


@contextmanager
def open_torch_file(file: BinaryIO) -> Iterator[tuple[Groups, Any]]:
    """The tensors of a zip or pre-1.6 checkpoint, and the `_metadata` of a bare state dict."""
    budget = LARGEST_EXPANSION * file.seek(0, io.SEEK_END) + (16 << 20)
    file.seek(0)
    with ExitStack() as stack:
        with _reporting_damage():
            zipped = file.read(2) == b"PK"
            file.seek(0)
            root, storage = _read_zip(stack.enter_context(zipfile.ZipFile(file)), budget) if zipped else _read_old(file)
            groups: Groups = {}
            storage = lru_cache(maxsize=None)(storage)
            for group, name, record in _tensor_records(root):
                groups.setdefault(group, {})[name] = stored = _stored(record, storage)
                if (budget := budget - math.prod(stored.shape)) < 0:
                    raise InputError(f"Its tensors claim over {LARGEST_EXPANSION} times its size. Save it anew.")
        yield groups, getattr(root, "_metadata", None)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(
            f"The file is cut short, damaged or not a checkpoint ({error!s:.120}). Download or copy it again."
        ) from error


class _Nesting:
    """Follows the unpickler's stack. Python hashes a tuple by unchecked recursion, so a deep one would crash it.

    A tuple weighs twice its items, which bounds both its depth and the time that shared items take to hash.
    """

    def __init__(self) -> None:
        self.stack: list[int] = []  # each object's weight, or 0 for a mark
        self.memo: dict[int, int] = {}

    def follow(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        stack, name, inputs = self.stack, opcode.name, opcode.stack_before
        if name.endswith(("PUT", "MEMOIZE")):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif name.endswith(("GET", "MARK")):
            stack.append(0 if name == "MARK" else self.memo[argument])
        else:
            taken, below = [], len(inputs)
            if pickletools.markobject in inputs:
                taken, below = list(iter(stack.pop, 0)), inputs.index(pickletools.markobject)
            taken += [stack.pop() for _ in range(below)]
            # Any other result may be the lowest input itself.
            weight = 1 + 2 * sum(taken) if "TUPLE" in name else taken[-1] if taken else 1
            if weight > 1 << DEEPEST_TUPLE:
                raise InputError("Its tuples are nested too deeply. Save the model's state dict alone.")
            stack += [weight] * len(opcode.stack_after)


def _unpickle(data: io.BytesIO | mmap.mmap) -> tuple[Any, _Unpickler]:
    """The next pickle. A dry run comes first, since the unpickler allocates whatever a length or an index claims."""
    start, nesting = data.tell(), _Nesting()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):  # type: ignore[arg-type]
        if count > MOST_OBJECTS:
            raise InputError(f"It holds over {MOST_OBJECTS:,} objects. Save the model's state dict alone.")
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(argument or 0) > count + 1):
            raise pickle.UnpicklingError(f"stray {opcode.name}")
        nesting.follow(opcode, argument)
    size = data.tell() - start
    data.seek(start)
    unpickler = _Unpickler(data.read(size))
    return unpickler.load(), unpickler


def _read_zip(archive: zipfile.ZipFile, budget: int) -> tuple[Any, Callable[[str], bytes]]:
    names = archive.namelist()
    folders = [name.removesuffix("data.pkl") for name in names if name.endswith("/data.pkl")]
    if len(folders) != 1:
        raise InputError("This zip archive is not a checkpoint. If it holds one, unpack it first.")
    if sum(entry.file_size for entry in archive.infolist()) > budget:
        raise InputError(f"It unpacks to over {LARGEST_EXPANSION} times its size. Save it anew with torch.save.")
    for entry in archive.infolist():
        if entry.CRC == 0:  # torch.serialization.set_crc32_options(False); zipfile then has nothing to check
            del entry.CRC
    folder = folders[0]
    if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
        raise InputError("It was saved on a big-endian machine. Load it in PyTorch here, and save it anew.")
    root, _ = _unpickle(io.BytesIO(archive.read(f"{folder}data.pkl")))
    return root, lambda key: archive.read(f"{folder}data/{key}")


def _read_old(file: BinaryIO) -> tuple[Any, Callable[[str], bytes]]:
    """Five pickles (a magic number, a version, the machine, the object, its storages' keys), then the storages."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if _unpickle(data)[0] != 0x1950A86A20F9469CFC6C:
            raise InputError("This pickle is not a checkpoint. Save the model's state dict with torch.save.")
        _, _, (root, unpickler), (keys, _) = (_unpickle(data) for _ in range(4))
        spans, position, end = {}, data.tell(), len(data)
    for key in keys:
        file.seek(position)
        size = struct.unpack("<Q", file.read(8))[0] * _dtype(unpickler.storages[key]).itemsize
        spans[key], position = (position + 8, size), position + 8 + size
        if position > end:
            raise EOFError("a tensor runs past its end")

    def read(key: str) -> bytes:
        file.seek(spans[key][0])
        return file.read(spans[key][1])

    return root, read


def _tensor_records(root: Any) -> Iterator[tuple[str, str, Record]]:
    """Each tensor with its group and name. A whole pickled module is one group, named as its state dict would be."""
    seen: set[int] = set()

    def visit(node: Any, path: tuple[str, ...], group: int | None) -> Iterator[tuple[str, str, Record]]:
        if len(path) > DEEPEST:
            return
        if tensor := _as_tensor(node):
            split = len(path) - 1 if group is None else group
            yield ".".join(path[:split]), ".".join(path[split:]), tensor
        elif isinstance(node, Record | dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, Record) and isinstance(node.state, dict) and "training" in node.state:
                group = len(path) if group is None else group
            for key, child in _children(node):
                if isinstance(key, str | int):
                    yield from visit(child, (*path, str(key)[:1000]), group)

    return visit(root, (), None)


def _as_tensor(node: Any) -> Record | None:
    """The record that describes a tensor's data, under whatever wraps it."""
    if not isinstance(node, Record):
        return None
    if "._rebuild_from_type" in node.name:  # a tensor with attributes
        return _as_tensor(node.args[0](*node.args[2]))
    if re.fullmatch(r"torch\..*\.(_rebuild_parameter\w*|Parameter|Variable)", node.name):
        return _as_tensor((node.state or node.args)[0])
    return node if node.name.startswith("torch._utils._rebuild") or EARLY_TENSOR.fullmatch(node.name) else None


def _children(node: Any) -> Any:
    if not isinstance(node, Record):
        return node.items() if isinstance(node, dict) else enumerate(node)
    state = node.state if isinstance(node.state, dict) else {}
    if "_modules" not in state:
        return (node.entries | state).items()
    members = state["_parameters"] | state["_buffers"] | state["_modules"]
    return members.items()


def _dtype(storage_class: Any) -> np.dtype:
    kind = storage_class.name.rpartition(".")[2].removesuffix("Storage")
    if kind not in DTYPES:
        raise InputError(f"It holds tensors of type {kind}. Save the weights in float32, float16 or bfloat16.")
    return jnp.dtype(DTYPES[kind])


def _stored(record: Record, storage: Callable[[str], bytes]) -> Stored:
    if not record.name.endswith(("._rebuild_tensor", "._rebuild_tensor_v2", "Tensor")):
        return Stored((), partial(_refuse, record.name.rpartition("._rebuild_")[2]))
    (_, storage_class, key, _, _, *view), offset, shape, strides = (record.state or record.args)[:4]
    shape = shape.args[0] if isinstance(shape, Record) else shape  # a torch.Size
    # PyTorch puts off some negations, and saves the numbers as they were with a mark.
    negated = any(isinstance(marks, dict) and marks.get("neg") is True for marks in record.args[6:7])
    offset += view[0][1] if view and view[0] else 0  # the older format may name a slice of a storage
    if not all(type(n) is int and 0 <= n < 1 << 48 for n in (offset, *shape, *strides)) or len(shape) > 32:
        raise ValueError("a tensor has an impossible shape")

    def read() -> np.ndarray:
        with _reporting_damage():
            dtype = _dtype(storage_class)  # NumPy checks that the view stays inside the buffer
            size = dtype.itemsize
            values = np.ndarray(shape, dtype, storage(key), offset * size, [n * size for n in strides])
            return np.asarray(-values) if negated else values

    return Stored(tuple(shape), read)


def _refuse(kind: str) -> np.ndarray:
    raise InputError(f"It holds a tensor of kind {kind}. Save plain float32, float16 or bfloat16 weights.")
