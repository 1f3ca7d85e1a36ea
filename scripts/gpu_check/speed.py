"""The benchmark, a row at a time, beside `torch.compile` with CUDA graphs."""

from functools import partial
from typing import Any

from scripts.gpu_check.runner import Part
from scripts.gpu_check.samples import colour_table, grey_idx

# Those that need no pretrained weights, by the family that they train.
JOBS = {"vit_b16": "vit-stl10", "resnet50": "resnet50", "lenet5": "lenet-mnist", "alexnet": "alexnet-mnist"}
REHEARSED = ("lenet5",)  # PyTorch compiles even the smallest of the others for minutes on a CPU


def steps(part: Part, work: str) -> None:
    sizes = ["--batch", 8, "--dtypes", "float32"] * part.rehearsal
    for model in _models(part):
        part.check(f"{model}: {part.name}", partial(_benchmark, part, "--work", work, "--models", model, *sizes))


def jobs(part: Part) -> None:
    share = 40 if part.rehearsal else 1
    data = ["--mnist", grey_idx(part.scratch / "grey", 60_000 // share, 10_000 // share)]
    data += ["--images", colour_table(part.scratch / "table", 5000 // share, 2000 // share)]
    for job in (JOBS[model] for model in _models(part) if model in JOBS):
        flags = "--work", "job", "--only-jobs", job, "--no-subsets", "--compiled", *data
        part.check(f"{job}: job", partial(_benchmark, part, *flags))


def _models(part: Part) -> tuple[str, ...]:
    return REHEARSED if part.rehearsal else part.models


def _benchmark(part: Part, *flags: object) -> dict[str, Any]:
    printed = part.python("-m", "scripts.benchmark", *flags, "--out", part.scratch / "benchmark").stdout
    return {"table": "".join(row for row in printed.splitlines(keepends=True) if row.startswith("|"))}
