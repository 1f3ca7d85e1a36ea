"""Every level of parity, for every family, on the card."""

import os
import signal
import subprocess
import time

from scripts.gpu_check.recorder import LOG
from scripts.gpu_check.runner import Part

TESTS = ("parity_tests", "tests/layers/test_transformations.py")
REHEARSED = "lenet5 or vit_compact or test_fused_attention or test_loss"


def run(part: Part) -> None:
    def suite() -> None:
        # Even one worker is a process apart, so pytest outlives a crash in the driver and names the test.
        workers = max(1, min(8, (os.cpu_count() or 1) // 2))
        flags = ["-p", "scripts.gpu_check.recorder", "-p", "no:cacheprovider", "-q", "--tb=short"]
        flags += ["-m", "not (hub or real_data or slow)"]
        flags += [f"--numprocesses={workers}", "--dist=worksteal", *["-k", REHEARSED] * part.rehearsal]
        with part.started("-m", "pytest", *TESTS, *flags, quiet=False, **{LOG: str(part.log)}) as pytest:
            try:
                pytest.wait(part.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                pytest.send_signal(signal.SIGINT)  # on which it records what is left
                pytest.wait(20)
                raise
        if pytest.returncode not in (0, 1):  # 1: some tests failed, and have been recorded
            raise RuntimeError(f"pytest ended with status {pytest.returncode}. Its output is above.")

    part.check("pytest runs to its end", suite)
