"""`train`: a whole run. Settings become a plan, the plan becomes programs, and those advance a state to its end."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvision import backend
from jaxvision.classifier import Classifier
from jaxvision.data.dataset import write_membership
from jaxvision.data.settings import Augment
from jaxvision.data.sources import Data
from jaxvision.errors import InputError
from jaxvision.files import expanded, is_run_folder
from jaxvision.models.stages import Variables
from jaxvision.reports.notebook import html_table
from jaxvision.reports.text import printable
from jaxvision.store import run_folder
from jaxvision.store.checkpoints import Checkpoints, quiet_absl
from jaxvision.store.journal import Journal, Row
from jaxvision.store.run_folder import PLAN, PLOTS, RESULT, read_record, write_record
from jaxvision.store.saved_model import MEMBERSHIP, WEIGHTS, read_variables
from jaxvision.training.card import model_card
from jaxvision.training.config import Resolved, TrainConfig
from jaxvision.training.devices import Devices, join_hosts, leads, together
from jaxvision.training.inputs import feeding, read_inputs, with_features
from jaxvision.training.loop import run_to_end
from jaxvision.training.measuring import Clock
from jaxvision.training.opening import with_fitted_head, within_time
from jaxvision.training.plan import Plan, new_plan, saved_plan, with_recipe
from jaxvision.training.plots import draw_run
from jaxvision.training.pretrained import Start, load_weights, module_of
from jaxvision.training.programs import compile_programs, state_shapes
from jaxvision.training.progression import Run, RunState, best_variables, score
from jaxvision.training.scores import headline, with_doubts

log = logging.getLogger(__name__)
EVENT_WRITER = "tensorboard.summary.writer.record_writer"


@dataclass(frozen=True, eq=False)
class TrainResult:
    """A finished run."""

    folder: Path
    classifier: Classifier  # with the weights of the best epoch
    config: Resolved = field(repr=False)
    history: list[Row] = field(repr=False)  # the lines of metrics.jsonl
    best_epoch: int
    scores: dict[str, Any] | None = field(repr=False)  # on the test split, else validation: `Scores.to_json`

    @property
    def accuracy(self) -> float | None:
        """From 0 to 1, or None if nothing was held out."""
        return self.scores["accuracy"] if self.scores else None

    def __str__(self) -> str:
        where = f"The weights of epoch {self.best_epoch} are in {printable(str(self.folder))}"
        return f"{headline(self.scores)}\n{where}" if self.scores else where

    def _repr_html_(self) -> str:
        """A few epochs from all over the run."""
        forms = {"epoch": "", "loss": ".4f", "accuracy": ".2%", "val_loss": ".4f", "val_accuracy": ".2%"}
        keys = [key for key in forms if key in self.history[0]]
        shown = sorted({self.best_epoch - 1, *np.linspace(0, len(self.history) - 1, 6).astype(int).tolist()})
        rows = [[format(self.history[n][key], forms[key]) for key in keys] for n in shown]
        notes = [f"Model: {_model_name(self.config, self.classifier.model)}"]
        return html_table([[key.replace("_", " ") for key in keys], *rows], notes=notes + str(self).splitlines())


def train(
    config: TrainConfig | None = None, model: Start = None, data: Data | None = None, *, started: float | None = None
) -> TrainResult:
    """Trains a classifier, writes its run folder, and scores the test split once.

    Args:
        config: the settings. By default, LeNet-5 on the bundled digits.
        model: your own Linen module, in place of `config.model`. It maps float images to logits, and is called with
            `train=True` or `train=False` if it takes that argument. Or a `Classifier`, to start from its weights and
            preprocessing; it is left as it is.
        data: anything that `open_dataset` takes or returns, in place of `config.data`.
        started: the reading of `time.monotonic()` from which `config.time` counts. By default, now.

    Returns:
        The run's `classifier`, `accuracy`, `scores`, `history` and `folder`.

    Examples:
        >>> result = jv.train(jv.TrainConfig(model="lenet5", data="digits", epochs=5, plots=False))
        >>> result.accuracy > 0.9, len(result.history)
        (True, 5)
    """
    config, clock = with_recipe(config or TrainConfig()), Clock() if started is None else Clock(started)
    if not isinstance(model, Start):
        raise InputError("model= takes a Classifier or a Linen module. A name or a path goes in the TrainConfig.")
    join_hosts(config.coordinator, config.hosts, config.host)
    backend.leave_room_for_torch()
    backend.warn_of_idle_gpu()
    smaller = "Lower --batch-size (--accumulate keeps the update), or try --remat."
    with quiet_absl(), ExitStack() as stack, backend.explain_memory(smaller):
        with together():
            folder = _folder(config, model, data)
            run_folder.check_free(folder, resume=config.resume, overwrite=config.overwrite)
            claimed = is_run_folder(folder) and not (config.resume and (folder / RESULT).exists())
            if claimed and leads():
                stack.enter_context(run_folder.locked(folder))
            checkpoints = Checkpoints(folder)
            record = read_record(folder / PLAN) if config.resume else None
            if record:
                plan, variables = saved_plan(folder / PLAN, record, config, model, data), None
                if outcome := read_record(folder / RESULT):
                    log.info("%s has already finished.", folder)
                    return _result(plan, folder, read_variables(folder / WEIGHTS, plan.model, None), outcome)
            else:
                plan, variables = new_plan(config, model, data, clock)
            devices = Devices(jax.devices(), plan.config.batch_size, config.devices)
            inputs = read_inputs(plan)
            restored, journal = (record and checkpoints.restore(state_shapes(plan))) or (None, Journal())
            if record and restored is None:
                variables = _first_weights(plan, model)
        _announce_model(plan, devices)

        programs = compile_programs(plan, inputs, devices, variables, resumed=restored is not None)
        for name in (EVENT_WRITER,) + ("orbax.checkpoint",) * bool(plan.steps) + ("matplotlib.figure",) * config.plots:
            import_module(name)  # while XLA compiles, which leaves Python idle
        if programs.steps:
            backend.check_memory(programs.steps.result())
        if programs.create:
            restored = programs.create.result()(variables, np.uint32(plan.config.seed))
        state = RunState(devices.put(restored), journal)
        inputs = with_features(inputs, plan, devices, state.variables)
        held_out = {name: rows for name, rows in inputs.splits.items() if name != "train"}
        run = Run(plan, devices, programs, iter(()), held_out, partial(_saved_weights, plan, devices, checkpoints))
        if plan.config.fit_head and not journal.epochs:
            state = with_fitted_head(run, state, inputs)
        if plan.is_untimed:
            plan = within_time(run, state, inputs, clock)
        _announce_steps(plan, folder, journal)
        run = replace(run, plan=plan, batches=stack.enter_context(feeding(inputs, plan, devices, journal.step)))
        del variables, restored, inputs
        backend.return_freed_memory()

        # Only now, when nothing is left to refuse, is anything in the folder replaced.
        stack.enter_context(run_folder.explain_writes(folder))
        with together():
            if leads() and not claimed:
                stack.enter_context(run_folder.locked(folder))
                run_folder.check_free(folder, resume=False, overwrite=config.overwrite)
            if leads():
                run_folder.clear(folder, keep_run=bool(record))
                write_record(folder / PLAN, record or plan.to_json())
                write_membership(folder / MEMBERSHIP, plan.trained)
                checkpoints.rewind(journal)
                stack.callback(checkpoints.close)
        with together():
            if not (folder / PLAN).exists():
                raise InputError(f"This host cannot see {folder}. Choose an --out that all hosts share.")
        return _finish(run, run_to_end(run, state, checkpoints), checkpoints)


def _saved_weights(plan: Plan, devices: Devices, checkpoints: Checkpoints) -> Variables:
    with together():
        checkpoints.wait()
    return devices.put(read_variables(checkpoints.run / WEIGHTS, plan.model, None))


def _first_weights(plan: Plan, model: Start) -> Variables | None:
    """For a run that is resumed before its first checkpoint."""
    if plan.from_classifier != isinstance(model, Classifier):
        remedy = "with train(config, model=that classifier)" if plan.from_classifier else "without model=classifier"
        raise InputError(f"This run has no checkpoint yet, so it must start as it did before. Resume it {remedy}.")
    pretrained = load_weights(plan.config, plan.data, model)
    return pretrained.variables if pretrained else None


def _folder(config: TrainConfig, model: Start, data: Data | None) -> Path:
    folder = expanded(config.out) if config.out else _default_folder(config, model, data)
    sources = [Path(config.weights), Path(config.weights, WEIGHTS)] if config.weights else []
    sources = [path for path in sources if path.exists()]
    if isinstance(model, Classifier) and model.membership and not config.resume:
        sources.append(model.membership)
    if any(path.resolve().is_relative_to(folder.resolve()) for path in sources):
        raise InputError(f"The run would replace the weights that it starts from. Choose an --out outside {folder}.")
    return folder


def _default_folder(config: TrainConfig, model: Start, data: Data | None) -> Path:
    if jax.process_count() > 1:
        raise InputError("Several hosts need an --out that they all share.")
    what = type(module_of(model)).__name__ if model else config.model or config.weights
    what = what or ("lenet5" if data is None and config.data in (None, "digits") else "model")
    words = [what, config.data or "digits" if data is None else getattr(data, "name", "data")]
    return run_folder.default_folder(
        words + ["sanity"] * bool(config.sanity_check), latest=config.resume or config.overwrite
    )


def _model_name(config: Resolved, model: Any) -> str:
    return config.weights or config.model or getattr(model, "title", type(model).__name__)


def _announce_model(plan: Plan, devices: Devices) -> None:
    if leads():
        name = _model_name(plan.config, plan.model)
        log.info("Model: %s at %d pixels, %s on %s", name, plan.preprocess.size, plan.config.dtype, devices)


def _announce_steps(plan: Plan, folder: Path, journal: Journal) -> None:
    config, plain = plan.config, vars(Augment())
    changes = ", ".join(f"{name} {value}" for name, value in vars(config.augment).items() if value != plain[name])
    if leads() and plan.steps:
        rate = f"{config.optimizer} at {config.learning_rate:g} ({config.schedule})"
        log.info("Steps: %d of batch %d, %s; augmentation: %s", plan.steps, config.batch_size, rate, changes or "none")
    if leads():
        log.info("Run: %s%s", folder, f", resumed at step {journal.step}" if journal.step else "")


def _finish(run: Run, state: RunState, checkpoints: Checkpoints) -> TrainResult:
    """Scores the chosen weights and draws the plots while the last checkpoint is being written."""
    plan, journal, folder = run.plan, state.journal, checkpoints.run
    variables, best = best_variables(run, state), plan.best_epoch(journal)
    name = next((name for name in ("test", "val") if name in run.held_out), None)
    scores = state.best_scores if name == "val" else None
    if name and scores is None:
        scores = score(run, name, variables)
    outcome = {"best_epoch": best, "scores": scores and scores.to_json(), "history": journal.epochs}
    with together():
        if leads():
            if plan.config.plots:
                draw_run(folder / PLOTS, plan, journal, best, scores)
            run_folder.write_card(folder, model_card(plan, folder, outcome))
            checkpoints.wait()
            write_record(folder / RESULT, outcome)
    return _result(plan, folder, jax.tree.map(lambda x: x.addressable_data(0), variables), outcome)


def _result(plan: Plan, folder: Path, variables: Any, outcome: dict[str, Any]) -> TrainResult:
    if missing := {"history", "best_epoch", "scores"} - outcome.keys():
        raise InputError(f"{folder / RESULT} lacks {min(missing)!r}. Delete it, and --resume will write it again.")
    classifier = plan.classifier(variables, folder.resolve() / MEMBERSHIP)
    scores = outcome["scores"] and with_doubts(outcome["scores"])
    return TrainResult(folder, classifier, plan.config, outcome["history"], outcome["best_epoch"], scores)
