"""Process-wide settings. The command line makes them; importing the library never does."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jaxvision.files import TRACED, cache_folder
from jaxvision.reports.text import printable

# XLA's CPU back end allocates its scratch memory anew for every step, and faulting it in page by page costs a quarter
# of the step. These keep small blocks and put large ones on huge pages. Keeping the large ones too is a tenth faster,
# but fragments the heap until it holds three copies.
ALLOCATOR = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={128 << 20}"


def restart_with_allocator() -> None:
    """Replaces this process by itself with `ALLOCATOR`, which glibc reads only at start. Yours take precedence."""
    if sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "GLIBC_TUNABLES": ALLOCATOR})


class _Notice(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(record.message, keep_lines=True)


def set_up_process() -> None:
    """Shows notices on standard error and keeps programs between runs. Call it before JAX starts."""
    log = logging.getLogger("jaxvision")
    handler = logging.StreamHandler()
    handler.setFormatter(_Notice())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.DEBUG if os.environ.get("JAXVISION_DEBUG") else logging.INFO)

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a notebook may hold a model on the same card
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault(TRACED, str(cache_folder("traced")))
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_folder("compiled"))
        warnings.showwarning = partial(_heal_cache, cache_folder("compiled"), warnings.showwarning)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a label that the locale cannot spell
    sys.unraisablehook = _unless_abandoned


def _heal_cache(folder: Path, show: Callable[..., None], message: Warning | str, *details: Any) -> None:
    """JAX never replaces an entry that a full disk cut short, and does not say which it is. So all of them go."""
    if "persistent compilation cache entry" not in str(message):
        return show(message, *details)
    for entry in folder.glob("*-cache"):
        with suppress(OSError):  # it is only a cache, and may be read-only
            entry.unlink()


def _unless_abandoned(event: Any) -> None:
    """After a failed write, whose error is reported, Orbax's other writes call back to a loop that has closed."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)
