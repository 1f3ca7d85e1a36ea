"""A pytest plug-in that records each test as it ends, and at an interrupt those that have not."""

import os
from pathlib import Path
from typing import Any

from scripts.gpu_check.results import Result

LOG = "JAXVISION_GPU_CHECK_LOG"


class Recorder:
    def __init__(self, log: Path) -> None:
        self.log = log
        self.left: dict[str, None] = {}

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.left = self.left or dict.fromkeys(ids)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            errors = {name.removeprefix("parity: "): error for name, error in getattr(report, "user_properties", ())}
            seconds = getattr(report, "duration", 0)
            self._record(report.nodeid, report.outcome, seconds=seconds, errors=errors, traceback=report.longreprtext)

    def pytest_keyboard_interrupt(self) -> None:
        for test in list(self.left):
            self._record(test, "not reached")

    def _record(self, test: str, outcome: Any, **more: Any) -> None:
        self.left.pop(test, None)
        Result(f"parity, {test.partition('::')[0]}", test, outcome, **more).append_to(self.log)


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # workers report to this process
        config.pluginmanager.register(Recorder(Path(os.environ[LOG])))
