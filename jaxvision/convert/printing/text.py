"""The pieces of a printed line. Whatever comes from a program is a checked identifier or a quoted literal here."""

import builtins
import keyword
import math
import re
import textwrap
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

import flax.linen as nn

from jaxvision import layers
from jaxvision.ported.program import Ref

WIDTH = 120
NO_DEFAULT: Any = object()
RESERVED = {*keyword.kwlist, *dir(builtins), *layers.__all__, "self", "train", "nn", "jnp", "jax", "i", "batch"}
RESERVED |= {"height", "width", "tokens", "channels", "load_variables", "variables_beside", "FROZEN", "Model"}
RESERVED |= {"l", "I", "O", "_"}
MODULE_NAMES = {*dir(nn.Module), "name", "parent", "scope"}


@dataclass(frozen=True)
class Hole:
    """A value that may differ between calls of one class, and is then one of its fields."""

    hint: str  # for the field's name
    value: Any
    keyword: str = ""  # if it is a keyword argument
    default: Any = NO_DEFAULT  # at which such an argument is left out
    in_loop: bool = False  # then `value` has an item for each turn


@dataclass(frozen=True)
class Label:
    """A submodule's name."""

    text: str


@dataclass(frozen=True)
class Loop:
    """Starts a line that is a loop. A hole for its end follows, and then its body."""

    first: int


@dataclass(frozen=True)
class Use:
    """A value, in a place where an expression that binds less tightly than `needs` takes brackets."""

    ref: Ref | str
    needs: int = 0


Line = tuple[Any, ...]  # text, and the four above


def template(line: Line) -> Line:
    return tuple(Hole(part.hint, None, part.keyword) if isinstance(part, Hole) else part for part in line)


def joined(items: Iterable[Iterable[Any]]) -> list[Any]:
    return [part for number, item in enumerate(items) for part in [", "] * (number > 0) + list(item)]


def literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return "-" * (value < 0) + f"jnp.{abs(value)}"
    if isinstance(value, str) and re.fullmatch(r"[\w .,>/-]*", value, re.ASCII):
        return f'"{value}"'
    if isinstance(value, float) and 1e-3 < value < 1 and len(repr(value)) > 12 and round(value**-2) ** -0.5 == value:
        return f"({round(value**-2)}**-0.5)"
    assert isinstance(value, str | int | float | None)
    return ascii(value).replace("e-0", "e-") if isinstance(value, float) else ascii(value)


def identifier(text: str, fallback: str) -> str:
    """`text` with all but ASCII letters, digits and inner underscores taken out."""
    cleaned = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    return cleaned if cleaned[:1].isalpha() else fallback


def unused(name: str, *taken: Container[str]) -> str:
    names = (name if n == 1 else f"{name}{'_' * name[-1].isdigit()}{n}" for n in count(1))
    return next(new for new in names if not any(new in group for group in taken))


def wrapped(line: str) -> list[str]:
    """Breaks a long line inside its widest brackets."""
    if len(line) <= WIDTH:
        return [line]
    depth, groups, commas = 0, list[list[int]](), list[int]()
    for token in re.finditer(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[][(){},]""", line):
        depth -= token[0] in ")]}"
        if (token[0] in "([{)]}" and not depth) or (token[0] == "," and depth == 1):
            commas.append(token.start())
        if token[0] in ")]}" and not depth:
            groups, commas = [*groups, commas], []
        depth += token[0] in "([{"
    if not groups:
        return [line]
    marks, indent = max(groups, key=lambda marks: marks[-1] - marks[0]), line[: len(line) - len(line.lstrip())]
    items = [line[start + 1 : end].strip() for start, end in pairwise(marks)]
    rows = [", ".join(items)]
    if len(items) > 1 and len(indent + rows[0]) + 4 > WIDTH:
        are_numbers = all(re.fullmatch(r"[\w.-]*", item) for item in items)
        rows = (
            textwrap.wrap(rows[0], WIDTH - len(indent) - 4, break_on_hyphens=False)
            if are_numbers
            else [f"{x}," for x in items if x]
        )
    inner = [part for row in rows for part in wrapped(f"{indent}    {row.strip()}")]
    return [line[: marks[0] + 1], *inner, *wrapped(indent + line[marks[-1] :])]
