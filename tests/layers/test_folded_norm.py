"""A 1x1 convolution and its BatchNorm as one product, which only a GPU chooses, against the two in turn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision.layers import ConvNorm
from jaxvision.layers.lowerings import folded_norm
from tests.layers.forms import as_form


@pytest.fixture(autouse=True, scope="module")
def always_folded():
    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        patch.setattr(folded_norm, "pays", lambda *_: True)
        yield


def step(module, fast, x, dtype="float64", wide="float64"):
    """The output, the new statistics and every gradient."""
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x, False))
    variables = jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype(wide), shapes)
    variables["batch_stats"] = jax.tree.map(abs, variables["batch_stats"])

    def run(params, x):
        def apply(params, x):
            return module.apply({**variables, "params": params}, x, True, mutable="batch_stats")

        y, pull_back, statistics = jax.vjp(apply, params, x, has_aux=True)
        return y, statistics, pull_back(jnp.asarray(random.normal(size=y.shape), y.dtype))

    return jax.tree.leaves(jax.jit(as_form(fast, run))(variables["params"], jnp.asarray(x, dtype)))


def errors(ours, theirs):
    return np.array([abs(np.float64(a) - b).max() / (abs(b).max() or 1) for a, b in zip(ours, theirs, strict=True)])


@settings(max_examples=5)
@given(st.tuples(st.integers(3, 5), *[st.integers(1, 7)] * 2, st.integers(2, 5)), st.integers(1, 9), st.integers(1, 2))
def test_it_is_the_convolution_and_then_the_norm(shape, features, stride):
    layer, x = ConvNorm(features, 1, stride), np.random.default_rng(shape).normal(2, size=shape)
    assert errors(step(layer, True, x), step(layer, False, x)).max() < 1e-10


@pytest.mark.parametrize("mean", [0, 1, 30])
def test_in_bfloat16_it_is_as_near_to_the_truth_as_the_two_in_turn(mean):
    layer, x = ConvNorm(64, 1), np.random.default_rng(0).normal(mean, size=(8, 12, 12, 16))
    x = np.float64(jnp.asarray(x, "bfloat16"))
    truth = step(layer, False, x)
    folded, plain = (errors(step(layer, fast, x, "bfloat16", "float32"), truth) for fast in (True, False))
    assert folded.max() < 1.5 * plain.max()


def test_a_frozen_stage_keeps_its_statistics():
    model = jv.create_model("resnet50", width=2, depths=(1, 1, 1, 1), num_classes=3, dtype="float64")
    model, x = model.clone(frozen=("layer2_0",)), np.random.default_rng(0).normal(size=(3, 40, 40, 3))
    for ours, theirs in zip(step(model, True, x), step(model, False, x), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)  # a bias before a norm has no gradient at all
