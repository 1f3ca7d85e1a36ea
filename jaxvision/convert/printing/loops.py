"""Runs of like lines, whose submodules are numbered in order, become loops."""

import re
from dataclasses import replace

from jaxvision.convert.printing.text import Hole, Label, Line, Loop, template

_LONGEST_BODY = 6


def looped(lines: list[Line], is_only: bool) -> list[Line]:
    """Unless this is the only call of its class, even two turns that differ make a loop, as longer calls have."""
    result, start = [], 0
    while start < len(lines):
        periods = range(1, _LONGEST_BODY + 1)
        loops = (_loop(lines[start:], period, place, is_only) for period in periods for place in (-1, -2, 0))
        line, length = next(filter(None, loops), (lines[start], 1))
        result.append(line)
        start += length
    return result


def _loop(lines: list[Line], period: int, place: int, is_only: bool) -> tuple[Line, int] | None:
    """The loop that these lines begin with, and how many it stands for. It counts the number at `place` in a label."""
    opening = _turn(lines[:period], place)
    if opening is None or not any(isinstance(part, Label) for part in lines[0]):
        return None
    first, bodies = opening[0], [opening[1]]
    while (turn := _turn(lines[len(bodies) * period :][:period], place)) is not None:
        if turn[0] != first + len(bodies) or template(turn[1]) != template(bodies[0]):
            break
        bodies.append(turn[1])
    # A first turn that differs from all the others in more than a rate is better left outside.
    odd, *rest = ([x for x in body if isinstance(x, Hole) and x.hint != "drop_path"] for body in bodies)
    if not rest or (odd != rest[0] and rest[1:] == rest[:-1] and (is_only or len(rest) > 1)):
        return None
    varying = sum(len(set(map(repr, same))) > 1 for same in zip(odd, *rest, strict=True))
    if (period > 1 and (varying or (first and len(bodies) < 3))) or (is_only and varying > 2):
        return None  # it would read worse than the lines do
    parts = (
        replace(same[0], value=tuple(x.value for x in same), in_loop=True) if isinstance(same[0], Hole) else same[0]
        for same in zip(*bodies, strict=True)
    )
    return (Loop(first), Hole("depth", first + len(bodies)), *parts), len(bodies) * period


def _turn(lines: list[Line], place: int) -> tuple[int, Line] | None:
    """The number that all labels of these lines share, and the lines as a loop's body."""
    numbers, body = set(), list[object]()
    for line in lines:
        body.append("\n    ")
        for part in line:
            if isinstance(part, Label):
                found = list(re.finditer(r"(?<!\d)(0|[1-9]\d{0,5})(?!\d)", part.text))
                if not -len(found) <= place < len(found):
                    return None
                numbers.add(int(found[place][0]))
                part = f'f"{part.text[: found[place].start()]}{{i}}{part.text[found[place].end() :]}"'
            body.append(part)
    return (numbers.pop(), tuple(body)) if len(numbers) == 1 else None
