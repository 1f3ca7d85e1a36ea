"""Benchmarks jaxvision beside PyTorch's fastest mode, on the GPU if JAX finds one. Run nothing else meanwhile."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import tyro

from jaxvision.cli.process import ALLOCATOR
from scripts.benchmark import steps


def main(
    models: tuple[str, ...] = ("lenet5", "alexnet", "vgg16", "vit_b16", "resnet50"),
    work: tuple[Literal["train", "infer"], ...] = ("train", "infer"),
    dtypes: tuple[Literal["float32", "bfloat16"], ...] = ("float32", "bfloat16"),
    batch: int | None = None,
    rounds: int = 5,
    seconds: float = 0.3,
    together: int | None = None,
    out: Path = Path("runs/benchmark"),
) -> None:
    """Prints a Markdown table row by row, and keeps it in OUT.md and every reading in OUT.json.

    Args:
        models: which models to time.
        work: the training step, inference, or both.
        dtypes: which of the standard rows to keep.
        batch: a batch size to use instead of the standard ones.
        rounds: how many turns each side takes.
        seconds: the length of a turn.
        together: how many rows compile at once. By default, one for every three cores.
        out: the results' path, without a suffix.
    """
    os.environ.update(GLIBC_TUNABLES=ALLOCATOR, XLA_PYTHON_CLIENT_PREALLOCATE="false")  # for both sides alike
    machine = json.loads(subprocess.check_output([sys.executable, "-m", "scripts.benchmark.jax_side"]))
    cases = [c for c in steps.cases(machine["device"], models, batch) if c.work in work and c.dtype in dtypes]
    together = together or max(1, (os.cpu_count() or 1) // 3)
    out.parent.mkdir(parents=True, exist_ok=True)

    rows: list[dict[str, Any]] = []
    lines = [_line(steps.HEADER), _line(["---"] * len(steps.HEADER))]
    print(json.dumps(machine), *lines, sep="\n", flush=True)
    for start in range(0, len(cases), together):
        for row in steps.measure(cases[start : start + together], rounds, seconds, machine["matrix_rate"]):
            rows.append(row)
            lines.append(_line(steps.cells(row)))
            print(lines[-1], flush=True)
            Path(f"{out}.json").write_text(json.dumps({**machine, "rows": rows}, indent=1))
            Path(f"{out}.md").write_text("\n".join(lines) + "\n")


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    tyro.cli(main)
