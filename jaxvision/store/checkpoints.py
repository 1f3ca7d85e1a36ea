"""Checkpoints: the training state through Orbax, with the journal and the best weights of that moment.

A checkpoint is a folder named after its step. It appears whole or not at all, and holds host arrays only,
so it resumes on any devices.
"""

import json
import logging
import math
import os
import re
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxvision.errors import InputError
from jaxvision.files import atomic
from jaxvision.store.journal import Journal
from jaxvision.store.json_fields import read_json
from jaxvision.store.saved_model import WEIGHTS, write_model

log = logging.getLogger(__name__)

CHECKPOINTS, JOURNAL, CHECKSUMS = "checkpoints", "journal.json", "checksums.json"
STEP_PATTERN = "[0-9]" * 10
KEPT = 2  # so that one damaged checkpoint loses nothing
SMALL = 64 << 20  # bytes of state that are cheap to hold twice


class Checkpoints:
    """The checkpoints of one run folder."""

    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run.resolve() / CHECKPOINTS  # Orbax refuses a relative path
        if re.search(r"\\|\*\*", self.folder.as_posix()):  # Orbax takes these for a separator and a pattern
            raise InputError(f"Checkpoints cannot go under {run.resolve()}. Choose an --out without a backslash or **.")
        self.cost = 0.0  # seconds that the latest checkpoint took; infinite while the first is under way
        self._worker = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()

    def listed(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob(STEP_PATTERN))

    def save(self, state: PyTree, journal: Journal, *, keep: int = KEPT) -> None:
        """Starts writing a checkpoint, after which only the newest `keep` stay."""
        self.cost = self.cost or math.inf
        self._submit(partial(self._write, asdict(journal), keep), state)

    def save_best(self, config: dict[str, Any], variables: PyTree) -> None:
        """Starts writing the run's chosen weights. They live on disk only, not as a second copy in memory."""
        self._submit(partial(write_model, self.run, config), variables)

    def wait(self, allowed: int = 0) -> None:
        """Returns once no more than `allowed` writes are unfinished, and raises what went wrong with any."""
        while self._writes and (len(self._writes) > allowed or self._writes[0].done()):
            self._writes.popleft().result()

    def close(self) -> None:
        """Lets started writes finish, so that none outlives the folder's lock."""
        self._worker.shutdown()

    def _submit(self, write: Callable[[PyTree], None], tree: PyTree) -> None:
        """Writes in the background, in order, unless that would take a second copy of a large state."""
        self.wait(allowed=1)
        host = jax.device_get(tree)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(host)):
            raise FloatingPointError("since the last checkpoint: the weights became numbers that are not finite")
        views = jax.default_backend() == "cpu"  # of buffers that the next step overwrites
        blocking = views and sum(array.nbytes for array in jax.tree.leaves(host)) > SMALL
        self._writes.append(self._worker.submit(write, jax.tree.map(np.copy, host) if views and not blocking else host))
        if blocking:
            self.wait()

    def restore(self, shapes: PyTree) -> tuple[PyTree, Journal] | None:
        """The newest sound checkpoint as host arrays like `shapes`, or None if the run has none."""
        found = self.listed()
        for path in reversed(found):
            try:
                return _read(path, shapes)
            except MemoryError:
                raise
            except Exception as error:  # Orbax raises a bare Exception for a file that it cannot read
                damage = f"The checkpoint {path} is damaged ({_cause(error)})."
                if path == found[0]:
                    remedy = f"Restore it from a backup, or delete {self.folder} to resume from the start."
                    raise InputError(f"{damage} {remedy}") from error
                log.warning("%s Going back to the one before it.", damage)
        return None

    def rewind(self, journal: Journal) -> None:
        """Makes the folder what it was at the journal's checkpoint: no later ones, and the best weights of then."""
        for path in self.listed():
            if int(path.name) > journal.step:
                shutil.rmtree(path)
        if journal.epochs:
            _link(self._path(journal.step) / WEIGHTS, self.run / WEIGHTS)

    def _path(self, step: int) -> Path:
        return self.folder / f"{step:010}"

    def _write(self, journal: dict[str, Any], keep: int, state: PyTree) -> None:
        start, path, arrays = time.monotonic(), self._path(journal["step"]), _named(state)
        try:
            with atomic(path) as draft:
                draft.mkdir()
                if journal["epochs"]:
                    _link(self.run / WEIGHTS, draft / WEIGHTS)
                with _checkpointer() as orbax:
                    orbax.save(draft / "state", arrays)
                for receipt in draft.glob("state/commit_success.txt"):  # it names this machine's path to the run
                    receipt.write_text("")
                (draft / JOURNAL).write_text(json.dumps(journal))
                files = sorted(file for file in draft.rglob("*") if file.is_file())
                sums = {file.relative_to(draft).as_posix(): _checksum(file) for file in files}
                (draft / CHECKSUMS).write_text(json.dumps(sums))
        except ValueError as error:  # as which TensorStore reports a full disk
            raise OSError(None, _cause(error), str(path)) from error
        for old in self.listed()[:-keep]:
            shutil.rmtree(old)
        self.cost = time.monotonic() - start


def _read(path: Path, shapes: PyTree) -> tuple[PyTree, Journal]:
    # Orbax would restore a flipped bit without complaint.
    for name, checksum in read_json(path / CHECKSUMS).items():
        if not (path / name).is_file() or _checksum(path / name) != checksum:
            raise ValueError(f"{name} is missing or has changed")
    wanted = _named(shapes)
    with _checkpointer() as orbax:
        arrays = orbax.restore(path / "state")
    # Orbax checks neither names nor shapes of host arrays.
    if {name: np.shape(x) for name, x in arrays.items()} != {name: x.shape for name, x in wanted.items()}:
        raise ValueError("it is of another model or optimiser")
    state = jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])
    return state, Journal(**read_json(path / JOURNAL))


@contextmanager
def _checkpointer() -> Iterator[Any]:
    """Orbax on this host alone: every host has the whole state, so there is nobody to wait for."""
    import orbax.checkpoint as ocp

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # unused, but Orbax warns if it is missing
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,  # it finds its own files by a pattern, and loses them all in a folder such as "run [2]"
        use_compression=False,  # weights barely shrink
        multiprocessing_options=alone,
        type_handler_registry=registry,
    )
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        yield checkpointer


@contextmanager
def quiet_absl() -> Iterator[None]:
    """Keeps Orbax and grain, which log through absl, from changing the program's logging and from repeating errors."""
    absl, root = logging.getLogger("absl"), logging.getLogger()

    def untraced(record: logging.LogRecord) -> bool:
        return not record.exc_info and "Skipping merge of OCDBT" not in str(record.msg)  # said even with OCDBT off

    # absl gives the root logger a handler for good if it finds none. This one does what Python does without any.
    stand_in = logging.StreamHandler()
    stand_in.setLevel(logging.WARNING)
    stand_in.addFilter(lambda record: not _has_own_handler(logging.getLogger(record.name)))
    if not root.handlers:
        root.addHandler(stand_in)
    absl.addFilter(untraced)
    try:
        yield
    finally:
        absl.removeFilter(untraced)
        root.removeHandler(stand_in)


def _has_own_handler(logger: logging.Logger) -> bool:
    return logger.parent is not None and (bool(logger.handlers) or _has_own_handler(logger.parent))


def _named(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def _link(source: Path, target: Path) -> None:
    """A second name for a file that is only ever replaced, never edited, costs no time or space."""
    with atomic(target) as draft:
        try:
            os.link(source, draft)
        except OSError:  # FAT and some network drives have no hard links
            shutil.copyfile(source, draft)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return getattr(error, "strerror", None) or str(error)[:200]
