"""What the checks found. Each result is on disk before the next check ends, so a lost machine loses nothing."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from scripts.markdown import header, line


@dataclass(frozen=True)
class Result:
    group: str  # a row of the summary
    name: str
    outcome: Literal["passed", "failed", "skipped", "not reached"]
    seconds: float = 0.0
    errors: dict[str, float] = field(default_factory=dict)  # measured, by what they are errors of
    table: str = ""  # from the benchmark
    traceback: str = ""

    def append_to(self, log: Path) -> None:
        with log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(self)) + "\n")

    def __str__(self) -> str:
        return f"{self.outcome:11} {self.seconds:4.0f} s  {self.name}\n{self.table}{self.traceback}".rstrip()


def read(log: Path) -> list[Result]:
    """The latest result of each check."""
    every = (Result(**json.loads(row)) for row in log.read_text("utf-8").splitlines())
    return list({result.name: result for result in every}.values())


def report(title: str, results: list[Result]) -> str:
    """Markdown: counts, the largest error of each kind, the benchmark's rows, and the name of all that did not pass."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    worst: dict[str, float] = defaultdict(float)
    tables: dict[str, list[str]] = defaultdict(list)
    for result in results:
        counts[result.group][result.outcome] += 1
        for kind, error in result.errors.items():
            worst[kind] = max(error, worst[kind])
        if rows := result.table.splitlines():
            tables["\n".join(rows[:2])] += rows[2:]
    tables = {
        header(["Checks", "Outcome"]): [
            line([group, ", ".join(f"{n} {outcome}" for outcome, n in seen.items())]) for group, seen in counts.items()
        ],
        header(["Error", "Largest"]): [line([kind, f"{worst[kind]:.2g}"]) for kind in sorted(worst)],
        **tables,
    }
    left = "\n".join(f"- {result.outcome}: `{result.name}`" for result in results if result.outcome != "passed")
    parts = [title, *("\n".join([head, *rows]) for head, rows in tables.items() if rows), left]
    return "\n\n".join(filter(None, parts)) + "\n"
