"""Runs of like lines, whose submodules are numbered in order, become loops."""

import re
from dataclasses import replace

from jaxvision.convert.printing.text import Hole, Label, Line, template

_LONGEST_BODY = 6


def looped(lines: list[Line]) -> list[Line]:
    result, start = [], 0
    while start < len(lines):
        periods = (period for period in range(1, _LONGEST_BODY + 1) if start + 2 * period <= len(lines))
        loops = (_loop(lines, start, period, place) for period in periods for place in (-1, -2, 0))
        line, length = next(filter(None, loops), (lines[start], 1))
        result.append(line)
        start += length
    return result


def _loop(lines: list[Line], start: int, period: int, place: int) -> tuple[Line, int] | None:
    """The loop that begins here, and how many lines it stands for. It counts the number at `place` in each label."""
    turns, first = [_turn(lines[start : start + period], place)], None
    if turns[0] is None or not any(isinstance(part, Label) for part in lines[start]):
        return None
    first, body = turns.pop()  # type: ignore[misc]
    bodies = [body]
    while (turn := _turn(lines[start + len(bodies) * period :][:period], place)) is not None:
        if turn[0] != first + len(bodies) or template(turn[1]) != template(body):
            break
        bodies.append(turn[1])
    # Turns that differ read their values from tuples. One odd turn at the start is better left outside.
    is_even = bodies[1:] == bodies[:-1]
    if not is_even and (first or (len(bodies) > 2 and bodies[2:] == bodies[1:-1])):
        bodies = bodies[: next(n for n, other in enumerate(bodies) if other != body)]
    if len(bodies) < 2:
        return None
    parts = (
        replace(same[0], value=tuple(x.value for x in same), turns=len(bodies))
        if isinstance(same[0], Hole)
        else same[0]
        for same in zip(*bodies, strict=True)
    )
    header = f"for i in range({f'{first}, ' * bool(first)}", Hole("depth", first + len(bodies)), "):"
    return (*header, *parts), len(bodies) * period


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
