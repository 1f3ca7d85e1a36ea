"""What a run has measured so far. Checkpoints hold it, and the logs are written from it."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Self

from jaxvision.files import atomic

METRICS, EVENTS = "metrics.jsonl", "tensorboard"
EVENTS_PATTERN = "events.out.tfevents.*.jaxvision"
Row = dict[str, float]
_NO_SUMS = (0.0, 0.0, 0.0)  # steps, loss and accuracy


@dataclass(frozen=True)
class Journal:
    """Plain values only, so that it survives JSON unchanged."""

    step: int = 0
    epochs: list[Row] = field(default_factory=list)  # the lines of metrics.jsonl
    curve: list[Row] = field(default_factory=list)  # means over short stretches of steps
    epoch_sums: Sequence[float] = _NO_SUMS
    curve_sums: Sequence[float] = _NO_SUMS
    seconds: float = 0.0  # spent on this epoch's steps

    def with_steps(self, rows: Sequence[Sequence[float]], seconds: float, stretch: int) -> Self:
        """Counts steps, each a loss, an accuracy and a rate. Every `stretch` of them make a point of the curve."""
        step, curve, in_epoch, in_point = self.step, list(self.curve), self.epoch_sums, self.curve_sums
        for step, (loss, accuracy, rate) in enumerate(rows, self.step + 1):
            in_epoch, in_point = ((sums[0] + 1, sums[1] + loss, sums[2] + accuracy) for sums in (in_epoch, in_point))
            if step % stretch == 0:
                curve.append({"step": step, **_means(in_point), "learning_rate": rate})
                in_point = _NO_SUMS
        seconds += self.seconds
        return replace(self, step=step, curve=curve, epoch_sums=in_epoch, curve_sums=in_point, seconds=seconds)

    def with_epoch(self, rate: float, batch_size: int, validation: Row) -> Self:
        """Closes an epoch, or the part of one that a step limit allowed."""
        speed = {"seconds": self.seconds, "images_per_second": self.epoch_sums[0] * batch_size / self.seconds}
        place = {"epoch": len(self.epochs) + 1, "step": self.step}
        row = {**place, **_means(self.epoch_sums), **validation, "learning_rate": rate, **speed}
        return replace(self, epochs=[*self.epochs, row], epoch_sums=_NO_SUMS, seconds=0.0)

    def with_fit(self, scores: Row, images: int, seconds: float) -> Self:
        """Opens the run with an epoch of no steps, in which the head was fitted."""
        speed = {"seconds": seconds, "images_per_second": images / seconds}
        return replace(self, epochs=[{"epoch": 1, "step": 0, **scores, "learning_rate": 0.0, **speed}])

    def best_epoch(self, by: str, examples: int) -> int:
        """The epoch whose weights are kept, by a validation split of so many examples. Without one, the latest.

        "evidence" takes the latest that no earlier epoch beats by more than chance would: the root of that epoch's
        count of mistakes, and at least two images. Otherwise the best score wins, and loss breaks ties.
        """
        if "val_loss" not in self.epochs[0]:
            return len(self.epochs)
        if by != "evidence":
            best = max(self.epochs, key=lambda row: (row["val_accuracy"] * (by == "accuracy"), -row["val_loss"]))
            return int(best["epoch"])
        mistakes = [round((1 - row["val_accuracy"]) * examples) for row in self.epochs]
        pairs = zip(mistakes, accumulate(mistakes, min), strict=True)
        return max(epoch for epoch, (now, least) in enumerate(pairs, 1) if now - least <= max(2, math.sqrt(least)))


def _means(sums: Sequence[float]) -> Row:
    steps, loss, accuracy = sums
    return {"loss": loss / steps, "accuracy": accuracy / steps}


class Logs:
    """`metrics.jsonl` and TensorBoard's events. Both start anew from the journal, so a resumed run repeats nothing."""

    def __init__(self, folder: Path, journal: Journal) -> None:
        self.written, self.metrics = Journal(), folder / METRICS
        self.events = folder / EVENTS / EVENTS_PATTERN.replace("*", str(int(time.time())))
        self.events.parent.mkdir(exist_ok=True)
        for earlier in self.events.parent.glob(EVENTS_PATTERN):
            earlier.unlink()
        with atomic(self.metrics) as draft:
            draft.touch()
        self.catch_up(journal)

    def catch_up(self, journal: Journal) -> None:
        """Appends what the journal has gained."""
        epochs, points = journal.epochs[len(self.written.epochs) :], journal.curve[len(self.written.curve) :]
        self.written = journal
        if not epochs and not points:
            return
        # These two modules need no TensorFlow, whereas TensorBoard's file writer imports it wherever it is installed.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self.metrics.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in epochs)
        with self.events.open("ab") as file:
            writer = RecordWriter(file)
            if not file.tell():
                writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            for group, rows in (("train", points), ("epoch", epochs)):
                for row in rows:
                    values = [{"tag": f"{group}/{name}", "simple_value": row[name]} for name in row if name != "step"]
                    event = Event(wall_time=time.time(), step=row["step"], summary={"value": values})
                    writer.write(event.SerializeToString())
