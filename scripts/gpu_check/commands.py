"""The commands as a user runs them, for each family, with the CPU as the reference."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts.gpu_check.runner import Part
from scripts.gpu_check.samples import colour_table

EPOCHS, CLASSES, LEAST_ACCURACY, BOUND = 12, 3, 0.9, 1e-4
# A checkpoint is written after every epoch, so on a card the large models are cut down in depth or in their head.
ON_A_CARD = {
    "vit_b16": "--option depth=3",
    "resnet50": "--option depths=1,1,1,1",
    "vgg16": "--option hidden=256 --option depths=1,1,2,2,2",
    "alexnet": "--option hidden=256",
}
REHEARSED = {
    "vit_b16": "--image-size 32 --option depth=1 --option width=24",
    "resnet50": "--image-size 32 --option depths=1,1,1,1 --option width=4",
    "vgg16": "--image-size 32 --option hidden=64 --option channels=8,8,8,8,8 --option depths=1,1,1,1,1",
    "alexnet": "--image-size 67 --option hidden=64 --option channels=8,8,8,8,8",
}
SERVE = """
import sys, jax, numpy
serve = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
images = numpy.random.default_rng(0).integers(256, size=(5, *serve.in_avals[0].shape[1:]), dtype="uint8")
print(serve.call(images).tolist())
"""


@dataclass(frozen=True)
class Commands:
    """One model's checks. Each returns more fields for its result, or raises."""

    part: Part
    data: Path
    model: str

    @property
    def run(self) -> Path:
        return self.part.scratch / self.model

    def train(self) -> None:
        self.part.python(*self._training(self.run))
        self._require_learnt(self.run)

    def kill_and_resume(self) -> None:
        """A card's sums are not repeatable to the bit, so the resumed run is judged by its history and its score."""
        folder = self.part.scratch / f"{self.model}-killed"
        with self.part.started(*self._training(folder)) as process:
            while not any(folder.glob("checkpoints/0*")) and time.monotonic() < self.part.deadline:
                assert process.poll() is None, process.communicate()
                time.sleep(0.005)
        notices = self.part.python(*self._training(folder), "--resume").stderr
        assert "resumed at step" in notices, notices
        self._require_learnt(folder)

    def evaluate(self) -> dict[str, Any]:
        command = "-m", "jaxvision", "evaluate", self.run, "--data", self.data, "--json"
        ours, theirs = self._on_both(*command)
        recorded = json.loads((self.run / "result.json").read_text())["scores"]
        assert ours["accuracy"] == theirs["accuracy"] == recorded["accuracy"], (ours, theirs, recorded)
        return _agreement("evaluate, loss", ours["loss"], theirs["loss"])

    def predict(self) -> dict[str, Any]:
        sides = self._on_both("-m", "jaxvision", "predict", self.run, self.data / "val_images", "--json")
        tables = ([sorted((g["index"], g["probability"]) for g in image["top"]) for image in side] for side in sides)
        return _agreement("predict, probabilities", *(np.array(table)[..., 1] for table in tables))

    def export(self) -> dict[str, Any]:
        artefact = self.part.scratch / f"{self.model}.jax"
        self.part.python("-m", "jaxvision", "export", self.run, artefact)
        return _agreement("exported artefact, logits", *self._on_both("-c", SERVE, artefact))

    def _training(self, out: Path) -> list[Any]:
        sizes = (REHEARSED if self.part.rehearsal else ON_A_CARD).get(self.model, "")
        sizes += " --learning-rate 3e-3" * self.part.rehearsal
        flags = f"--model {self.model} --epochs {EPOCHS} --batch-size 16 --checkpoint-epochs 1 {sizes}"
        return ["-m", "jaxvision", "train", *flags.split(), "--data", self.data, "--out", out]

    def _require_learnt(self, run: Path) -> None:
        result = json.loads((run / "result.json").read_text())
        assert [row["epoch"] for row in result["history"]] == list(range(1, EPOCHS + 1)), result["history"]
        assert result["scores"]["accuracy"] >= LEAST_ACCURACY, result

    def _on_both(self, *arguments: object) -> list[Any]:
        """What a command prints as JSON on the card, then on the CPU."""
        return [json.loads(self.part.python(*arguments, **where).stdout) for where in ({}, {"JAX_PLATFORMS": "cpu"})]


def _agreement(what: str, ours: Any, reference: Any) -> dict[str, Any]:
    error = float(np.abs(np.subtract(ours, reference)).max() / np.abs(reference).max())
    assert error <= BOUND, f"{what}: off by {error:.1e}"
    return {"errors": {f"{what}, against the CPU": error}}


def run(part: Part) -> None:
    data = colour_table(part.scratch / "colours", 192, 30, CLASSES)

    def check_all(model: str) -> None:
        commands = Commands(part, data, model)
        for check in (Commands.train, Commands.kill_and_resume, Commands.evaluate, Commands.predict, Commands.export):
            part.check(f"{model}: {check.__name__.replace('_', ' ')}", partial(check, commands))

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 3)) as pool:  # nothing here is timed
        list(pool.map(check_all, part.models))
