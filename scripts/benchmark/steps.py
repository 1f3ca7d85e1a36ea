"""The step benchmark: every side of a row waits in its own process, and they take turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache
from importlib import import_module
from typing import Any

from jaxvision.cli.process import ALLOCATOR
from jaxvision.models import MODELS
from scripts.benchmark.worker import TORCH_ALLOCATOR, Case

Row = dict[str, Any]
TRAINING_BATCH = {
    "cpu": {"lenet5": 64, "alexnet": 32, "vgg16": 4, "vit_b16": 4, "mobilenet_v3_large": 32, "efficientnet_b0": 16},
    "gpu": {"lenet5": 128, "alexnet": 256, "vgg16": 64, "vit_b16": 128, "resnet50": 128},
}
OTHER_BATCH = {"cpu": 8, "gpu": 128}


def cases(machine: dict[str, Any], models: tuple[str, ...], batch: int | None, **settings: Any) -> Iterator[Case]:
    """Every row. `batch` replaces the standard sizes. Inference is float32, as `predict` is by default."""
    device = machine["device"]
    for model in models:
        for dtype in ("float32", "bfloat16") if device == "cpu" else (machine["training_dtype"],):
            size = batch or TRAINING_BATCH[device].get(model, OTHER_BATCH[device])
            yield Case("train", model, size, dtype, device, **settings)
        for size in [batch] if batch else [1, 32]:
            yield Case("infer", model, size, "float32", device, **settings)


def modes(case: Case, peers: tuple[str, ...]) -> list[str]:
    """Ours, then those of `peers` that suit the case."""
    on_cpu = case.device == "cpu"
    unsuited = {"eager": not on_cpu, "onnxruntime": not on_cpu or case.work == "train"}
    ours = ["jax", "jax-float32"] if on_cpu and case.dtype == "bfloat16" else ["jax"]
    return [*ours, *(peer for peer in peers if not unsuited.get(peer))]


def measure(case: Case, peers: tuple[str, ...], rounds: int, seconds: float, matrix_rate: dict[str, float]) -> Row:
    """The sides prepare one after another: each times kernels to choose among them, and needs the device to itself."""
    with ExitStack() as stack:
        if case.model not in MODELS:
            case = replace(case, port=_port(case.model, case.image_size).name)
        workers = {mode: stack.enter_context(_start(case, mode)) for mode in modes(case, peers)}
        for worker in workers.values():
            _reply(worker)  # its imports are done
        sides = {mode: _ask(worker, "prepare") for mode, worker in workers.items()}
        for _ in range(rounds):
            for mode, worker in workers.items():
                reply = _ask(worker, seconds)
                sides[mode].setdefault("rates", []).append(reply["images_per_second"])
                sides[mode]["peak_bytes"] = reply["peak_bytes"]
    return _row(case, sides, matrix_rate)


@cache
def _port(model: str, image_size: int | None) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    with ProcessPoolExecutor(1) as process:  # whose memory counts for neither side
        process.submit(_save_port, Case("train", model, 1, "float32", "cpu", image_size, port=folder.name)).result()
    return folder


def _save_port(case: Case) -> None:
    import_module("scripts.benchmark.torch_side").save_port(case, case.port)


def _start(case: Case, mode: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "scripts.benchmark.worker", json.dumps(asdict(case)), mode]
    ours = "" if case.own_loop else ALLOCATOR
    environment = {**os.environ, "GLIBC_TUNABLES": ours if mode.startswith("jax") else TORCH_ALLOCATOR}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _ask(worker: subprocess.Popen[str], line: object) -> dict[str, Any]:
    print(line, file=worker.stdin, flush=True)
    return _reply(worker)


def _reply(worker: subprocess.Popen[str]) -> dict[str, Any]:
    assert worker.stdout is not None
    if not (line := worker.stdout.readline()):
        raise subprocess.CalledProcessError(worker.wait(), worker.args)
    return json.loads(line)


def _row(case: Case, sides: dict[str, Any], matrix_rate: dict[str, float]) -> Row:
    rate = {mode: statistics.median(side["rates"]) for mode, side in sides.items()}
    ours = max((mode for mode in sides if mode.startswith("jax")), key=rate.__getitem__)
    theirs = max((mode for mode in sides if not mode.startswith(("jax", "onnx"))), key=rate.__getitem__)
    ratios = {mode: [a / b for a, b in zip(sides[ours]["rates"], sides[mode]["rates"], strict=True)] for mode in sides}
    limit = matrix_rate["float32" if ours == "jax-float32" else case.dtype] / sides[ours]["flops_per_image"]
    return {
        **asdict(case),
        "ours": ours,
        "theirs": theirs,
        "ratio": statistics.median(ratios[theirs]),
        "spread": [min(ratios[theirs]), max(ratios[theirs])],
        "over_onnxruntime": statistics.median(ratios["onnxruntime"]) if "onnxruntime" in sides else None,
        "share_of_matrix_rate": rate[ours] / limit,
        "sides": {mode: {**side, "rate": rate[mode]} for mode, side in sides.items()},
    }


HEADER = [
    "Work",
    "Model",
    "Batch",
    "Precision",
    "Ours, images/s",
    "PyTorch, images/s",
    "Ratio (range)",
    "Over ONNX Runtime",
    "Share of matrix rate",
    "Peak MB, ours / PyTorch",
    "First step s, ours / eager / compiled",
]


def cells(row: Row) -> list[str]:
    ours, theirs = row["sides"][row["ours"]], row["sides"][row["theirs"]]
    eager, compiled = (row["sides"].get(mode) for mode in ("channels-last", "compile"))

    def figure(rate: float) -> str:
        return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"

    return [
        row["work"],
        row["model"] + ", ported" * bool(row["port"]) + (f" at {row['image_size']} px" if row["image_size"] else ""),
        str(row["batch"]),
        row["dtype"],
        figure(ours["rate"]) + (" (float32)" if row["ours"] == "jax-float32" else ""),
        f"{figure(theirs['rate'])} ({row['theirs']})",
        "**{:.2f}** ({:.2f}-{:.2f})".format(row["ratio"], *row["spread"]),
        f"{row['over_onnxruntime']:.2f}" if row["over_onnxruntime"] else "",
        f"{row['share_of_matrix_rate']:.0%}",
        f"{ours['peak_bytes'] / 1e6:,.0f} / {theirs['peak_bytes'] / 1e6:,.0f}",
        " / ".join(f"{side['first_step_seconds']:.0f}" if side else "-" for side in (ours, eager, compiled)),
    ]
