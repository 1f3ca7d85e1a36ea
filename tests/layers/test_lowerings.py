"""Every fast lowering, with its gradients, against the plain `lax` operation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision.layers import (
    BatchNorm,
    ConvNorm,
    LayerNorm,
    SelfAttention,
    avg_pool,
    gelu,
    max_pool,
    relu,
)
from jaxvision.layers.lowerings import batch_last, convolution, folded_norm, general, im2col, winograd
from jaxvision.layers.lowerings.matmul import project
from jaxvision.layers.lowerings.taps import Taps
from jaxvision.layers.lowerings.windows import Windows
from jaxvision.models.stages import blank_images, variable_shapes
from tests.layers.forms import as_form

few = settings(max_examples=8)  # each example compiles a program
sides = st.integers(1, 15)


@pytest.fixture(autouse=True, scope="module")
def strict_float64():
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.default_device("cpu"):
        yield


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def errors(fast, plain, *args):
    """The relative error of the output, then of each gradient."""

    def run(function, *args):
        y, pull_back = jax.vjp(function, *args)
        return y, pull_back(jnp.asarray(np.random.default_rng(0).normal(size=y.shape), y.dtype))

    ours, theirs = (jax.tree.leaves(jax.jit(partial(run, function))(*args)) for function in (fast, plain))
    assert [(a.shape, a.dtype) for a in ours] == [(b.shape, b.dtype) for b in theirs]
    ours, theirs = ([np.float64(leaf) for leaf in side] for side in (ours, theirs))
    return [abs(a - b).max() / (abs(b).max() or 1) for a, b in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize(("eigen", "rows"), [(False, 16_384), (True, 16_386), (True, 16_385)])
def test_a_tall_product_takes_its_gradient_in_blocks(eigen, rows, monkeypatch):
    monkeypatch.setattr("jaxvision.layers.lowerings.matmul.prefers_eigen", lambda: eigen)
    args = normal(rows, 3), normal(3, 5), None
    assert max(errors(partial(project, fast=True), partial(project, fast=False), *args)) < 1e-12


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (5, 2, 2), (7, 1, 3), (1, 2, 1)])
def test_the_usual_depthwise_convolutions(size, stride, padding):
    form = {"taps": Taps((size, size), (stride, stride)), "padding": (padding, padding), "groups": 4}
    forms = partial(general.fastest, **form), partial(general.plain, **form)
    assert max(errors(*forms, normal(2, 7, 10, 4), normal(size, size, 1, 4), None)) < 1e-12


@st.composite
def convolutions(draw, strides=(1, 1), sizes=(1, 5), channels=(2, 1, 5)):
    size, stride, padding = (draw(st.integers(*bounds)) for bounds in (sizes, strides, (0, 3)))
    channels = st.sampled_from(channels)
    height, width = (max(size - 2 * padding, 1) + draw(st.integers(0, 11)) for _ in "hw")
    x = normal(draw(st.sampled_from([2, 1, 3, 9])), height, width, draw(channels))
    return x, normal(size, size, x.shape[-1], draw(channels)), Windows.sliding(x.shape, size, stride, padding)


def oracle(windows):
    return lambda x, kernel, bias=None: convolution.plain(x, kernel, bias, windows.step, windows.padding)


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=14)
@given(pairs, pairs, pairs, pairs, st.sampled_from([(4, 1, 1), (3, 1, 2), (2, 3, 2), (1, 2, 3)]), sides)
def test_grouped_depthwise_dilated_and_oblong_convolutions(size, stride, dilation, padding, channels, more):
    (groups, inputs, outputs), taps = channels, Taps(size, stride, dilation)
    x, kernel = (
        normal(3, taps.span[0] + more, taps.span[1] + 2, groups * inputs),
        normal(*size, inputs, groups * outputs),
    )
    form = {"taps": taps, "padding": (padding[0] - 1, padding[1] - 1), "groups": groups}
    forms = partial(general.fastest, **form), partial(general.plain, **form)
    assert max(errors(*forms, x, kernel, normal(groups * outputs))) < 1e-12


@few
@given(convolutions(sizes=(2, 5)), st.data())
def test_winograd(case, data):
    x, kernel, windows = case
    tile = data.draw(st.integers(2, winograd.LARGEST_SPAN + 1 - windows.size))
    assert max(errors(lambda x, k: winograd.convolve(x, k, windows, tile), oracle(windows), x, kernel)) < 1e-12


@few
@given(convolutions())
def test_batch_last(case):
    x, kernel, windows = case
    args = x, kernel, normal(kernel.shape[-1])
    assert max(errors(lambda *args: batch_last.convolve(*args, windows), oracle(windows), *args)) < 1e-12


@few
@given(convolutions(strides=(1, 3)))
def test_im2col(case):
    x, kernel, windows = case
    assert max(errors(lambda x, k: im2col.convolve(x, k, windows), oracle(windows), x, kernel)) < 1e-12


@settings(max_examples=15)
@given(convolutions(strides=(1, 4), sizes=(1, 7), channels=(33, 3, 1)))
def test_whatever_the_rule_picks(case):
    x, kernel, windows = case
    fast = partial(convolution.fastest, stride=windows.step, padding=windows.padding)
    assert max(errors(fast, oracle(windows), x, kernel, normal(kernel.shape[-1]))) < 1e-12


ROUTES = {
    "winograd": ((4, 24, 23, 64), 3, 64, 1, 1),
    "winograd 5x5": ((4, 13, 12, 48), 5, 64, 1, 2),
    "space to depth": ((3, 67, 70, 3), 11, 48, 4, 2),
    "patches": ((2, 17, 12, 3), 4, 8, 4, 0),
    "whole map": ((2, 5, 5, 4), 5, 8, 1, 0),
    "strided 1x1": ((2, 7, 8, 4), 1, 8, 2, 0),
    "batch last": ((9, 11, 12, 2), 5, 6, 1, 0),
    "thin im2col": ((2, 48, 47, 3), 3, 40, 1, 1),
    "im2col": ((2, 9, 10, 3), 3, 40, 2, 1),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 3e-5), (jnp.bfloat16, 2e-2)])
def test_each_route_keeps_its_dtype_and_precision(route, dtype, bound):
    shape, size, outputs, stride, padding = ROUTES[route]
    args = normal(*shape, dtype=dtype), normal(size, size, shape[-1], outputs, dtype="f"), normal(outputs, dtype="f")

    def exact(*args):
        return convolution.plain(*(arg.astype(np.float64) for arg in args), stride, padding).astype(dtype)

    assert max(errors(partial(convolution.fastest, stride=stride, padding=padding), exact, *args)) < bound


@few
@given(st.sampled_from([3, 1, 8, 9, 64, 65, 4097]), st.sampled_from([5, 1, 256]), st.sampled_from([7, 1, 512]))
def test_dense(rows, inputs, outputs):
    args = normal(rows, inputs), normal(inputs, outputs), normal(outputs)
    assert max(errors(partial(project, fast=True), partial(project, fast=False), *args)) < 1e-12


@few
@given(sides, sides, st.sampled_from([2, 32]), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_max_pool_sends_ties_where_lax_does(height, width, channels, size, stride, padded):
    padding = size // 2 * padded
    assume(min(height, width) + 2 * padding >= size)
    x = normal(2, height, width, channels).round() - 3  # many ties, and below any zero padding
    pool = partial(max_pool, size=size, stride=stride, padding=padding)
    assert max(errors(pool, as_form(False, pool), x)) < 1e-12


@few
@given(sides, sides, st.integers(1, 3), st.sampled_from([3, 32]))
def test_avg_pool(height, width, size, channels):
    assume(min(height, width) >= size)
    pool = partial(avg_pool, size=size)
    assert max(errors(pool, as_form(False, pool), normal(2, height, width, channels))) < 1e-12


def test_activations():
    x = np.concatenate([normal(4, 40) * 3, np.zeros((1, 40))])
    assert max(errors(relu, jax.nn.relu, x)) == 0
    assert max(errors(gelu, partial(jax.nn.gelu, approximate=False), x)) < 1e-12


@few
@given(st.lists(st.integers(1, 9), min_size=1, max_size=2), st.sampled_from([5, 3, 40]))
def test_layer_norm(tokens, width):
    def layer_norm(fast, x, params):
        return as_form(fast, LayerNorm(1e-6).apply)({"params": params}, x)

    args = normal(*tokens, width) + 5, {"scale": normal(width), "bias": normal(width) + 1}
    assert max(errors(partial(layer_norm, True), partial(layer_norm, False), *args)) < 1e-12


def attention(fast, heads, queries, x, params):
    return as_form(fast, SelfAttention(heads).apply)({"params": params}, x, None, False, queries)


def attention_inputs(batch, tokens, width, dtype=np.float64):
    params = {
        name: {"kernel": normal(width, outputs, dtype=dtype) * width**-0.5, "bias": normal(outputs, dtype=dtype)}
        for name, outputs in (("qkv", 3 * width), ("out", width))
    }
    return normal(batch, tokens, width, dtype=dtype), params


@few
@given(st.integers(1, 3), st.sampled_from([5, 2, 65, 257]), st.integers(1, 3), sides, st.sampled_from([None, 1]))
def test_attention(batch, tokens, heads, size, queries):
    fast, plain = (partial(attention, fast, heads, queries) for fast in (True, False))
    assert max(errors(fast, plain, *attention_inputs(batch, tokens, heads * size))) < 1e-12


def test_attention_keeps_its_dtype_and_survives_scores_that_would_overflow():
    x, params = attention_inputs(2, 17, 16, np.float32)
    fast, plain = (partial(attention, fast, 2, None) for fast in (True, False))
    assert max(errors(fast, plain, x.astype(jnp.bfloat16), params)) < 3e-2
    assert max(errors(fast, plain, 10 * x, params)) < 1e-4


@pytest.mark.parametrize(("width", "mlp_width"), [(32, 64), (64, 256)])
def test_a_transformer_block_keeps_few_activations(width, mlp_width):
    """By hand: the input of each norm and product, q, k and v, the attention weights, and GELU's input."""
    batch, tokens, heads = 16, 17, 2

    def scratch(depth):
        options = {"image_size": 16, "width": width, "mlp_width": mlp_width, "num_heads": heads, "depth": depth}
        model = jv.create_model("vit_compact", **options)
        gradient = jax.jit(jax.grad(lambda variables, x: model.apply(variables, x).sum()))
        with jax.enable_x64(False):
            program = gradient.lower(variable_shapes(model), blank_images(model, batch)).compile()
        return program.memory_analysis().temp_size_in_bytes

    needed = 4 * batch * tokens * (8 * width + 2 * mlp_width + heads * tokens)
    assert (scratch(4) - scratch(2)) / 2 < 1.15 * needed


def batch_norm(fast, x, params, activation=None):
    stats = {"mean": jnp.zeros(x.shape[-1], x.dtype), "var": jnp.ones(x.shape[-1], x.dtype)}
    apply = as_form(fast, BatchNorm(activation=activation).apply)
    return apply({"params": params, "batch_stats": stats}, x, True, mutable="batch_stats")[0]


activations = st.sampled_from([None, relu, jax.nn.silu, jax.nn.hard_swish])


@few
@given(st.integers(3, 5), sides, sides, activations)
def test_batch_norm(batch, height, width, activation):
    args = normal(batch, height, width, 3) + 5, {"scale": normal(3), "bias": normal(3)}
    assert max(errors(*(partial(batch_norm, fast, activation=activation) for fast in (True, False)), *args)) < 1e-11


@few
@given(st.integers(2, 4), activations, st.sampled_from([(np.float64, 1e-11), (np.float32, 1e-4)]))
def test_a_widening_convolution_folded_into_its_norm(inputs, activation, precision):
    (dtype, bound), layer = precision, ConvNorm(3 * inputs, 1, activation=activation)
    x = normal(3, 9, 11, inputs, dtype=dtype) + 3
    variables = jax.tree.map(
        lambda v: 1 + normal(*v.shape, dtype=dtype) / 3, jax.eval_shape(lambda: layer.init(jax.random.key(0), x, False))
    )
    assert folded_norm.pays(x, layer.features)

    def run(fast, x, params):
        return as_form(fast, layer.apply)({**variables, "params": params}, x, True, mutable="batch_stats")

    assert max(errors(lambda *a: run(True, *a)[0], lambda *a: run(False, *a)[0], x, variables["params"])) < bound
    ours, theirs = (jax.tree.leaves(run(fast, x, variables["params"])[1]) for fast in (True, False))
    np.testing.assert_allclose(ours, theirs, rtol=bound)


def test_batch_norm_does_not_cancel_on_a_large_mean():
    x = np.float32([10000, 10001]).reshape(1, 2, 1, 1)
    y = batch_norm(True, x, {"scale": np.ones(1, "f"), "bias": np.zeros(1, "f")})
    np.testing.assert_allclose(y.ravel(), [-1, 1], rtol=1e-4)
