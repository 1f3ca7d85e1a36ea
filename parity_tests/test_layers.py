"""The places where Flax's defaults and PyTorch's differ, each with the right value for a small input."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional as F

from jaxvision import InputError, layers
from jaxvision.models import create_model
from jaxvision.models.stages import variable_shapes
from jaxvision.models.vit import sincos_positions
from jaxvision.parity.comparison import to_channels_first
from jaxvision.parity.twins import channels_last
from tests.layers.forms import as_form

KEY = jax.random.key(0)
both_lowerings = pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])


def row(*values):
    """One image of one row and one channel."""
    return np.array(values, np.float32).reshape(1, 1, -1, 1)


def test_flatten_goes_channel_by_channel():
    assert_array_equal(layers.flatten(np.arange(8).reshape(1, 2, 2, 2).transpose(0, 2, 3, 1))[0], np.arange(8))


def test_gelu_is_the_exact_one():
    model = create_model("vit_b16", image_size=16, width=1, num_heads=1, mlp_width=1, depth=1)
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), variable_shapes(model))
    block = variables["params"]["block0"]
    block["fc1"]["bias"][:], block["fc2"]["kernel"][:] = 2.7, 1
    _, state = jax.jit(partial(model.apply, mutable=["intermediates"]))(variables, np.zeros((1, 16, 16, 3), np.float32))
    assert_allclose(state["intermediates"]["stages"]["block0"], 2.690639, atol=2e-6)  # the tanh form gives 2.691113


@pytest.mark.parametrize(
    ("values", "eps", "expected"),
    [
        ([-0.001, 0.001], 1e-5, 0.3015),
        ([-0.001, 0.001], 1e-6, 0.7071),
        ([-0.001, 0.001], 1e-12, 1.0),
        ([10_000, 10_001], 1e-6, 1.0),  # a one-pass variance cancels here, and gives 500
    ],
)
def test_layer_norm(values, eps, expected):
    y, _ = jax.jit(layers.LayerNorm(eps).init_with_output)(KEY, np.array([values], np.float32))
    assert_allclose(y[0], [-expected, expected], atol=1e-4)


@pytest.mark.parametrize("offset", [0, 10_000])
def test_batch_norm_weights_the_new_value_and_keeps_the_unbiased_variance(offset):
    norm, x = layers.BatchNorm(), row(0, 2) + offset
    y, state = jax.jit(lambda x: norm.apply(norm.init(KEY, x, False), x, True, mutable=["batch_stats"]))(x)
    assert_allclose(y.ravel(), [-1, 1], atol=1e-3)
    assert_allclose(state["batch_stats"]["mean"], 0.1 * (1 + offset), rtol=1e-6)
    assert_allclose(state["batch_stats"]["var"], 1.1, rtol=1e-6)


def test_batch_norm_refuses_one_value():
    norm = layers.BatchNorm()
    with pytest.raises(InputError, match="one value"):
        jax.eval_shape(lambda x: norm.apply(norm.init(KEY, x, False), x, True, mutable=True), row(1))


@both_lowerings
def test_padding_is_even_at_stride_two(fast):
    conv = layers.Conv(1, 3, stride=2, padding=1, use_bias=False)
    ones = {"params": {"kernel": np.ones((3, 3, 1, 1), np.float32)}}
    assert_array_equal(jax.jit(as_form(fast, conv.apply))(ones, row(1, 2, 3, 4)).ravel(), [3, 9])
    pool = jax.jit(lambda x: as_form(fast, layers.max_pool)(x, 3, stride=2, padding=1))
    assert_array_equal(pool(row(1, 2, 3, 4)).ravel(), [2, 4])
    assert_array_equal(pool(-row(1, 2, 3, 4)).ravel(), [-1, -2])  # the border is no zero


@pytest.mark.parametrize(
    ("values", "expected"), [([0, 3, 6], [0, 0, 1.5, 3, 4.5, 6, 6]), ([0, 1, 2, 3, 4], [0.5, 2, 3.5])]
)
def test_adaptive_windows_are_uneven(values, expected):
    assert_allclose(layers.adaptive_avg_pool(row(*values), len(expected))[0, 0, :, 0], expected, atol=1e-6)


@both_lowerings
def test_products_are_true_float32(fast):
    """TF32 would round 1024.5. Only a GPU can fail this."""
    x, eye = np.full((64, 8, 8, 64), 1024.5, np.float32), np.eye(64, dtype=np.float32)
    for layer, kernel in (layers.Dense(64), eye), (layers.Conv(64, 1), eye[None, None]):
        assert_array_equal(
            jax.jit(as_form(fast, layer.apply))({"params": {"kernel": kernel, "bias": 0 * eye[0]}}, x), x
        )


def assert_same_with_gradient(ours, theirs, x):
    tensor = to_channels_first(x).requires_grad_()
    expected = theirs(tensor)
    cotangent = torch.rand(expected.shape, dtype=expected.dtype, generator=torch.Generator().manual_seed(0))
    expected.backward(cotangent)
    with jax.enable_x64(True):
        y, (gradient,) = jax.jit(lambda x, g: (ours(x), jax.vjp(ours, x)[1](g)))(x, channels_last(cotangent))
    assert_allclose(y, channels_last(expected), rtol=1e-12, atol=1e-12)
    assert_allclose(gradient, channels_last(tensor.grad), rtol=1e-12, atol=1e-12)


@both_lowerings
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 0), (3, 2, 1)], ids=str)
def test_ties_send_the_gradient_where_pytorch_does(window, fast):
    x = np.random.default_rng(0).integers(-1, 2, (2, 9, 8, 3)).astype(np.float64)
    assert_same_with_gradient(
        lambda x: as_form(fast, layers.max_pool)(jax.nn.relu(x), window[0], stride=window[1], padding=window[2]),
        lambda x: F.max_pool2d(F.relu(x), *window),
        x,
    )


@settings(max_examples=8)
@given(st.integers(2, 15), st.integers(2, 15), st.integers(1, 7))
def test_average_pools_of_any_map(height, width, size):
    x = np.random.default_rng(0).normal(size=(2, height, width, 3))
    assert_same_with_gradient(lambda x: layers.adaptive_avg_pool(x, size), lambda x: F.adaptive_avg_pool2d(x, size), x)
    assert_same_with_gradient(lambda x: layers.avg_pool(x, 2), lambda x: F.avg_pool2d(x, 2), x)


def test_local_response_norm_is_the_papers():
    x = np.random.default_rng(0).normal(0, 50, (2, 3, 3, 7))
    assert_same_with_gradient(layers.local_response_norm, torch.nn.LocalResponseNorm(5, alpha=5e-4, k=2), x)
    assert_allclose(layers.local_response_norm(jnp.full((1, 1, 1, 5), 100.0))[0, 0, 0, 2], 100 / 7**0.75, rtol=1e-6)


def test_sine_cosine_positions_run_over_columns_and_rows():
    table = sincos_positions(grid=3, width=8)
    assert not table[0].any()
    columns, rows = 2 * np.array([1, 0.01]), 1 * np.array([1, 0.01])  # the patch in row 1, column 2
    assert_allclose(table[1 + 5], np.concatenate([np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)]))


def test_attention_dropout_differs_between_examples_and_heads():
    heads, tokens = 4, 16
    attention, x = layers.SelfAttention(heads, dropout=0.5), np.ones((3, tokens, heads), np.float32)
    eye = np.eye(heads, dtype=np.float32)  # even attention over values of one: each output counts its kept weights
    qkv = {"kernel": np.hstack([0 * eye, 0 * eye, eye]), "bias": np.zeros(3 * heads, np.float32)}
    variables = {"params": {"qkv": qkv, "out": {"kernel": eye, "bias": 0 * eye[0]}}}
    y = np.asarray(jax.jit(lambda x: attention.apply(variables, x, None, True, rngs={"dropout": KEY}))(x))
    assert len({tuple(y[example, :, head]) for example in range(3) for head in range(heads)}) == 3 * heads
    assert abs(y.mean() - 1) < 0.1
