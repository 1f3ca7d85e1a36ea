"""The run folder: its name, its lock, and the files that say what it is and whether it has finished."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxvision.errors import InputError, about
from jaxvision.files import atomic, is_run_folder
from jaxvision.store.checkpoints import CHECKPOINTS, STEP_PATTERN
from jaxvision.store.journal import EVENTS, EVENTS_PATTERN, METRICS
from jaxvision.store.json_fields import read_json, require_version
from jaxvision.store.saved_model import CONFIG, MEMBERSHIP, WEIGHTS

FORMAT_VERSION = 1
RUNS = Path("runs")
PLAN, RESULT, PLOTS, LOCK = "train.json", "result.json", "plots", ".lock"
CARD, _CARD_MARK = "model_card.md", "<!-- Written by jaxvision train. -->\n"
_DRAFT = ".partial-" + "?" * 8
# What a run writes, in the order of removal: if that is cut short, what is left is still a run that can be resumed.
OWN_FILES = (
    *(RESULT, f"{CHECKPOINTS}/{STEP_PATTERN}", f"{EVENTS}/{EVENTS_PATTERN}"),
    *(f"{PLOTS}/{name}.png" for name in ("curves", "samples", "confusion", "predictions")),
    *(METRICS, CONFIG, WEIGHTS, MEMBERSHIP, PLAN),
)


def default_folder(words: list[str], *, latest: bool) -> Path:
    """`runs/NAME`, `runs/NAME-2` and so on: the first that is free, or with `latest` the one before it."""
    name = "-".join(re.sub(r"[^\w.-]+", "_", Path(word).name)[:60] for word in words)
    folders = (RUNS / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    previous = None
    while (folder := next(folders)).exists():
        previous = folder
    return previous if latest and previous else folder


def read_record(path: Path) -> dict[str, Any] | None:
    """The contents of `train.json` or `result.json`, or None if the file does not exist."""
    if not path.is_file():
        return None
    with about(path.parent):
        record = read_json(path)
    with about(path):
        require_version(record, FORMAT_VERSION)
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n")


def write_card(folder: Path, text: str) -> None:
    """A file of that name that no run wrote stays as it is."""
    if _has_own_card(folder) or not (folder / CARD).exists():
        with atomic(folder / CARD) as draft:
            draft.write_text(_CARD_MARK + text, "utf-8")


def _has_own_card(folder: Path) -> bool:
    return (folder / CARD).is_file() and (folder / CARD).read_text("utf-8", "replace").startswith(_CARD_MARK)


def check_free(folder: Path, *, resume: bool, overwrite: bool) -> None:
    """Refuses a folder in which a run would replace anything unasked."""
    if folder.is_file():
        raise InputError(f"{folder} already exists as a file, and a run needs a folder. Choose another --out.")
    if resume and (folder / PLAN).is_file():  # it is read before anything is written, and a finished run only that
        return
    _require_writable(folder)
    if is_run_folder(folder):
        if not overwrite:
            raise InputError(
                f"{folder} already holds a run. Pass --resume to carry on with it, --overwrite to replace it, "
                "or another --out."
            )
        return
    held = [path for path in folder.glob("*") if not path.match(_DRAFT) and (path.name != LOCK or path.stat().st_size)]
    ours = {LOCK, *(pattern.partition("/")[0] for pattern in OWN_FILES)}
    if theirs := sorted(path for path in held if path.name.lower() in ours):
        raise InputError(f"{folder} holds no run, so {theirs[0].name} is not from a run. Choose another --out.")
    if held and not overwrite:
        raise InputError(f"{folder} already exists and holds no run. Choose another --out, or pass --overwrite.")


def _require_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is read-only. Choose another --out, or make it writable.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out. The system releases the lock however the process ends."""
    _require_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is using {folder}. Wait for it to end, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def explain_writes(folder: Path) -> Iterator[None]:
    """Words a failed write, whichever of the run's files met it first."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Could not write in {folder} ({error.strerror or error}). What was saved before is intact. "
            "Check the free space and the permissions, then run the same command with --resume."
        ) from error


def clear(folder: Path, *, keep_run: bool) -> None:
    """Removes what killed writes left, and unless `keep_run` a run's own files. Any other file stays."""
    subfolders = CHECKPOINTS, PLOTS, EVENTS
    drafts = _DRAFT, *(f"{name}/{_DRAFT}" for name in subfolders)
    own = () if keep_run else (CARD,) * _has_own_card(folder) + OWN_FILES
    for path in [path for pattern in drafts + own for path in folder.glob(pattern)]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    for name in subfolders:
        with suppress(OSError):  # it is missing, or holds files of the user's
            (folder / name).rmdir()
