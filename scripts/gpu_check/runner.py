"""Runs checks in processes of their own, so that neither a crash nor a hang takes the others with it."""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.gpu_check.results import Result


@dataclass(frozen=True)
class Part:
    """One part's settings, and its clock."""

    name: str
    models: tuple[str, ...]
    rehearsal: bool
    log: Path
    scratch: Path
    deadline: float  # on `time.monotonic`

    def check(self, name: str, work: Callable[[], dict[str, Any] | None]) -> None:
        """Records whatever becomes of `work`, which may return more fields for its `Result`."""
        start, found = time.monotonic(), dict[str, Any]()
        try:
            found |= {"outcome": "passed", **(work() or {})} if start < self.deadline else {"outcome": "not reached"}
        except Exception:
            found |= {"outcome": "failed", "traceback": traceback.format_exc()}
        result = Result(self.name, name, seconds=time.monotonic() - start, **found)
        result.append_to(self.log)
        print(result, flush=True)

    def python(self, *arguments: object, **environment: str) -> subprocess.CompletedProcess[str]:
        """Runs the interpreter. A failure, or the end of the part's time, raises with all that it printed."""
        with self.started(*arguments, quiet=True, **environment) as process:
            try:
                output, notices = process.communicate(timeout=self.deadline - time.monotonic())
            except subprocess.TimeoutExpired as late:
                raise TimeoutError(f"The part's time ran out in {process.args!r}:\n{late.stderr!r:.8000}") from None
        if process.returncode:
            raise RuntimeError(f"{process.args!r} ended with status {process.returncode}:\n{output}{notices}")
        return subprocess.CompletedProcess(process.args, 0, output, notices)

    @contextmanager
    def started(self, *arguments: object, quiet: bool = True, **environment: str) -> Iterator[subprocess.Popen[str]]:
        """The interpreter, running. On leaving, it is killed with all that it started."""
        pipe, command = subprocess.PIPE if quiet else None, [sys.executable, *map(str, arguments)]
        environment = {**os.environ, "JAXVISION_CACHE": str(self.scratch / "cache"), **environment}
        with subprocess.Popen(
            command, env=environment, stdout=pipe, stderr=pipe, text=True, process_group=0
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
