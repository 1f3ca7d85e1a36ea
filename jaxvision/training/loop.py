"""The training loop: stretches of steps, and between them validation, logs and checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jaxvision.convert.saved import MEMBERSHIP, WEIGHTS, read_variables
from jaxvision.errors import InputError
from jaxvision.models.stages import Variables
from jaxvision.reports.progress import Progress
from jaxvision.training.checkpoints import KEPT, Checkpoints
from jaxvision.training.devices import gather, leads, together
from jaxvision.training.journal import Journal, Logs, Row
from jaxvision.training.schedules import plateau_rate
from jaxvision.training.scores import Scores
from jaxvision.training.trainer import TRACE, Trainer

STRETCH_SECONDS = 2  # between read-backs: long enough to cost nothing, short enough to answer Ctrl-C
CURVE_POINTS = 200
CHECKPOINT_SHARE = 0.02  # of the time, at most, for checkpoints that nobody asked for


class Loop:
    """Takes a run from its journal's step to its end. Only timings depend on where it is interrupted."""

    def __init__(self, trainer: Trainer, journal: Journal, checkpoints: Checkpoints) -> None:
        self.trainer, self.journal, self.checkpoints = trainer, journal, checkpoints
        self.plan, self.config, self.folder = trainer.plan, trainer.plan.config, checkpoints.run
        self.logs = Logs(self.folder, journal) if leads() else None
        self.saved_step, self.saved_at = journal.step, time.monotonic()
        self.best_scores: Scores | None = None  # on validation, unless the best epoch came before a resume

    def run(self) -> None:
        plan, journal, count = self.plan, self.journal, 1
        with Progress(plan.steps, quiet=not leads()) as self.progress, _deferred_signals() as signals:
            try:
                while not self._over():
                    with together():
                        epoch_end = min(plan.steps, (journal.step // plan.epoch_steps + 1) * plan.epoch_steps)
                        pace = self._advance(min(count, epoch_end - journal.step))
                        if journal.step == epoch_end:
                            self._end_epoch()
                        if self.logs:
                            self.logs.catch_up()
                        self.checkpoints.wait(allowed=2)
                        if self._checkpoint_due(journal.step == epoch_end):
                            self._save()
                    wanted = min(TRACE, 8 * count, math.ceil(STRETCH_SECONDS / pace))
                    received, count = gather(signals[0] if signals else 0, wanted).max(0).tolist()
                    if received:
                        self._stop(received)
                with together():
                    self._save(keep=1)
            except FloatingPointError as error:
                self.checkpoints.wait()
                raise InputError(self._diverged(error)) from None

    @property
    def best_epoch(self) -> int:
        return self.journal.best_epoch(self.config.best_by, len(self.plan.data.splits.get("val", ())))

    def best_variables(self) -> Variables:
        """The chosen weights, which only the disk holds unless they are the latest."""
        if self.best_epoch == len(self.journal.epochs):
            return self.trainer.variables
        with together():
            self.checkpoints.wait()
        return self.trainer.devices.put(read_variables(self.folder / WEIGHTS, self.plan.model, None))

    def _over(self) -> bool:
        epochs, patience = self.journal.epochs, self.config.early_stop
        stalled = patience and epochs and len(epochs) - self.best_epoch >= patience
        return self.journal.step >= self.plan.steps or bool(stalled)

    def _advance(self, count: int) -> float:
        """Takes `count` steps, and returns the seconds that each took."""
        plan, journal, start = self.plan, self.journal, time.perf_counter()
        rows = self.trainer.advance(journal.step, count)
        seconds = time.perf_counter() - start
        journal.seconds += seconds
        stretch = math.ceil(plan.steps / CURVE_POINTS)
        for loss, accuracy, self.rate in rows:
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss became {loss}, which is not finite")
            journal.add_step(loss, accuracy, self.rate, stretch)
        speed = count * self.config.batch_size / seconds
        status = f"loss {sum(row[0] for row in rows) / count:.3f}  {speed:,.0f} images/s"
        self.progress.update(journal.step, (plan.steps - journal.step) * seconds / count, status)
        return seconds / count

    def _end_epoch(self) -> None:
        config, journal, trainer = self.config, self.journal, self.trainer
        validation: Row = {}
        scores = None
        self.progress.clear()
        if "val" in self.plan.data.splits:
            scores = trainer.score("val", trainer.variables)
            validation = {"val_loss": scores.loss, "val_accuracy": scores.accuracy}
            if not math.isfinite(scores.loss):
                raise FloatingPointError(f"the validation loss became {scores.loss}, which is not finite")
        row = journal.add_epoch(self.rate, config.batch_size, validation)
        self.progress.say(_line(row, math.ceil(self.plan.steps / self.plan.epoch_steps)))
        if self.best_epoch == row["epoch"]:
            self.best_scores = scores
            if leads():
                self.checkpoints.save_best(self.plan.classifier(trainer.variables, self.folder / MEMBERSHIP))
        if config.schedule == "plateau":
            losses = [epoch["val_loss"] for epoch in journal.epochs]
            before, now = (
                plateau_rate(config.learning_rate, seen, config.rate_factor, config.patience)
                for seen in (losses[:-1], losses)
            )
            if now < before:
                trainer.set_rate(now)
                self.progress.say(f"The rate falls to {now:.3g}" + ", from the best weights" * config.reload_best)
                if config.reload_best and self.best_epoch != row["epoch"]:
                    trainer.set_weights(self.best_variables())

    def _checkpoint_due(self, epoch_ended: bool) -> bool:
        waited, every = time.monotonic() - self.saved_at, self.config.checkpoint_epochs
        if self._over():
            return False
        if waited >= self.config.checkpoint_seconds:
            return True
        if every:
            return epoch_ended and len(self.journal.epochs) % every == 0
        return epoch_ended and (not self.saved_step or waited * CHECKPOINT_SHARE >= self.checkpoints.cost)

    def _save(self, keep: int = KEPT) -> None:
        if leads() and self.saved_step != self.journal.step:
            self.checkpoints.save(self.trainer.state, self.journal, keep=keep)
        self.saved_step, self.saved_at = self.journal.step, time.monotonic()

    def _stop(self, received: int) -> None:
        with together():
            self._save()
            self.checkpoints.wait()
        self.progress.say(f"Stopped at step {self.journal.step}, and saved. To carry on, add --resume.")
        raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)

    def _diverged(self, error: FloatingPointError) -> str:
        kept = [f"the checkpoint {path}" for path in self.checkpoints.listed()[-1:]]
        kept += [f"the best weights so far in {self.folder}"] * (self.folder / WEIGHTS).exists()
        return (
            f"Training diverged after step {self.journal.step}: {error}. Kept: {' and '.join(kept) or 'nothing yet'}. "
            "Start a new run with a lower --learning-rate, a longer --warmup or --clip 1."
        )


def _line(row: Row, epochs: int) -> str:
    parts = [f"epoch {row['epoch']:{len(str(epochs))}}/{epochs}", f"loss {row['loss']:.4f}"]
    if "val_loss" in row:
        parts += [f"val loss {row['val_loss']:.4f}", f"val accuracy {row['val_accuracy']:.2%}"]
    return "  ".join([*parts, f"{row['images_per_second']:,.0f} images/s"])


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the loop can save first. A second one acts at once."""
    received: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
