"""What a run has measured so far. Checkpoints hold it, and the logs are written from it."""

import json
import math
import time
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from jaxvision.files import atomic

METRICS, EVENTS = "metrics.jsonl", "tensorboard"
EVENTS_PATTERN = "events.out.tfevents.*.jaxvision"
Row = dict[str, float]


@dataclass
class Journal:
    """Plain values only, so that it survives JSON unchanged."""

    step: int = 0
    epochs: list[Row] = field(default_factory=list)  # the lines of metrics.jsonl
    curve: list[Row] = field(default_factory=list)  # means over short stretches of steps
    epoch_sums: list[float] = field(default_factory=lambda: [0.0] * 3)  # steps, loss and accuracy
    curve_sums: list[float] = field(default_factory=lambda: [0.0] * 3)
    seconds: float = 0.0  # spent on this epoch's steps

    def add_step(self, loss: float, accuracy: float, rate: float, stretch: int) -> None:
        """Counts one step. Every `stretch` steps make a point of the curve."""
        self.step += 1
        for sums in (self.epoch_sums, self.curve_sums):
            sums[:] = sums[0] + 1, sums[1] + loss, sums[2] + accuracy
        if self.step % stretch == 0:
            self.curve.append({"step": self.step, **_drain(self.curve_sums), "learning_rate": rate})

    def add_epoch(self, rate: float, batch_size: int, validation: Row) -> Row:
        """Closes an epoch, or the part of one that a step limit allowed."""
        speed = {"seconds": self.seconds, "images_per_second": self.epoch_sums[0] * batch_size / self.seconds}
        place = {"epoch": len(self.epochs) + 1, "step": self.step}
        self.epochs.append({**place, **_drain(self.epoch_sums), **validation, "learning_rate": rate, **speed})
        self.seconds = 0.0
        return self.epochs[-1]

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


def _drain(sums: list[float]) -> Row:
    steps, loss, accuracy = sums
    sums[:] = 0.0, 0.0, 0.0
    return {"loss": loss / steps, "accuracy": accuracy / steps}


class Logs:
    """`metrics.jsonl` and TensorBoard's events. Both start anew from the journal, so a resumed run repeats nothing."""

    def __init__(self, folder: Path, journal: Journal) -> None:
        self.journal, self.epochs, self.points = journal, 0, 0
        self.metrics = folder / METRICS
        self.events = folder / EVENTS / EVENTS_PATTERN.replace("*", str(int(time.time())))
        self.events.parent.mkdir(exist_ok=True)
        for earlier in self.events.parent.glob(EVENTS_PATTERN):
            earlier.unlink()
        with atomic(self.metrics) as draft:
            draft.touch()
        self.catch_up()

    def catch_up(self) -> None:
        """Appends what the journal has gained."""
        epochs, points = self.journal.epochs[self.epochs :], self.journal.curve[self.points :]
        self.epochs, self.points = len(self.journal.epochs), len(self.journal.curve)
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
