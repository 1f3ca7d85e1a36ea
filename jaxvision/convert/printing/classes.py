"""Calls of one class of the source share a printed class. What differs between them becomes its fields."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import cycle, groupby
from typing import Any

from jaxvision.convert.printing.text import (
    MODULE_NAMES,
    NO_DEFAULT,
    RESERVED,
    Hole,
    Label,
    Line,
    Loop,
    identifier,
    literal,
    template,
    unused,
)
from jaxvision.convert.printing.units import Unit
from jaxvision.ported.program import Batch

_MOST_SWITCHES = 4
_SIZES = ("size", "features", "groups")  # hints of values that often follow from the input's shape or from each other
_LENGTHS = {"height": "x.shape[1]", "width": "x.shape[2]", "tokens": "x.shape[1]", "channels": "x.shape[-1]"}
Values = dict[Unit, Any]
Row = dict[Unit, Line]  # one line, in each call that has it


@dataclass
class _Field:
    hint: str
    values: Values
    default: Any = NO_DEFAULT


@dataclass
class Class:
    name: str
    inputs: list[str]
    shapes: dict[Unit, tuple[int | Batch, ...]] = field(default_factory=dict)  # of each call's first input
    rows: list[Row] = field(default_factory=list)
    fields: dict[str, _Field] = field(default_factory=dict)
    lengths: dict[str, str] = field(default_factory=dict)  # the input's lengths that it reads, and how
    side: Iterator[str] = field(init=False)  # what a line calls the sides of a square map, in turn

    def adopt(self, unit: Unit, inputs: list[str], shape: tuple[int | Batch, ...], lines: list[Line]) -> bool:
        """Takes in another call, unless that would need too many switches. Each call's lines stay in their order."""
        theirs = [template(next(iter(row.values()))) for row in self.rows]
        matcher, rows = SequenceMatcher(None, theirs, list(map(template, lines)), autojunk=False), list[Row]()
        for tag, a, b, c, d in matcher.get_opcodes():
            if tag == "equal":
                rows += [row | {unit: line} for row, line in zip(self.rows[a:b], lines[c:d], strict=True)]
            else:
                rows += [*self.rows[a:b], *({unit: line} for line in lines[c:d])]
        switches = {frozenset(row) for row in rows if len(row) <= len(self.shapes)}
        forms = {tuple(isinstance(length, Batch) for length in x) for x in (shape, *self.shapes.values())}
        if self.shapes and (
            inputs != self.inputs or len(forms) > 1 or len(switches) > _MOST_SWITCHES or matcher.ratio() < 0.5
        ):
            return False
        self.rows, self.shapes[unit] = rows, shape
        return True

    def source(self, is_root: bool) -> list[str]:
        """Its lines. Each call is told how to construct it."""
        for row in self.rows:  # a call without some dropout has it at a rate of zero
            match next(iter(row.values())):
                case (str(start), Hole("dropout" | "drop_path") as rate, end) if re.fullmatch(
                    r"(\w+) = \w+\(\1, ", start
                ):
                    row |= {unit: (start, replace(rate, value=0.0), end) for unit in self.shapes if unit not in row}
        body, before = list[str](), None
        for members, rows in groupby(self.rows, set):
            group = list(rows)
            lines = [line for row in group for line in self._line(row).split("\n")]
            if len(members) < len(self.shapes):
                is_else = before is not None and members == self.shapes.keys() - before
                lines = ["else:" if is_else else f"if {self._switch(members, group)}:", *(f"    {x}" for x in lines)]
                members = set() if is_else else members
            body, before = body + lines, members if 0 < len(members) < len(self.shapes) else None
        if (
            len(body) > 1
            and (found := re.fullmatch(r"return (\w+)", body[-1]))
            and body[-2].startswith(f"{found[1]} = ")
        ):
            body[-2:] = [f"return {body[-2].partition(' = ')[2]}"]
        takes_train = is_root or _mentions("train", body)
        if _mentions("batch", body):
            self._read_batch()
        body = [*(f"{name} = {how}" for name in ("batch", *_LENGTHS) if (how := self.lengths.get(name))), *body]

        fields = sorted(self.fields.items(), key=lambda item: item[1].default is not NO_DEFAULT)
        for unit in self.shapes:
            holes = [Hole(x.hint, x.values.get(unit, x.default), name, x.default) for name, x in fields]
            unit.constructor, unit.takes_train = (self.name, holes), takes_train
        parameters = [f"{name}: jax.Array" for name in self.inputs] + [
            f"train: bool{' = False' * is_root}"
        ] * takes_train
        declared = [
            f"{name}: {_type(x)}" + ("" if x.default is NO_DEFAULT else f" = {literal(x.default)}")
            for name, x in fields
        ]
        head = [*declared, *[""] * bool(declared), "@nn.compact", f"def __call__(self, {', '.join(parameters)}):"]
        return [f"class {self.name}(nn.Module):", *(f"    {x}".rstrip() for x in head), *(f"        {x}" for x in body)]

    def _line(self, row: Row) -> str:
        columns = [dict(zip(row, parts, strict=True)) for parts in zip(*row.values(), strict=True)]
        first, text, tables = next(iter(row.values()))[0], "", dict[str, str]()
        self.side = cycle(("height", "width"))
        for column in columns[2 * isinstance(first, Loop) :]:
            part = next(iter(column.values()))
            if isinstance(part, Hole):
                value = self._value(part, {unit: hole.value for unit, hole in column.items()}, tables)
                part = "" if value is None else f", {part.keyword}={value}" if part.keyword else value
            part = literal(part.text) if isinstance(part, Label) else part
            text += part.removeprefix(", ") if text.endswith("(") else part
        if not isinstance(first, Loop):
            return text
        if not tables:
            end = self._spelt(Hole("depth", None), {unit: hole.value for unit, hole in columns[1].items()})
            return f"for i in range({f'{first.first}, ' * bool(first.first)}{end}):{text}"
        names, values = ", ".join(tables.values()), ", ".join(tables)
        names, values = (names, values) if len(tables) == 1 else (f"({names})", f"zip({values}, strict=True)")
        return f"for i, {names} in enumerate({values}{f', {first.first}' * bool(first.first)}):{text}"

    def _value(self, hole: Hole, values: Values, tables: dict[str, str]) -> str | None:
        """How the class spells it, or None for a keyword at its default. `tables` names what a loop goes through."""
        if hole.in_loop and any(len(set(map(repr, turns))) > 1 for turns in values.values()):
            table = self._spelt(Hole(f"{hole.hint}_by_block", None), values)
            words = {x for row in self.rows for line in row.values() for x in re.findall(r"\w+", str(line[0]))}
            name = "rate" if hole.hint.startswith("drop") else hole.hint
            return tables.setdefault(table, unused(name, tables.values(), RESERVED, words, self.inputs))
        values = {unit: value[0] if hole.in_loop else value for unit, value in values.items()}
        return None if all(repr(x) == repr(hole.default) for x in values.values()) else self._spelt(hole, values)

    def _spelt(self, hole: Hole, values: Values) -> str:
        if len(set(map(repr, values.values()))) == 1:
            return literal(next(iter(values.values())))
        known = {f"self.{name}": x for name, x in self.fields.items() if values.keys() <= x.values.keys()}
        lengths = self._lengths(hole.hint) if hole.hint in _SIZES else {}
        related = {name: x.values for name, x in known.items() if _kind(x.hint) == _kind(hole.hint)}
        if hole.hint == "padding":
            related |= {f"{n} // 2": _halves(x.values) for n, x in known.items() if x.hint == "kernel_size"}
        for form, factor in _forms(lengths | related, values, scaled=hole.hint in _SIZES):
            form = next(self.side) if form == "height" and lengths["height"] == lengths.get("width") else form
            self.lengths |= {name: _LENGTHS[name] for name in form.split(" * ") if form in lengths}
            return factor.format(form)
        default = hole.default if hole.default is not NO_DEFAULT or len(values) == len(self.shapes) else None
        name = unused(hole.hint, self.fields, MODULE_NAMES)
        self.fields[name] = _Field(hole.hint, values, default)
        return f"self.{name}"

    def _lengths(self, hint: str) -> dict[str, Values]:
        ndim = len(next(iter(self.shapes.values())))
        axes = {4: {"height": 1, "width": 2}, 3: {"tokens": 1}}.get(ndim, {}) if hint == "size" else {}
        axes |= {"channels": -1} if ndim else {}
        found: dict[str, Values] = {
            name: {unit: shape[axis] for unit, shape in self.shapes.items()} for name, axis in axes.items()
        }
        found = {name: values for name, values in found.items() if all(type(x) is int for x in values.values())}
        for a, b in ("height", "width"), ("tokens", "tokens"):
            found |= (
                {f"{a} * {b}": {x: found[a][x] * found[b][x] for x in self.shapes}} if {a, b} <= found.keys() else {}
            )
        return found

    def _read_batch(self) -> None:
        axis = next(n for n, x in enumerate(next(iter(self.shapes.values()))) if isinstance(x, Batch))
        times = {unit: shape[axis].times for unit, shape in self.shapes.items()}  # type: ignore[union-attr]
        divisor = self._spelt(Hole("copies", None), times)
        self.lengths["batch"] = f"x.shape[{axis}]" + f" // {divisor}" * (divisor != "1")

    def _switch(self, members: set[Unit], rows: list[Row]) -> str:
        values = {unit: unit in members for unit in self.shapes}
        for name, x in self.fields.items():
            if (
                x.hint.startswith("has_")
                and x.values.keys() == values.keys()
                and len({x.values[unit] == on for unit, on in values.items()}) == 1
            ):
                return "not " * (x.values != values) + f"self.{name}"
        parts = [part for row in rows for part in next(iter(row.values()))]
        labels = [re.sub(r"_?\d+$", "", part.text) for part in parts if isinstance(part, Label)]
        words = re.findall(r"(\w+)\(", "".join(part for part in parts if isinstance(part, str)))
        sums = ["shortcut"] * any(isinstance(part, str) and " + " in part for part in parts)
        subject = identifier(next(filter(None, [*labels, *words, *sums]), ""), "extra").lower()
        name = unused(f"has_{subject}", self.fields, MODULE_NAMES)
        self.fields[name] = _Field(name, values, False)
        return f"self.{name}"


def _kind(hint: str) -> str:
    """Fields of one kind may stand for each other."""
    return "size" if hint in _SIZES else "has" if hint.startswith("has_") else hint


def _halves(values: Values) -> Values:
    return {unit: value // 2 if type(value) is int else None for unit, value in values.items()}


def _forms(candidates: dict[str, Values], values: Values, scaled: bool) -> list[tuple[str, str]]:
    """The known quantities that give these values, with how: as they are first, then as multiples or parts."""
    same, others = [], []
    for name, known in candidates.items():
        pairs = [(known[unit], value) for unit, value in values.items()]
        if all(repr(a) == repr(b) for a, b in pairs):
            same.append((name, "{}"))
        elif scaled and all(type(a) is int and type(b) is int and a > 0 and b > 0 for a, b in pairs):
            up, down = pairs[0][1] // pairs[0][0], pairs[0][0] // pairs[0][1]
            others += [(name, f"{up} * {{}}")] * all(a * up == b for a, b in pairs)
            others += [(name, f"{{}} // {down}")] * all(b * down == a for a, b in pairs)
    return same + others


def _mentions(name: str, lines: list[str]) -> bool:
    return any(re.search(rf"\b{name}\b", re.sub(r'"[^"]*"', "", line)) for line in lines)


def _type(x: _Field) -> str:
    kinds = {type(value).__name__ for value in (*x.values.values(), *[x.default] * (x.default is not NO_DEFAULT))}
    return " | ".join(sorted(kinds - ({"int"} if "float" in kinds else set()), key=str.swapcase)).replace(
        "NoneType", "None"
    )


def class_name(kind: str, taken: set[str]) -> str:
    name = identifier(kind, "Block")
    return unused(f"{name}Block" if name in RESERVED else name, taken)
