"""One unit as lines: its weights declared, short steps joined, and values named."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jaxvision.convert.printing.expressions import ATOM, argument, constructor, expression
from jaxvision.convert.printing.text import (
    RESERVED,
    Hole,
    Label,
    Line,
    Use,
    identifier,
    joined,
    literal,
    template,
    unused,
)
from jaxvision.convert.printing.units import Unit
from jaxvision.errors import InputError
from jaxvision.ported.program import Program, Ref, Step, Var
from jaxvision.ported.vocabulary import WORDS

_LONGEST = 72  # characters of an expression that is made of several steps, numbers aside
_SHORTCUTS = ("identity", "shortcut", "residual", "res")


@dataclass
class _Statement:
    targets: list[Ref | str]
    parts: list[Any]
    name: str = ""  # what the source calls it
    binding: int = ATOM
    has_layer: bool = False
    alone: bool = False
    key: Any = None

    @property
    def uses(self) -> list[Ref | str]:
        return [part.ref for part in self.parts if isinstance(part, Use)]


@dataclass
class Body:
    """Writes the statements of a unit whose children have their classes already."""

    program: Program
    users: dict[Ref | Var, list[int]]
    counts: dict[int, int]  # of parts, for each step that gives several
    unit: Unit
    statements: list[_Statement] = field(default_factory=list)
    labels: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for item in self.unit.items:
            self._child(item) if isinstance(item, Unit) else self._step(item, self.program.steps[item])
        self.statements.append(_Statement([], joined([Use(ref)] for ref in self.unit.outputs), alone=True))
        seen: Counter[Line] = Counter()
        for statement in self.statements:
            form = template(tuple(Use if isinstance(part, Use) else part for part in statement.parts))
            seen[form] += 1
            statement.key = form, seen[form]

    @cached_property
    def links(self) -> set[tuple[Any, Any]]:
        """Which statement reads which, in terms that other calls of the class share."""
        makers = {target: statement.key for statement in self.statements for target in statement.targets}
        return {(makers.get(ref), statement.key) for statement in self.statements for ref in statement.uses}

    def lines(self, calls: list["Body"], taken: set[str]) -> tuple[list[str], list[Line]]:
        """The names of its inputs, and its lines. `calls` are all of its class, and `taken` the names of classes.

        Two statements are joined only if they would be in every call that has either, so that the calls stay alike.
        """
        keys = [{key for link in call.links for key in link} for call in calls]
        common = {
            x for x in self.links if all(x in c.links or k.isdisjoint(x) for c, k in zip(calls, keys, strict=True))
        }
        return _named(self.unit.inputs, _joined(self.statements, common), RESERVED | taken)

    def _label(self, path: str) -> str:
        name = re.sub(r"\W", "_", self.unit.relative(path), flags=re.ASCII) or "layer"
        self.labels.add(label := unused(name, self.labels))
        return label

    def _child(self, child: Unit) -> None:
        label, (kind, fields) = self._label(child.call.path), child.constructor
        self.unit.weights |= {path: (collection, label, *rest) for path, (collection, *rest) in child.weights.items()}
        arguments = [*joined([Use(ref)] for ref in child.inputs), ", train" * child.takes_train]
        parts = [f"{kind}(", *fields, ", name=", Label(label), ")(", *arguments, ")"]
        self.statements.append(_Statement([*child.outputs], parts, self._target(child.span[-1]), alone=True))

    def _target(self, number: int) -> str:
        """What this unit's own line calls the value."""
        step = self.program.steps[number]
        depth = next((n + 1 for n, call in enumerate(step.scope) if call.path == self.unit.call.path), 0)
        return step.scope[depth].target if depth < len(step.scope) else step.target

    def _step(self, number: int, step: Step) -> None:
        targets: list[Ref | str] = [Ref(number, n) for n in range(self.counts.get(number, 0))] or [Ref(number)]
        if step.args and isinstance(step.args[0], Var):
            self._declare(step.args[0].path)
        if layer := self._layer(step):
            train = [", ", *argument(step.options["train"])] if step.word == "batch_norm" else []
            parts = [*layer, "(", *argument(step.args[0]), *train, ")"]
            self.statements.append(_Statement(targets, parts, self._target(number), has_layer=True))
            return
        if step.word == "batch_norm":
            raise InputError("It has a BatchNorm whose weights are computed or shared, which cannot be printed.")
        for var in step.operands(Var):
            self._declare(var.path)
        parts, binding = expression(step)
        parts += ["[0]"] * (self.counts.get(number) == 1)
        alone = number in self.counts or step.word in ("dropout", "drop_path")
        self.statements.append(_Statement(targets, parts, self._target(number), binding, alone=alone))

    def _layer(self, step: Step) -> list[Any] | None:
        """The layer that can hold the step's weights, if they are parameters that only such steps read."""
        leaves = ("scale", "bias", "mean", "var") if step.word.endswith("norm") else ("kernel", "bias")
        weights = {leaf: x for leaf, x in zip(leaves, step.args[1:], strict=False) if x is not None}
        if not (WORDS[step.word].layer and weights and all(isinstance(x, Var) for x in weights.values())):
            return None
        places = {x.path: ("batch_stats" if leaf in leaves[2:] else "params", leaf) for leaf, x in weights.items()}
        readers = [self.program.steps[number] for x in weights.values() for number in self.users[x]]
        is_alike = all((x.word, x.args[1:], x.options) == (step.word, step.args[1:], step.options) for x in readers)
        if not (is_alike and all(path.startswith(collection) for path, (collection, _) in places.items())):
            return None
        first = next(iter(places))
        if first not in self.unit.weights:
            label = self._label(first.partition("/")[2].rpartition("/")[0])
            self.unit.weights |= {path: (collection, label, leaf) for path, (collection, leaf) in places.items()}
            parts = constructor(step, self.program.tensors[first].shape, label)
            if len(readers) == len(weights):
                return parts
            self.statements.append(_Statement([first], parts, label, alone=True))
        return [Use(first)]

    def _declare(self, path: str) -> None:
        if path in self.unit.weights:
            return
        (collection, _, rest), tensor = path.partition("/"), self.program.tensors[path]
        label, shape = self._label(rest), argument(tensor.shape, "size")
        self.unit.weights[path] = collection, label
        if collection == "params":
            parts = ["self.param(", Label(label), ", nn.initializers.normal(0.02), ", *shape, ")"]
        else:
            blank = {"float": "jnp.nan", "int32": "0", "bool": "False"}[tensor.dtype]
            parts = [
                f"self.variable({literal(collection)}, ",
                Label(label),
                ", jnp.full, ",
                *shape,
                f", {blank}).value",
            ]
        self.statements.append(_Statement([path], parts, label, alone=True))


def _joined(statements: list[_Statement], links: set[tuple[Any, Any]]) -> list[_Statement]:
    """A value that is read once moves into its reader, where that stays short and hides no name and no layer."""
    reads = Counter(ref for statement in statements for ref in statement.uses)
    movable: dict[Ref | str, _Statement] = {}
    moved = set()
    for statement in statements:
        for place, part in reversed(list(enumerate(statement.parts))):
            source = movable.get(part.ref) if isinstance(part, Use) and not statement.alone else None
            if (
                source is None
                or (source.key, statement.key) not in links
                or (source.name and statement.name and source.name != statement.name)
            ):
                continue
            is_plain = not source.has_layer or (not statement.has_layer and len(statement.uses) == 1)
            if is_plain and _length(source.parts) + _length(statement.parts) <= _LONGEST:
                statement.parts[place : place + 1] = (
                    ["(", *source.parts, ")"] if source.binding < part.needs else source.parts
                )
                statement.has_layer |= source.has_layer
                moved.add(id(source))
        if not statement.alone and reads[statement.targets[0]] == 1:
            movable[statement.targets[0]] = statement
    return [statement for statement in statements if id(statement) not in moved]


def _length(parts: list[Any]) -> int:
    return sum(
        len(part) if isinstance(part, str) else 0 if isinstance(part, Hole) and part.keyword else 4 for part in parts
    )


def _named(inputs: list[Ref], statements: list[_Statement], taken: set[str]) -> tuple[list[str], list[Line]]:
    """A value takes the source's name for it, or else that of a value which it is the last to read."""
    names: dict[Ref | str, str] = {ref: "x" if not n else f"x{n + 1}" for n, ref in enumerate(inputs)}
    last = {ref: number for number, statement in enumerate(statements) for ref in statement.uses}
    live, lines = set(names.values()), []
    for number, statement in enumerate(statements):
        parts = [names[part.ref] if isinstance(part, Use) else part for part in statement.parts]
        dying = [ref for ref in dict.fromkeys(statement.uses) if last[ref] == number]
        live -= {names[ref] for ref in dying}
        given = statement.name.split(", ")
        given = given if len(given) == len(statement.targets) else [""] * len(statement.targets)
        for target, name in zip(statement.targets, given, strict=True):
            name = identifier(name, "weights" if isinstance(target, str) else "")
            choices = [name] * (bool(name) and name not in _SHORTCUTS)
            choices += (
                []
                if isinstance(target, str)
                else [*(names[ref] for ref in dying if isinstance(ref, Ref)), name, "y", "z"]
            )
            free = (x for x in choices if x and x not in live and x not in taken)
            names[target] = next(free, unused(name or "y", live, taken)) if target in last else "_"
            live.add(names[target])
        left = ", ".join(names[target] for target in statement.targets)
        lines.append((f"{left} = " if left else "return ", *parts))
    return [names[ref] for ref in inputs], list(map(_tidy, lines))


def _tidy(line: Line) -> Line:
    """With neighbouring pieces of text as one."""
    parts: list[Any] = []
    for part in line:
        if parts and isinstance(part, str) and isinstance(parts[-1], str):
            parts[-1] += part.removeprefix(", ") if parts[-1].endswith("(") else part
        else:
            parts.append(part)
    return tuple(parts)
