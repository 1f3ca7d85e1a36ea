"""Process-wide settings. The command line makes them; importing the library never does."""

import logging
import os

from jaxvision.files import cache_folder
from jaxvision.reports.text import printable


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
