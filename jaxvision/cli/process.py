"""Process-wide settings. The command line makes them; importing the library never does."""

import logging
import os
import sys

from jaxvision.files import cache_folder
from jaxvision.reports.text import printable

# XLA's CPU back end allocates its scratch memory anew for every step. By default glibc hands such blocks back to the
# kernel each time, and faulting them in again costs a quarter of a step. These keep them, on huge pages.
ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", f"trim_threshold={1 << 40}", "arena_max=1", "hugetlb=1")
)


def restart_with_allocator() -> None:
    """Replaces this process by itself with `ALLOCATOR`, which glibc reads only at start. Yours take precedence."""
    if sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "GLIBC_TUNABLES": ALLOCATOR})


class _Notice(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(record.message, keep_lines=True)


def set_up_process() -> None:
    """Shows notices on standard error and keeps compiled programs between runs. Call it before JAX starts."""
    log = logging.getLogger("jaxvision")
    handler = logging.StreamHandler()
    handler.setFormatter(_Notice())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.DEBUG if os.environ.get("JAXVISION_DEBUG") else logging.INFO)

    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder("compiled")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
