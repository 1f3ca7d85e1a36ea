"""The parts of `make gpu-check` and `make gpu-compile` that must hold when something goes wrong."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scripts.gpu_check import parity, results
from scripts.gpu_check.runner import Part
from scripts.gpu_compile.kernels import count_kernels

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses process groups")


@pytest.fixture
def part(tmp_path):
    return lambda seconds: Part("part", (), False, tmp_path / "log", tmp_path, time.monotonic() + seconds)


def test_without_a_card_it_fails():
    command, hidden = [sys.executable, "-m", "scripts.gpu_check"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True)
    assert done.returncode == 2 and "--rehearse" in done.stderr


def test_a_failure_keeps_its_name_and_stops_nothing_but_a_hang_ends_the_part(part):
    part = part(3)
    for name, code in {"fails": "1 / 0", "passes": "", "hangs": "import time; time.sleep(99)", "late": ""}.items():
        part.check(name, lambda code=code: part.python("-c", code) and {"errors": {"some error": 0.5}})
    found = results.read(part.log)
    assert [result.outcome for result in found] == ["failed", "passed", "failed", "not reached"]
    assert "ZeroDivisionError" in found[0].traceback and "time ran out" in found[2].traceback
    table = results.report("A card", found)
    assert "| part | 2 failed, 1 passed, 1 not reached |" in table and "| some error | 0.5 |" in table
    assert "- failed: `fails`" in table


def test_a_parity_test_that_crashes_is_named(part, tmp_path, monkeypatch):
    tests = "import os\ndef test_crash(): os.abort()\ndef test_wrong(): assert 1 == 2\ndef test_right(): pass\n"
    (tmp_path / "test_some.py").write_text(tests)
    monkeypatch.setattr(parity, "TESTS", [tmp_path / "test_some.py"])
    monkeypatch.chdir(ROOT)
    parity.run(part := part(120))
    found = {result.name.rpartition("::")[2]: result for result in results.read(part.log)}
    assert [found[f"test_{name}"].outcome for name in ("crash", "wrong", "right")] == ["failed", "failed", "passed"]
    assert "assert 1 == 2" in found["test_wrong"].traceback


def test_kernels_are_counted_once_and_only_real_transposes():
    text = """
%turn (p: bf16[4,8]) -> bf16[8,4] {
  %p = bf16[4,8]{1,0} parameter(0)
  ROOT %t = bf16[8,4]{1,0} transpose(%p), dimensions={1,0}
}
%convolve (p: f32[2]) -> f32[2] {
  ROOT %c = f32[2]{0} convolution(%p, %p)
}
ENTRY %main (x: bf16[4,8]) -> f32[2] {
  %a = bf16[8,4]{1,0} fusion(%x), kind=kInput, calls=%turn
  %b = bf16[32]{0} bitcast(%a)
  %c = bf16[32]{0} copy(%b)
  %d = (f32[2]{0}, s8[16]{0}) custom-call(%c), custom_call_target="__cublas$lt$matmul"
  ROOT %e = f32[2]{0} fusion(%d), kind=kCustom, calls=%convolve
}
"""
    assert count_kernels(text) == (2, 2, 1, 64)
