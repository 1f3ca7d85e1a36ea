"""One side of one row, in a process of its own. At a line of input it prepares, and at each other it times a round."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

# Each side gets the allocator settings that suit it best. PyTorch's keep every freed block, on huge pages.
TORCH_ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", f"trim_threshold={1 << 40}", "arena_max=1", "hugetlb=1")
)


@dataclass(frozen=True)
class Case:
    """What both sides compute: 10 classes, random inputs, and in training Adam with dropout on."""

    work: str  # "train" or "infer"
    model: str  # ours, or else one of torchvision's, which is ported
    batch: int
    dtype: str
    device: str
    image_size: int | None = None  # None: the model's own
    own_loop: bool = False  # ours takes a step a call, without the command's allocator settings
    port: str | None = None  # the folder of the ported model

    @property
    def options(self) -> dict[str, Any]:
        """For either side's `create_model`."""
        return {"num_classes": 10} | ({"image_size": self.image_size} if self.image_size else {})


@dataclass(frozen=True)
class Side:
    """A prepared program."""

    run: Callable[[], Any]  # may return before the device has finished
    wait: Callable[[Any], Any]
    device_bytes: Callable[[], int]
    steps: int = 1  # in each call of `run`
    fresh_memory: bool = False  # each call maps new pages, which a virtual machine may take away during a pause


def serve(case: Case, mode: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    library = import_module(f"scripts.benchmark.{'jax' if mode.startswith('jax') else 'torch'}_side")
    print("{}", file=replies)
    input()  # its turn to prepare
    start = time.perf_counter()
    side = library.prepare(case, mode)

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = side.run()
        side.wait(result)
        return (time.perf_counter() - start) / calls

    seconds_per_call(1)
    first = time.perf_counter() - start
    pace = seconds_per_call(1)
    first -= pace * (1 - 1 / side.steps)  # the later steps of the first call
    print(json.dumps({"first_step_seconds": first, **library.facts(case)}), file=replies)
    for line in sys.stdin:
        time.sleep(0.1)  # ONNX Runtime's threads spin for 50 ms after its turn
        if pace < float(line) or side.fresh_memory:  # refills the caches, which a long step outgrows anyway
            pace = seconds_per_call(1)
        pace = seconds_per_call(max(1, round(float(line) / pace)))
        rate = case.batch * side.steps / pace
        peak = side.device_bytes() if case.device == "gpu" else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        print(json.dumps({"images_per_second": rate, "peak_bytes": peak}), file=replies)


if __name__ == "__main__":
    serve(Case(**json.loads(sys.argv[1])), sys.argv[2])
