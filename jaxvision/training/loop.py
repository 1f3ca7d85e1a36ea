"""The loop: advance, let the writers look, and between two stretches answer Ctrl-C."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jaxvision.errors import InputError
from jaxvision.reports.progress import Progress
from jaxvision.store.checkpoints import Checkpoints
from jaxvision.store.saved_model import WEIGHTS
from jaxvision.training.devices import gather, leads, together
from jaxvision.training.progression import Run, RunState, advance, is_over
from jaxvision.training.writers import Writers

STRETCH_SECONDS = 2  # between read-backs: long enough to cost nothing, short enough to answer Ctrl-C


def run_to_end(run: Run, state: RunState, checkpoints: Checkpoints) -> RunState:
    """The last state. A signal saves the present one and ends the process."""
    count = 1
    with Progress(run.plan.steps, quiet=not leads()) as progress, _deferred_signals() as signals:
        with together():
            writers = Writers(run.plan, checkpoints, progress, state.journal)
        try:
            if state.journal.epochs and not state.journal.step:  # the head was fitted
                with together():
                    writers.observe(state)
            while not is_over(run.plan, state.journal):
                with together():
                    state = advance(run, state, count)
                    writers.observe(state)
                wanted = min(8 * count, math.ceil(STRETCH_SECONDS / state.pace))
                received, count = gather(signals[0] if signals else 0, wanted).max(0).tolist()
                if received:
                    with together():
                        writers.save(state)
                        checkpoints.wait()
                    progress.say(f"Stopped at step {state.journal.step}, and saved. To carry on, add --resume.")
                    raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)
            with together():
                writers.save(state, keep=1)
        except FloatingPointError as error:
            checkpoints.wait()
            raise _diverged(error, checkpoints) from None
    return state


def _diverged(error: FloatingPointError, checkpoints: Checkpoints) -> InputError:
    kept = [f"the checkpoint {path}" for path in checkpoints.listed()[-1:]]
    kept += [f"the best weights so far in {checkpoints.run}"] * (checkpoints.run / WEIGHTS).exists()
    return InputError(
        f"Training diverged {error}. Kept: {' and '.join(kept) or 'nothing yet'}. "
        "Start a new run with a lower --learning-rate, a longer --warmup or --clip 1."
    )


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
