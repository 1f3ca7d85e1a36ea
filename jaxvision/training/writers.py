"""What watches a run: the progress line, the logs, the best weights and the checkpoints. None of it changes the run."""

import math
import time

from jaxvision.reports.progress import Progress
from jaxvision.store.checkpoints import KEPT, Checkpoints
from jaxvision.store.journal import Journal, Logs, Row
from jaxvision.store.saved_model import make_config
from jaxvision.training.devices import leads
from jaxvision.training.plan import Plan
from jaxvision.training.progression import RunState, cut_rate, is_over

CHECKPOINT_SHARE = 0.02  # of the time, at most, for checkpoints that nobody asked for


class Writers:
    """On every host but the first, they do nothing."""

    def __init__(self, plan: Plan, checkpoints: Checkpoints, progress: Progress, journal: Journal) -> None:
        self.plan, self.checkpoints, self.progress = plan, checkpoints, progress
        self.logs = Logs(checkpoints.run, journal) if leads() else None
        self.saved_step, self.saved_at = journal.step, time.monotonic()

    def observe(self, state: RunState) -> None:
        """Call it with each new state, before that is advanced."""
        if self.logs is None:
            return
        plan, journal = self.plan, state.journal
        epoch_ended = bool(journal.epochs) and journal.epochs[-1]["step"] == journal.step
        if epoch_ended:
            self._end_epoch(state)
        if 0 < journal.step < plan.steps:
            status = f"loss {state.loss:.3f}  {plan.config.batch_size / state.pace:,.0f} images/s"
            self.progress.update(journal.step, (plan.steps - journal.step) * state.pace, status)
        self.logs.catch_up(journal)
        self.checkpoints.wait(allowed=2)
        if not is_over(plan, journal) and self._checkpoint_due(journal, epoch_ended):
            self.save(state)

    def save(self, state: RunState, keep: int = KEPT) -> None:
        """Starts a checkpoint, unless this step has one."""
        if leads() and self.saved_step != state.journal.step:
            self.checkpoints.save(state.train, state.journal, keep=keep)
        self.saved_step, self.saved_at = state.journal.step, time.monotonic()

    def _end_epoch(self, state: RunState) -> None:
        plan, journal = self.plan, state.journal
        self.progress.say(_line(journal.epochs[-1], math.ceil(plan.steps / plan.epoch_steps) + plan.config.fit_head))
        if rate := cut_rate(plan, journal):
            self.progress.say(f"The rate falls to {rate:.3g}" + ", from the best weights" * plan.config.reload_best)
        if plan.best_epoch(journal) == len(journal.epochs):
            self.checkpoints.save_best(make_config(plan.model, plan.preprocess, plan.data.class_names), state.variables)

    def _checkpoint_due(self, journal: Journal, epoch_ended: bool) -> bool:
        waited, every = time.monotonic() - self.saved_at, self.plan.config.checkpoint_epochs
        if waited >= self.plan.config.checkpoint_seconds:
            return True
        if every:
            return epoch_ended and len(journal.epochs) % every == 0
        return epoch_ended and (not self.saved_step or waited * CHECKPOINT_SHARE >= self.checkpoints.cost)


def _line(row: Row, epochs: int) -> str:
    parts = [f"epoch {row['epoch']:{len(str(epochs))}}/{epochs}", f"loss {row['loss']:.4f}"]
    if "val_loss" in row:
        parts += [f"val loss {row['val_loss']:.4f}", f"val accuracy {row['val_accuracy']:.2%}"]
    return "  ".join([*parts, f"{row['images_per_second']:,.0f} images/s"])
