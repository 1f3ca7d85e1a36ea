"""Benchmarks jaxvision beside PyTorch's fastest mode, on the GPU if JAX finds one. Run nothing else meanwhile."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

import tyro

from scripts.benchmark import jobs, steps
from scripts.markdown import header, line

MODELS = (
    *("lenet5", "alexnet", "vgg16", "vit_b16", "resnet34", "resnet50"),
    *("mobilenet_v3_large", "efficientnet_b0", "convnext_tiny", "swin_t", "densenet121"),
)
Peer = Literal["eager", "channels-last", "compile", "onnxruntime"]


def main(
    models: tuple[str, ...] = MODELS,
    work: tuple[Literal["train", "infer", "job"], ...] = ("train", "infer", "job"),
    dtypes: tuple[Literal["float32", "bfloat16"], ...] = ("float32", "bfloat16"),
    batch: int | None = None,
    image_size: int | None = None,
    peers: tuple[Peer, ...] = get_args(Peer),
    own_loop: bool = False,
    rounds: int = 3,
    seconds: float = 1.0,
    only_jobs: tuple[str, ...] = tuple(jobs.JOBS),
    subsets: bool = True,
    compiled: bool = False,
    mnist: Path | None = None,
    images: Path | None = None,
    photos: Path | None = None,
    fresh: Path | None = None,
    out: Path = Path("runs/benchmark"),
) -> None:
    """Prints Markdown tables row by row, and keeps them in OUT.md and every reading in OUT.json.

    Args:
        models: which models to time. A name that only torchvision has is ported.
        work: the training step, inference, whole jobs.
        dtypes: which of the standard rows to keep.
        batch: a batch size to use instead of the standard ones.
        image_size: a side to use instead of each model's own.
        peers: PyTorch's modes, of which one at least is needed, and ONNX Runtime.
        own_loop: time ours as a Python loop runs it: a step a call, without the command's allocator settings.
        rounds: how many turns each side takes.
        seconds: the length of a turn.
        only_jobs: which whole jobs to time.
        subsets: whether the longer jobs run on a part of their data.
        compiled: whether each job also runs as the tuned script under torch.compile.
        mnist: a folder of MNIST's four gzipped IDX files. Without it, its jobs are left out.
        images: 5,000 or more small images as train.csv, val.csv, train_images/ and val_images/. Likewise.
        photos: photographs in train/CLASS/ and test/CLASS/. Likewise.
        fresh: further images of the same classes as `images`, in test/CLASS/. Likewise.
        out: the results' path, without a suffix.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the sides share one GPU
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or a job might compile its libraries' source at every start
    machine = json.loads(subprocess.check_output([sys.executable, "-m", "scripts.benchmark.jax_side"]))
    cases = [*steps.cases(machine, models, batch, image_size=image_size, own_loop=own_loop)]
    cases = [case for case in cases if case.work in work and case.dtype in dtypes]
    out.parent.mkdir(parents=True, exist_ok=True)

    print(json.dumps(machine), flush=True)
    rows: list[dict[str, Any]] = []
    lines: list[str] = []

    def report(table: ModuleType, results: Iterable[dict[str, Any]]) -> None:
        for number, row in enumerate(results):
            added = ["", header(table.HEADER)] * (number == 0) + [line(table.cells(row))]
            print(*added, sep="\n", flush=True)
            rows.append(row)
            lines.extend(added)
            Path(f"{out}.json").write_text(json.dumps({**machine, "rows": rows}, indent=1))
            Path(f"{out}.md").write_text("\n".join(lines) + "\n")

    report(steps, (steps.measure(case, peers, rounds, seconds, machine["matrix_rate"]) for case in cases))
    if "job" in work:
        data = {"mnist": mnist, "images": images, "photos": photos, "fresh": fresh}
        report(jobs, jobs.measure(only_jobs, data, subsets, compiled))


if __name__ == "__main__":
    tyro.cli(main)
