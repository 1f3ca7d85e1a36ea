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

# Each job's data and flags.
JOBS = {
    "lenet5": ("mnist", "--model lenet5"),
    "lenet-mnist": ("mnist", "--recipe lenet-mnist"),
    "alexnet-mnist": ("mnist", "--recipe alexnet-mnist"),
    "vgg16-finetune": ("images", "--recipe vgg16-finetune --epochs 1 --val-as-test"),
    "vit-stl10": ("images", "--recipe vit-stl10 --epochs 3 --val-as-test"),
    "vit-stl10-finetune": ("images", "--recipe vit-stl10-finetune --epochs 1 --val-as-test"),
    "resnet50": ("images", "--model resnet50 --epochs 3 --val-as-test"),
    # These race to an accuracy, so each side has a plan of its own.
    "photos": ("photos", ""),
    "photos-120": ("photos", "--time 120"),
    "small-600": ("images", "--time 600"),  # scored on the fresh images
}
# The training and test images that the longer jobs are limited to.
SUBSETS = {
    "alexnet-mnist": (1920, 256),
    "vgg16-finetune": (288, 64),
    "vit-stl10": (5000, 500),
    "vit-stl10-finetune": (768, 128),
    "resnet50": (128, 32),
}
WITH_LOADER = ("lenet5", "vgg16-finetune")
SCRIPTS = {"tuned": "Tuned", "compiled": "Compiled", "loader": "DataLoader"}
HEADER = [
    "Job",
    "Ours s, cold / warm",
    *(f"{script} script s (ratio, cold / warm)" for script in SCRIPTS.values()),
    "Accuracy, ours / tuned",
    "Peak host MB, ours / tuned",
]


def measure(
    names: tuple[str, ...], data: dict[str, Path | None], subsets: bool, compiled: bool
) -> Iterator[dict[str, Any]]:
    """Ours with empty caches, the PyTorch scripts, then ours again unless its time is set.

    Pretrained weights must be downloaded already.
    """
    for name in names:
        kind, flags = JOBS[name]
        if data[kind] is None or (name == "small-600" and data["fresh"] is None):
            continue
        label = name
        if subsets and name in SUBSETS:
            label, flags = f"{name}, subset", "{} --limit {} {}".format(flags, *SUBSETS[name])
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch) / "run"
            ours: list[Any] = ["jaxvision", "train", *flags.split(), "--data", data[kind], "--out", run, "--overwrite"]
            sides = {"cold": _timed(ours, JAXVISION_CACHE=scratch)}
            styles = ["tuned"] + ["compiled"] * compiled + ["loader"] * (name in WITH_LOADER)
            scripts = {style: ["scripts.benchmark.torch_job", run / "train.json", style] for style in styles}
            if kind == "photos" or "--time" in flags:
                scripts = {"tuned": ["scripts.benchmark.torch_probe", data[kind]]} if kind == "photos" else {}
            sides |= {style: _timed(theirs, GLIBC_TUNABLES=TORCH_ALLOCATOR) for style, theirs in scripts.items()}
            sides["warm"] = sides["cold"] if "--time" in flags else _timed(ours, JAXVISION_CACHE=scratch)
            scores, plan = (json.loads((run / file).read_text()) for file in ("result.json", "train.json"))
            accuracy = scores["scores"]["accuracy"]
            if name == "small-600":
                scoring = _timed(
                    ["jaxvision", "evaluate", run, "--data", data["fresh"], "--json"], JAXVISION_CACHE=scratch
                )
                accuracy = json.loads(scoring["output"])["accuracy"]
        yield {"job": label, "accuracy": accuracy, "config": plan["config"], "sides": sides}


def _timed(arguments: list[Any], **environment: str) -> dict[str, Any]:
    command, start = [sys.executable, "-m", *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as notices:
        process = subprocess.Popen(command, env=os.environ | environment, stdout=output, stderr=notices)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        result = {"seconds": time.perf_counter() - start, "peak_bytes": usage.ru_maxrss << 10}
        output.seek(0)
        notices.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{notices.read()}")
        return {**result, "output": output.read()}


def cells(row: dict[str, Any]) -> list[str]:
    sides = row["sides"]
    cold, warm = (sides[cache]["seconds"] for cache in ("cold", "warm"))

    def against(style: str) -> str:
        seconds = sides.get(style, {}).get("seconds")
        return f"{seconds:.1f} ({seconds / cold:.2f} / **{seconds / warm:.2f}**)" if seconds else ""

    return [
        row["job"],
        f"{cold:.1f} / {warm:.1f}",
        *map(against, SCRIPTS),
        f"{row['accuracy']:.2%}" + (f" / {float(sides['tuned']['output']):.2%}" if "tuned" in sides else ""),
        " / ".join(f"{sides[side]['peak_bytes'] / 1e6:,.0f}" for side in ("cold", "tuned") if side in sides),
    ]
