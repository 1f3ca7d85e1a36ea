"""The package and the command as a whole."""

import doctest
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import jaxvision as jv
from jaxvision.cli.main import COMMANDS
from jaxvision.files import atomic


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_help_imports_nothing_heavy():
    imports = "; ".join(f"import jaxvision.cli.{name}" for name in COMMANDS)
    assert python(f"{imports}; import sys; print(*{{'jax', 'numpy', 'torch'}} & set(sys.modules))") == "\n"


def test_the_public_names_change_no_global_setting_and_need_no_extra():
    code = """
import logging, os, sys, jax, flax, optax, PIL.Image, PIL.ImageFile
def settings():
    pillow = PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES
    return dict(jax.config.values), dict(os.environ), list(logging.root.handlers), logging.root.level, pillow
before = settings()
from jaxvision import *
print(before == settings(), *{"torch", "tensorflow", "sklearn", "matplotlib"} & set(sys.modules))
"""
    assert python(code) == "True\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(cli, name):
    result = cli(name, "--help")
    assert result.returncode == 0 and f"jaxvision {name}" in result.stdout


def test_the_help_of_train_fits_a_screen_and_names_real_flags(cli):
    short, whole = (cli("train", flag).stdout for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) < 24 and max(map(len, short.splitlines())) < 80
    assert set(re.findall(r"--[a-z-]+", short)) - set(re.findall(r"--[a-z-]+", whole)) == {"--help-all"}


@pytest.mark.parametrize(
    ("words", "hint"),
    [("trian", "'train'"), ("train --epohcs 1", "--epochs"), ("train --model ResNet_18", "'resnet18'?")],
)
def test_a_slip_gets_the_nearest_name(cli, words, hint):
    result = cli(*words.split())
    assert result.returncode == 2 and hint in result.stderr


def test_the_version(cli):
    assert cli("--version").stdout == f"jaxvision {jv.__version__}\n"


def test_bash_completes_commands_and_flags(cli):
    script = cli("--completion", "bash").stdout
    function = re.search(r"complete .*-F (\S+)", script)[1]
    for words, wanted in ("jaxvision rev", "review"), ("jaxvision train --learning-r", "--learning-rate"):
        ask = f'COMP_WORDS=({words}); COMP_CWORD={words.count(" ")}; {function}; echo "${{COMPREPLY[@]}}"'
        assert wanted in subprocess.run(["bash"], input=f"{script}\n{ask}", capture_output=True, text=True).stdout


def test_output_into_a_closed_pipe_ends_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*command, "summary", "lenet5"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, "Error" in result.stderr) == (141, False)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "kept").write_text("old")
    with pytest.raises(RuntimeError), atomic(tmp_path / "kept") as draft:
        draft.write_text("half")
        raise RuntimeError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "old"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vgg_16", {}, "Did you mean 'vgg16'"),
        ("lenet5", {"depth": 2}, "Unknown LeNet option 'depth'"),
        ("lenet5", {"num_classes": 0}, "whole number from 1"),
        ("lenet5", {"dtype": "int8"}, "floating"),
        ("vit_b16", {"num_heads": 5}, "multiple of 5"),
        ("vit_b16", {"image_size": 8192, "patch_size": 1}, "past the limit"),
    ],
)
def test_a_bad_model_or_option_is_named(name, options, message):
    with pytest.raises(jv.InputError, match=message):
        jv.create_model(name, **options)


@pytest.mark.parametrize("name", jv.__all__)
def test_the_example_in_a_public_names_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {module: pytest.importorskip(module) for module in ("jax", "optax", "torch", "torch_ref")}
    names["torch"].manual_seed(0)
    text = getattr(jv, name).__doc__
    test = doctest.DocTestParser().get_doctest(text, names | {"jv": jv, "np": np}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed
