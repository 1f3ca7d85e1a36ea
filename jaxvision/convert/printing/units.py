"""Which of the source's module calls are printed as classes. The others dissolve into their callers."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from jaxvision.ported.program import IMAGES, Call, Program, Ref, Var
from jaxvision.ported.vocabulary import WORDS

_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")
_FEW = 4  # steps, which read better in place than behind a class


@dataclass(eq=False)
class Unit:
    """One call of a class."""

    call: Call
    span: range  # of steps
    items: list["int | Unit"] = field(default_factory=list)
    inputs: list[Ref] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)
    # Filled in as it is printed:
    weights: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each variable's collection and path from here
    constructor: Any = None  # its class's name, and the arguments for this call
    takes_train: bool = False

    def relative(self, path: str) -> str:
        """A module's or a variable's path from here, as one name."""
        own, parts = self.call.path.partition("@")[0].split("."), re.split("[./]", path.partition("@")[0])
        shared = next((n for n, (a, b) in enumerate(zip(own, parts, strict=False)) if a != b), len(own))
        return "_".join(parts[shared:] or parts[-1:])


def users_of(program: Program) -> dict[Ref | Var, list[int]]:
    users: dict[Ref | Var, list[int]] = defaultdict(list)
    for number, step in enumerate(program.steps):
        for operand in (*step.operands(Ref), *step.operands(Var)):
            users[operand].append(number)  # type: ignore[index]
    return users


def divide(program: Program) -> Unit:
    """The model's own unit, with all others below it."""
    steps, users = program.steps, users_of(program)

    def unit(call: Call, span: range) -> Unit:
        read = dict.fromkeys(ref for n in span for ref in steps[n].operands(Ref) if ref.step not in span)
        made = [x for x, readers in users.items() if isinstance(x, Ref) and x.step in span and readers[-1] not in span]
        made += [Ref(span[-1])] * (span.stop == len(steps))
        inputs = sorted(read, key=lambda ref: ref.step not in program.varying)
        return Unit(call, span, inputs=inputs, outputs=sorted(made, key=lambda ref: (-ref.step, ref.part or 0)))

    def items(span: range, depth: int) -> list[int | Unit]:
        found: list[int | Unit] = []
        for path, run in groupby(span, lambda n: [call.path for call in steps[n].scope[depth : depth + 1]]):
            numbers = list(run)
            inner = range(numbers[0], numbers[-1] + 1)
            if not path:
                found += numbers
            elif _is_class(program, users, child := unit(steps[numbers[0]].scope[depth], inner)):
                child.items = items(inner, depth + 1)
                found.append(child)
            else:
                found += items(inner, depth + 1)
        return found

    root = unit(Call("", program.name), range(1, len(steps)))
    root.inputs, root.items = [IMAGES], items(root.span, 0)
    return root


def _is_class(program: Program, users: dict[Ref | Var, list[int]], unit: Unit) -> bool:
    steps = [program.steps[number] for number in unit.span]
    variables = {var for step in steps for var in step.operands(Var)}
    if unit.call.kind in _CONTAINERS or any(number not in unit.span for var in variables for number in users[var]):
        return False
    if not (unit.inputs and unit.inputs[0].step in program.varying and unit.outputs):
        return False
    folders = {var.path.rpartition("/")[0].partition("/")[2] for var in variables}
    is_one_layer = len(folders) <= 1 and all(WORDS[step.word].layer for step in steps if any(step.operands(Var)))
    return len(steps) > _FEW or not is_one_layer
