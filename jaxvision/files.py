"""Where caches live, and writes that either finish or leave no trace."""

import errno
import json
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from jaxvision.errors import InputError

PathLike = str | os.PathLike[str]
TRACED = "JAXVISION_TRACED"  # the variable by which the command names its folder of traced programs
# Endings that promise a format.
_FORMATS = (
    *(".onnx", ".ort", ".tflite", ".pb", ".h5", ".hdf5", ".keras", ".mlmodel", ".mlpackage", ".engine", ".trt"),
    *(".gguf", ".npz", ".npy", ".pkl", ".pickle", ".msgpack", ".json", ".xml", ".zip", ".py"),
    *(".pt2", ".pte", ".ptl", ".torchscript", ".pt", ".pth", ".ckpt", ".safetensors"),
)


def expanded(path: PathLike) -> Path:
    """`path` with `~` spelt out. A shell leaves it alone in `--out=~/run`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own raises for an unknown user)


def refuse_ending(path: Path, written: str, fitting: Collection[str] = ()) -> None:
    """Refuses a name whose ending promises another format than the one `written`."""
    if (ending := path.suffix.lower()) in _FORMATS and path.suffix not in fitting:
        raise InputError(f"{path} ends in {ending}, but this command writes {written}. Choose another name.")


def is_run_folder(folder: Path) -> bool:
    """Whether jaxvision started a run here. Other programs write a `train.json` too."""
    try:
        with (folder / "train.json").open("rb") as file:
            record = json.loads(file.read(1 << 24))
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(record, dict) and record.keys() >= {"format_version", "config", "data_fingerprint"}


def cache_folder(name: str) -> Path:
    """A subfolder of `$JAXVISION_CACHE`, else of the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("JAXVISION_CACHE") or user_cache_path("jaxvision")) / name


def refuse_existing(path: Path) -> None:
    """Refuses a destination that holds anything. An empty folder is free to use."""
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch name at which to write a file or a folder, and moves it to `path` on success.

    A file replaces an existing file. A folder replaces only an empty folder.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        draft = Path(scratch) / path.name
        try:
            yield draft
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:  # a failed write names no file
                error.filename = str(path)
            raise
        draft.replace(path)
