"""Counts what a compiled GPU program launches, from its text."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?[\w.-]+ = (.*?) ([a-z-]+)\((.*)", re.MULTILINE)
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\]")


class Kernels(NamedTuple):
    """A loop's body counts once."""

    generated: int  # kernels that XLA wrote
    library: int  # calls of cuBLAS and cuDNN
    transposes: int  # generated kernels that reorder an array in memory
    transposed_bytes: int


def count_kernels(text: str) -> Kernels:
    """In optimised HLO, a transpose that moves nothing has become a bitcast, so each one that is left is real."""
    computations = {name: _INSTRUCTION.findall(body) for name, body in _COMPUTATION.findall(text)}
    fused = set(re.findall(r"(?:calls|to_apply)=%?([\w.-]+)", text))
    generated, library, moved = 0, 0, []
    for name in computations.keys() - fused:
        for shape, operation, rest in computations[name]:
            library += operation == "custom-call"
            if operation in ("fusion", "copy", "transpose"):
                callee = re.search(r"calls=%?([\w.-]+)", rest)
                inside = computations[callee[1]] if callee else [(shape, operation, rest)]
                generated += 1
                moved.append(sum(_bytes(shape) for shape, operation, _ in inside if operation == "transpose"))
    return Kernels(generated, library, sum(map(bool, moved)), sum(moved))


def _bytes(shape: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in sides.split(",") if n) for bits, sides in _ARRAY.findall(shape)
    )
