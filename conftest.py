import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jaxvision.files import TRACED
from tests import tiers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, tier in {"thorough": tiers.THOROUGH, "lengthy": tiers.LENGTHY}.items():
            if tiers.is_among(tier, item.name):
                item.add_marker(marker)


def pytest_runtest_setup(item):
    """On a CPU, optimising a test's small programs would take longer than running them."""
    is_real = any(map(item.get_closest_marker, ("hub", "real_data", "slow"))) or re.search(tiers.OPTIMISED, item.nodeid)
    jax.config.update("jax_disable_most_optimizations", not is_real and jax.default_backend() == "cpu")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests and the processes that they start never touch the user's cache."""
    os.environ["JAXVISION_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, for tests marked `real_data`."""
    if not (folder := os.environ.get("JAXVISION_TEST_DATA")):
        pytest.skip("JAXVISION_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, which saves the imports, and returns what `subprocess.run` would."""
    from jaxvision.cli import main

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main.main([str(arg) for arg in args])
        return subprocess.CompletedProcess(args, stop.value.code or 0, *capsys.readouterr())

    monkeypatch.setenv(TRACED, os.environ.get(TRACED, ""))  # or later tests, which patch code, would read traces
    log = logging.getLogger("jaxvision")
    for setting in ("handlers", "propagate"):
        monkeypatch.setattr(log, setting, getattr(log, setting))
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def command():
    """The start of a command line that runs jaxvision in a process of its own."""
    return [sys.executable, "-m", "jaxvision"]
