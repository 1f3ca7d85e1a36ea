import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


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
        return subprocess.CompletedProcess(args, stop.value.code, *capsys.readouterr())

    log = logging.getLogger("jaxvision")
    for setting in ("handlers", "propagate"):
        monkeypatch.setattr(log, setting, getattr(log, setting))
    yield run
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def command():
    """The start of a command line that runs jaxvision in a process of its own."""
    return [sys.executable, "-m", "jaxvision"]
