"""Where caches live, and writes that either finish or leave no trace."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from jaxvision.errors import InputError

PathLike = str | os.PathLike[str]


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
        yield draft
        draft.replace(path)
