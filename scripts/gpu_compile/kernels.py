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

    def opened(shape: str, operation: str, rest: str) -> list[tuple[str, str]]:
        callee = re.search(r"calls=%?([\w.-]+)", rest)
        return (
            [part for inner in computations[callee[1]] for part in opened(*inner)] if callee else [(shape, operation)]
        )

    launched = [
        opened(*instruction)
        for name in computations.keys() - fused
        for instruction in computations[name]
        if instruction[1] in ("custom-call", "fusion", "copy", "transpose")
    ]
    generated = [parts for parts in launched if not {"custom-call", "convolution"} & {name for _, name in parts}]
    moved = [sum(_bytes(shape) for shape, operation in parts if operation == "transpose") for parts in generated]
    return Kernels(len(generated), len(launched) - len(generated), sum(map(bool, moved)), sum(moved))


def _bytes(shape: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in sides.split(",") if n) for bits, sides in _ARRAY.findall(shape)
    )
