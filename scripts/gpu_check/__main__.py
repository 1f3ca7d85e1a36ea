"""Checks jaxvision on this machine's card. Run it by `make gpu-check`, with nothing else on the card.

It needs no network and no data set, and runs from a checkout with whichever interpreter starts it.
"""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import tyro

from scripts.gpu_check import commands, parity, results, speed
from scripts.gpu_check.runner import Part

Name = Literal["parity", "commands", "training", "jobs", "inference"]
PARTS: dict[Name, Callable[[Part], None]] = {
    "parity": parity.run,
    "commands": commands.run,
    "training": partial(speed.steps, work="train"),
    "jobs": speed.jobs,
    "inference": partial(speed.steps, work="infer"),
}
# In a process of its own, so that this one holds nothing on the card.
DESCRIBE = """
import jax, flax, torch
device = jax.devices()[0]
print(f"{device.device_kind} ({' '.join(device.client.platform_version.split())}); jax {jax.__version__}, "
      f"flax {flax.__version__}, torch {torch.__version__}", end="")
"""


def main(
    parts: tuple[Name, ...] = tuple(PARTS),
    models: tuple[str, ...] = ("vit_b16", "resnet50", "lenet5", "vgg16", "alexnet"),
    rehearse: bool = False,
    minutes: float = 8.5,
    out: Path | None = None,
) -> None:
    """Writes each result to OUT/results.jsonl as it arrives, and ends with a table, which OUT/report.md keeps.

    The exit status is 1 if a check failed or was not reached, and 2 if there is no card.

    Args:
        parts: which to run, in this order.
        models: for every part but parity, which takes all families. The last may not be reached.
        rehearse: run on the CPU, at small sizes. That tests this script, and says nothing of a GPU.
        minutes: the most that each part may take.
        out: a folder. By default a new one under runs/.
    """
    # With the platform named, a card that will not start is an error, and never a fall back to the CPU.
    os.environ |= {"JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    machine = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True)
    if machine.returncode or machine.stdout.startswith("cpu") != rehearse:
        cause = machine.stderr.strip().rpartition("\n")[2] if machine.returncode else "JAX finds only the CPU."
        remedy = "It needs an NVIDIA card, and pip install '.[dev,cuda]'. To rehearse on the CPU: FLAGS=--rehearse"
        print(f"gpu-check cannot start under {sys.executable}: {cause}\n{remedy}", file=sys.stderr)
        sys.exit(2)
    title = "A rehearsal, with no GPU: " * rehearse + f"{machine.stdout}, Python {platform.python_version()}."
    print(title, flush=True)

    out = out or Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S"))
    out.mkdir(parents=True, exist_ok=True)
    (log := out.resolve() / "results.jsonl").touch()  # parts that are run one by one add up
    for name in parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Part(name, models, rehearse, log, Path(scratch), time.monotonic() + 60 * minutes))
        found = results.read(log)
        (out / "report.md").write_text(results.report(title, found), "utf-8")
    print("", (out / "report.md").read_text("utf-8"), f"Tracebacks and timings are in {log}.", sep="\n")
    sys.exit(any(result.outcome in ("failed", "not reached") for result in found))


if __name__ == "__main__":
    tyro.cli(main)
