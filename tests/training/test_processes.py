"""Real processes: killed, signalled, out of disk and memory, and on several devices and hosts."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and resource limits")

LENET = ["--option", "channels=2,4,8", "--option", "hidden=8", "--image-size", "16", "--augment.shift", "1"]
LENET += ["--epochs", "5", "--batch-size", "16", "--checkpoint-epochs", "1"]
# The smallest member of a family with BatchNorm and dropout. SGD, since Adam would magnify rounding.
VGG = ["--model", "vgg11_bn", "--image-size", "32", "--option", "channels=2,2,2,2,2", "--option", "hidden=8"]
VGG += ["--option", "depths=1,1,1,1,1", "--option", "fast=false", "--optimizer", "sgd", "--learning-rate", "0.003"]
VGG += ["--epochs", "3", "--batch-size", "16", "--limit", "48", "21", "--augment.mixup", "0.2"]

# The command, except that it does something to itself the nth time that it calls a given function.
SABOTAGE = """
import os, pkgutil, resource, signal, sys
from jaxvision.cli.main import main
from jaxvision.cli.process import set_up_process
set_up_process()
owner, name, nth, deed = sys.argv[1:5]
owner, calls = pkgutil.resolve_name(owner), []
original = getattr(owner, name)
def sabotaged(*args, **kwargs):
    calls.append(None)
    if len(calls) == int(nth):
        exec(deed)
    return original(*args, **kwargs)
setattr(owner, name, sabotaged)
main(sys.argv[5:])
"""
ADVANCE = "jaxvision.training.progression", "take_steps"
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture(scope="module")
def data(tmp_path_factory, blobs):
    folder = tmp_path_factory.mktemp("idx")
    for name, (images, labels) in {"train": blobs(160, 8), "t10k": blobs(30, 8, seed=1)}.items():
        for kind, array in {"images-idx3": images[..., 0], "labels-idx1": labels.astype(np.uint8)}.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{name}-{kind}-ubyte").write_bytes(header + array.tobytes())
    return folder


@pytest.fixture(scope="module")
def start(command, data):
    started = []

    def launch(out, *flags, sabotage=(), devices=1, **pipes):
        program = [sys.executable, "-c", SABOTAGE, *sabotage] if sabotage else command
        arguments = [*program, "train", "--data", data, "--out", out, "--no-plots", *flags]
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        environment["JAX_COMPILATION_CACHE_DIR"] = jax.config.jax_compilation_cache_dir
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **pipes}
        started.append(subprocess.Popen(list(map(str, arguments)), env=environment, text=True, **pipes))
        return started[-1]

    yield launch
    for process in started:
        process.kill()


def finish(process, status=0):
    _, errors = process.communicate()
    assert process.returncode == status and "Traceback" not in errors, errors
    return errors


@pytest.fixture(scope="module")
def whole(start, outcome, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    finish(start(folder, *LENET))
    return outcome(folder)


def kill_and_resume(start, folder, points):
    for point in points:
        finish(start(folder, *LENET, "--resume", sabotage=(*point, KILL)), -signal.SIGKILL)
    finish(start(folder, *LENET, "--resume"))
    assert not list(folder.rglob(".partial-*")) and len(list(folder.glob("checkpoints/*"))) <= 2


def test_killed_before_the_first_checkpoint_and_during_a_later_one(start, whole, outcome, tmp_path):
    kill_and_resume(start, tmp_path, [(*ADVANCE, 2), ("orbax.checkpoint:PyTreeCheckpointHandler", "finalize", 3)])
    assert outcome(tmp_path) == whole


@pytest.mark.slow
def test_killed_in_every_kind_of_write(start, whole, outcome, tmp_path):
    points = [
        ("pathlib:Path", "write_text", 1),  # train.json
        ("jaxvision.store.saved_model", "write_safetensors", 1),
        ("jaxvision.store.checkpoints", "_checksum", 2),
        (
            "jaxvision.store.checkpoints:Checkpoints",
            "listed",
            5,
        ),  # between a checkpoint and the removal of an old one
        ("jaxvision.store.checkpoints", "_link", 1),  # while going back to a checkpoint
        ("jaxvision.training.run", "write_record", 2),  # result.json
    ]
    kill_and_resume(start, tmp_path, points)
    assert outcome(tmp_path) == whole


@pytest.mark.slow
def test_killed_at_random_moments(start, whole, outcome, tmp_path):
    moments = random.Random(0)
    for _ in range(4):
        process = start(tmp_path, *LENET, "--resume", "--checkpoint-seconds", "0")
        next((line for line in process.stderr if line.startswith("epoch")), None)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        process.communicate()
    kill_and_resume(start, tmp_path, [])
    assert outcome(tmp_path) == whole


def test_signals_save_and_a_second_run_is_kept_out(start, whole, outcome, cli, data, tmp_path):
    pause = "print('paused', flush=True); sys.stdin.readline()"
    for number in signal.SIGINT, signal.SIGTERM:
        process = start(tmp_path, *LENET, "--resume", sabotage=(*ADVANCE, 1, pause), stdin=subprocess.PIPE)
        assert process.stdout.readline() == "paused\n"
        second = cli("train", "--data", data, "--out", tmp_path, "--resume")
        assert second.returncode == 2 and "Another run is using" in second.stderr
        process.send_signal(number)
        assert "and saved. To carry on, add --resume" in finish(process, 128 + number)
    assert "resumed at step 2" in finish(start(tmp_path, *LENET, "--resume"))
    assert outcome(tmp_path) == whole


def test_a_full_disk_loses_nothing(start, whole, outcome, tmp_path):
    """A limit on the size of files makes writes fail as a full disk does."""
    fill = "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    errors = finish(start(tmp_path, *LENET, sabotage=("jaxvision.store.checkpoints", "_checkpointer", 2, fill)), 2)
    assert "Could not write" in errors.splitlines()[-1] and "space" in errors.splitlines()[-1]
    assert "resumed at step 9" in finish(start(tmp_path, *LENET, "--resume"))
    assert outcome(tmp_path) == whole


@pytest.mark.slow
def test_running_out_of_memory(start, tmp_path):
    used = "int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()"
    squeeze = f"resource.setrlimit(resource.RLIMIT_AS, ({used} + (200 << 20),) * 2)"
    errors = finish(start(tmp_path, "--batch-size", "20000", sabotage=(*ADVANCE, 1, squeeze)), 2)
    assert "Out of memory" in errors.splitlines()[-1] and "--batch-size" in errors.splitlines()[-1]


@pytest.mark.slow
def test_closed_pipes_do_not_end_the_run(start, whole, outcome, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(tmp_path, *LENET, stdout=writer, stderr=writer)
    os.close(writer)
    process.wait()
    assert outcome(tmp_path) == whole and (tmp_path / "result.json").exists()


def assert_same_to_rounding(folder: Path, reference: Path):
    """The weights file holds BatchNorm's running statistics, which differ by far more if each device takes its own."""
    ours, theirs = (json.loads((path / "result.json").read_text()) for path in (folder, reference))
    for name in "loss", "val_loss":
        np.testing.assert_allclose(*([row[name] for row in run["history"]] for run in (ours, theirs)), rtol=1e-5)
    assert ours["scores"]["examples"] == theirs["scores"]["examples"] == 21
    weights = load_file(folder / "model.safetensors")
    for name, expected in load_file(reference / "model.safetensors").items():
        np.testing.assert_allclose(weights[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
    assert any(name.startswith("batch_stats") for name in weights)


@pytest.fixture(scope="module")
def one_device(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    finish(start(folder, *VGG))
    return folder


def test_four_devices_match_one_and_resume_on_one(start, one_device, tmp_path):
    stop = "signal.raise_signal(signal.SIGTERM)"
    assert "on 4 x cpu" in finish(start(tmp_path, *VGG, devices=4, sabotage=(*ADVANCE, 3, stop)), 143)
    assert "on 1 x cpu" in finish(start(tmp_path, "--resume"))
    assert_same_to_rounding(tmp_path, one_device)


@pytest.mark.slow
def test_four_devices_through_the_fast_layers(start, whole, outcome, tmp_path):
    assert "on 4 x cpu" in finish(start(tmp_path, *LENET, devices=4))
    np.testing.assert_allclose(*([row["loss"] for row in run[1]] for run in (outcome(tmp_path), whole)), rtol=1e-4)


@pytest.mark.slow
def test_two_hosts_match_one_device_stop_together_and_fail_together(start, one_device, tmp_path):
    def hosts(*flags, sabotage=()):
        with socket.create_server(("127.0.0.1", 0)) as free:
            joining = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--hosts", 2]
        return [start(tmp_path, *VGG, *flags, *joining, "--host", n, sabotage=sabotage * n) for n in (0, 1)]

    for process in hosts(sabotage=(*ADVANCE, 3, "signal.raise_signal(signal.SIGTERM)")):  # only host 1 is signalled
        finish(process, 143)
    first, second = hosts("--resume", sabotage=("jaxvision.training.run", "saved_plan", 1, "open('/no/such/file')"))
    assert "Host 1 stopped the run" in finish(first, 2) and "/no/such/file" in finish(second, 2)
    first, second = hosts("--resume", "--stream")
    assert "on 2 x cpu on 2 hosts" in finish(first) and "epoch" not in finish(second)
    assert_same_to_rounding(tmp_path, one_device)
