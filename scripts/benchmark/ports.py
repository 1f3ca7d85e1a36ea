"""Times traced programs beside the hand-written models, and the porting itself. Run nothing else meanwhile."""

import os
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import psutil
import timm
import tyro

import jaxvision as jv
from jaxvision.backend import jit
from scripts.markdown import header, line

TITLES = ["Model", "Porting s", "Extra peak MB (weights)", "Traced step ms", "Hand-written ms", "Ratio (range)"]


def main(model: str = "resnet50", batch: int = 8, rounds: int = 7) -> None:
    """Prints one row. Porting comes first, so that the process's peak memory is that of porting.

    Args:
        model: a timm architecture that has a hand-written family too, such as vit_base_patch16_224.
        batch: of the training step.
        rounds: how many turns each side takes.
    """
    module = timm.create_model(model)
    jax.devices()
    before, start = psutil.Process(os.getpid()).memory_info().rss, time.perf_counter()
    port = jv.from_torch(module, model="ported")
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    weights = sum(x.numel() * 4 for x in module.parameters())

    steps = [_step(classifier, batch) for classifier in (port, jv.from_torch(module))]
    turns = [[step() for step in steps] for _ in range(rounds + 1)][1:]
    ratios = sorted(traced / written for traced, written in turns)
    cells = [model, f"{seconds:.0f}", f"{(peak - before) / 1e6:,.0f} ({weights / 1e6:,.0f})"]
    cells += [f"{1e3 * statistics.median(side):,.0f}" for side in zip(*turns, strict=True)]
    print(
        header(TITLES), line([*cells, f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"]), sep="\n"
    )


def _step(classifier: Any, batch: int) -> Callable[[], float]:
    """A function that takes one step with Adam, and returns its seconds."""
    images = np.random.default_rng(0).standard_normal((batch, *classifier.model.input_shape), np.float32)
    optimizer, labels = optax.adam(1e-5), np.arange(batch)
    state = jv.TrainState.create(classifier.variables, optimizer, jax.random.key(0))
    step = jit(jv.make_train_step(classifier.model, optimizer), donate_argnums=0)

    def timed() -> float:
        nonlocal state
        start = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, images, labels))
        return time.perf_counter() - start

    return timed


if __name__ == "__main__":
    tyro.cli(main)
