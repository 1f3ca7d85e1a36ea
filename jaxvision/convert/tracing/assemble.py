"""From the steps of both modes to one program: merged, tidied, and divided into stages."""

from collections import Counter
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from jaxvision.ported.heads import find_heads
from jaxvision.ported.program import TRAIN, Program, Ref, Step, Var, renumbered

_IDLE = ("dropout", "drop_path")  # in evaluation


def merged(training: list[Step], evaluation: list[Step]) -> list[Step]:
    """Steps that the modes share appear once. Where they read different values, a step chooses by the mode.

    Any alignment gives a right program, since a step that only one mode needs is never read in the other.
    """
    steps: list[Step] = []
    numbers: tuple[dict[int, int], dict[int, int]] = {}, {}

    def either(first: Any, second: Any, step: Step) -> Any:
        plain = first
        while isinstance(plain, Ref) and plain != second and steps[plain.step].word in _IDLE:
            plain = steps[plain.step].args[0]
        if plain == second or not isinstance(first, Ref):
            return first
        steps.append(Step("either", (TRAIN, first, second), scope=step.scope))
        return Ref(len(steps) - 1)

    matcher = SequenceMatcher(None, list(map(_outline, training)), list(map(_outline, evaluation)), autojunk=False)
    for tag, *bounds in matcher.get_opcodes():
        spans = range(*bounds[:2]), range(*bounds[2:])
        if tag == "equal":
            for i, j in zip(*spans, strict=True):
                step, others = renumbered(training[i], numbers[0]), renumbered(evaluation[j], numbers[1]).operands(Ref)
                step = step.mapped(lambda x, s=step, o=others: either(x, next(o), s) if isinstance(x, Ref) else x)  # type: ignore[misc]
                numbers[0][i] = numbers[1][j] = len(steps)
                steps.append(step)
            continue
        for mode, span, known in zip((training, evaluation), spans, numbers, strict=True):
            for number in span:
                steps.append(renumbered(mode[number], known))
                known[number] = len(steps) - 1
    return steps


def _outline(step: Step) -> str:
    """What two steps must share to become one. Whether they train is up to the mode."""
    options = {name: value for name, value in step.options.items() if name not in ("train", "rate")}
    blank = replace(step, options=options, target="", scope=tuple(call._replace(target="") for call in step.scope))
    return repr(blank.mapped(lambda leaf: Ref if isinstance(leaf, Ref) else leaf))


def tidied(steps: list[Step]) -> list[Step]:
    """Without the steps that the output does not need."""
    needed = {0, len(steps) - 1}
    for number in range(len(steps) - 1, 0, -1):
        if number in needed:
            needed |= {ref.step for ref in steps[number].operands(Ref)}
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    return [renumbered(steps[old], numbers) for old in numbers]


def finished(program: Program) -> Program:
    """Ends with the output's own step, and knows its heads, its stages and what is frozen."""
    *steps, output = program.steps
    if output.args[0] != Ref(len(steps) - 1) or len(steps) == 1:
        steps.append(Step("index", output.args))
    learning = _learning(steps)
    still = {
        path: x._replace(frozen=True)
        for path, x in program.tensors.items()
        if path.startswith("params/") and path not in learning
    }
    program = replace(program, steps=tuple(steps), tensors={**program.tensors, **still})
    program = replace(program, heads=find_heads(program) if program.classes else ())
    return replace(program, stages=_stages(program))


def _learning(steps: list[Step]) -> set[str]:
    """The tensors that a gradient reaches. PyTorch's optimisers pass over the others, and do not even decay them."""
    reached, paths = {len(steps) - 1}, set()
    for number, step in reversed(list(enumerate(steps))):
        if number in reached and step.word != "jax.lax.stop_gradient":
            read = replace(step, args=step.args[:2]) if step.word == "either" else step
            reached |= {ref.step for ref in read.operands(Ref)}
            paths |= {var.path for var in read.operands(Var)}
    return paths


def _stages(program: Program, depth: int = 1) -> dict[str, int]:
    """The children of the source, each ending where a single activation carries all that is known of the images."""
    steps, cuts = program.steps, _cuts(program)
    end = program.heads[0] if program.heads else len(steps)
    weighted = [n for n in range(end) if any(var.path.startswith("params/") for var in steps[n].operands(Var))]
    stages: dict[str, int] = {}
    seen: Counter[str] = Counter()

    def child(number: int) -> str:
        return "".join(call.path for call in steps[number].scope[:depth][-1:])

    for path, group in groupby(range(1, end), child):
        run = set(group)
        if path and (last := max(cuts & run, default=0)) >= max(run.intersection(weighted), default=1):
            name = "pre_head" if path == "head" else path.partition("@")[0]
            seen[name] += 1
            stages[name if seen[name] == 1 else f"{name}_{seen[name]}"] = last
    if not (program.classes and weighted):
        return stages
    # Weights after the last child get a stage too, so that a frozen body's output can be computed once.
    if program.heads and weighted[-1] > max(stages.values(), default=0):
        after = [cut for cut in cuts if weighted[-1] <= cut < end]
        stages |= {"pre_logits": max(after)} if after else {}

    # A wrapper's only child would leave nothing to choose when freezing or explaining, so its own children count.
    only, *others = {steps[n].scope[:depth] for n in weighted}
    if others or len(steps[weighted[-1]].scope) <= depth:
        return stages
    pools = any(steps[n].word == "mean" and child(n) == only[-1].path for n in range(weighted[-1], end))
    if only[-1].kind == "Sequential" and not pools:
        return stages
    names = {number: name for name, number in (_stages(program, depth + 1) | stages).items()}
    return {names[number]: number for number in sorted(names)}


def _cuts(program: Program) -> set[int]:
    """The steps whose result has a row for each image, and is all that later steps read of the images."""
    steps, varying = program.steps, program.varying
    last_use = {ref.step: n for n, step in enumerate(steps) for ref in step.operands(Ref) if ref.step in varying}
    cuts, reach = set(), 0
    for number in range(1, len(steps) - 1):
        reach = max(reach, last_use.get(number - 1, 0))
        if number in varying and reach <= number and steps[number].has_rows:
            cuts.add(number)
    return cuts
