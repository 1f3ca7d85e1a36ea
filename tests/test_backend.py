"""What is decided by the machine: compiler options, precision and the card's memory."""

import os
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxvision import backend
from jaxvision.layers import init


@pytest.fixture
def card(monkeypatch):
    def insert(capability="9.0"):
        device = SimpleNamespace(platform="gpu", compute_capability=capability)
        monkeypatch.setattr(backend, "device", lambda: device)

    return insert


def test_a_gpu_keeps_xlas_own_choice_of_cuda_graphs(card):
    card()
    assert backend.compiler_options() == {"xla_gpu_enable_triton_gemm": False}


def test_the_users_flags_win(card, monkeypatch):
    card()
    jax.devices()  # XLA has read the variable before it changes
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer= --xla_gpu_enable_triton_gemm=true")
    assert backend.compiler_options() == {}


def test_an_option_that_xla_lacks_is_dropped(monkeypatch):
    options = {"xla_from_another_year": True, "xla_cpu_prefer_vector_width": 256}
    monkeypatch.setitem(backend.COMPILER_OPTIONS, backend.platform(), options)
    assert backend.compiler_options() == {"xla_cpu_prefer_vector_width": 256}
    assert backend.jit(lambda x: x + 1)(1) == 2


def test_no_host_waits_for_another_to_tune_its_kernels(card, monkeypatch):
    card()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert backend.compiler_options()["xla_gpu_shard_autotuning"] is False


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [("7.0", "float32"), ("7.5", "float32"), ("8.0", "bfloat16"), ("12.0", "bfloat16"), ("gfx90a", "float32")],
)
def test_the_precision_suits_the_card(card, capability, dtype):
    card(capability)
    assert backend.training_dtype() == dtype


@pytest.mark.parametrize(("theirs", "seen"), [(None, ["false"]), ("true", [])])
def test_beside_pytorch_jax_starts_without_claiming_the_card(monkeypatch, theirs, seen):
    name, found = "XLA_PYTHON_CLIENT_PREALLOCATE", []
    monkeypatch.setattr(os, "environ", {name: theirs} if theirs else {})
    monkeypatch.setitem(sys.modules, "torch", sys.modules.get("torch"))
    monkeypatch.setattr(jax, "devices", lambda: found.append(os.environ[name]))
    backend.leave_room_for_torch()
    assert found == seen and os.environ.get(name) == theirs


def test_an_idle_nvidia_card_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(backend, "NVIDIA_CARDS", (tmp_path, backend.NVIDIA_CARDS[1]))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    backend.warn_of_idle_gpu()
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    backend.warn_of_idle_gpu()
    assert not caplog.text
    monkeypatch.delenv("JAX_PLATFORMS")
    backend.warn_of_idle_gpu()
    assert "NVIDIA card" in caplog.text and "pip install '.[cuda]'" in caplog.text


@given(st.integers(1, 40), st.sampled_from([100, 224, 500]))
def test_chunks_change_no_result_and_keep_the_order(count, side):
    def function(weights, x, labels):
        return {"y": x * weights}, labels + 1

    args = np.float32(2), np.arange(3.0 * count, dtype=np.float32).reshape(count, 3), np.arange(count)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(backend.in_chunks(function, side))(*args), function(*args))


def test_the_key_for_initial_weights_draws_what_philox_does():
    def draws(key):
        first, second = jax.random.split(jax.random.fold_in(key, 7))
        return jax.random.normal(first, (3, 5)), jax.random.uniform(second, (4,))

    expected = jax.jit(lambda seed: draws(jax.random.key(seed, impl="philox4x32")))(3)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(lambda seed: draws(init.key(seed)))(3), expected)


def test_tracing_is_noticed_even_where_no_argument_is_traced():
    seen = []
    for transform in (lambda f: f, jax.jit, jax.grad, jax.vmap):
        transform(lambda x: seen.append(backend.is_tracing()) or x.sum())(np.ones(2))
    assert seen == [False, True, True, True]
