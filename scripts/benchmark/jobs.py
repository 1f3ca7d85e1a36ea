"""The job benchmark: whole commands from process start, beside PyTorch scripts that do the same work."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scripts.benchmark.worker import TORCH_ALLOCATOR

# Each job's data, its flags, and the images in its training, validation and test splits. Long recipes run on a subset.
JOBS = {
    "lenet5": ("mnist", "--model lenet5", (54_912, 5_000, 10_000)),
    "lenet-mnist": ("mnist", "--recipe lenet-mnist --epochs 4", (54_912, 5_000, 10_000)),
    "alexnet-mnist": ("mnist", "--recipe alexnet-mnist", (1920, 256, 256)),
    "vgg16-finetune": ("images", "--recipe vgg16-finetune --epochs 1 --val-as-test", (256, 64, 64)),
    "vit-stl10": ("images", "--recipe vit-stl10 --epochs 4 --val-as-test", (4480, 500, 500)),
    "vit-stl10-finetune": ("images", "--recipe vit-stl10-finetune --epochs 1 --val-as-test", (768, 128, 128)),
}
WITH_LOADER = ("lenet5", "vgg16-finetune")
HEADER = [
    "Job",
    "Ours s, cold / warm",
    "Tuned script s",
    "Ratio, cold / warm",
    "DataLoader script s",
    "Ratio, cold / warm",
    "Accuracy, ours / tuned",
    "Peak host MB, ours / tuned",
]


def measure(names: tuple[str, ...], data: dict[str, Path | None]) -> Iterator[dict[str, Any]]:
    """Ours with empty caches, the PyTorch scripts, then ours again. Pretrained weights must be downloaded already."""
    for name in names:
        kind, flags, sizes = JOBS[name]
        if data[kind] is None:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch) / "run"
            ours: list[Any] = ["jaxvision", "train", *flags.split(), "--data", data[kind], "--out", run, "--overwrite"]
            ours += ["--limit", sizes[0], sizes[2]]
            sides = {"cold": _timed(ours, JAXVISION_CACHE=scratch)}
            for style in ["tuned", "loader"] if name in WITH_LOADER else ["tuned"]:
                theirs = ["scripts.benchmark.torch_job", run / "train.json", style, *sizes]
                sides[style] = _timed(theirs, GLIBC_TUNABLES=TORCH_ALLOCATOR)
            sides["warm"] = _timed(ours, JAXVISION_CACHE=scratch)
            accuracy = json.loads((run / "result.json").read_text())["scores"]["accuracy"]
        yield {"job": name, "accuracy": accuracy, "sides": sides}


def _timed(arguments: list[Any], **environment: str) -> dict[str, Any]:
    command, start = [sys.executable, "-m", *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as process:
        _, status, usage = os.wait4(process.pid, 0)  # the few lines that it prints fit in the pipe
        seconds = time.perf_counter() - start
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        return {"seconds": seconds, "peak_bytes": usage.ru_maxrss << 10, "output": process.communicate()[0]}


def cells(row: dict[str, Any]) -> list[str]:
    sides = row["sides"]
    cold, warm = (sides[cache]["seconds"] for cache in ("cold", "warm"))

    def against(style: str) -> list[str]:
        if style not in sides:
            return ["", ""]
        seconds = sides[style]["seconds"]
        return [f"{seconds:.1f}", f"{seconds / cold:.2f} / **{seconds / warm:.2f}**"]

    return [
        row["job"],
        f"{cold:.1f} / {warm:.1f}",
        *against("tuned"),
        *against("loader"),
        f"{row['accuracy']:.2%} / {float(sides['tuned']['output']):.2%}",
        f"{sides['cold']['peak_bytes'] / 1e6:,.0f} / {sides['tuned']['peak_bytes'] / 1e6:,.0f}",
    ]
