"""Collects the errors that the checks measure, and prints the worst of each kind after the run."""

import os

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes may share one GPU


@pytest.fixture
def measured(request):
    """`measured(check, error)` records a figure for the summary, and returns it."""

    def record(check, error):
        request.node.user_properties.append((f"parity: {check}", float(error)))
        return error

    return record


def pytest_terminal_summary(terminalreporter):
    worst = {}
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            for name, error in getattr(report, "user_properties", ()):
                if name.startswith("parity: "):
                    worst[name] = max(worst.get(name, 0), error)
    if worst:
        terminalreporter.section("largest errors")
        for name, error in sorted(worst.items()):
            terminalreporter.line(f"{error:8.2g}  {name.removeprefix('parity: ')}")
