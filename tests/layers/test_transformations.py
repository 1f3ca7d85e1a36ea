"""JAX's transformations through whole models: on the fast path, and on its plain twin where only that can."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision.layers.lowerings import convolution
from jaxvision.models.stages import blank_images, variable_shapes

# Between them: batch-last, Winograd, im2col, space-to-depth, both pools, BatchNorm and attention.
LOWERINGS = ("lenet5", "alexnet", "resnet18", "vit_ti16")
MEMBERS = {
    "lenet5": {},
    "alexnet": {"image_size": 67, "channels": (32, 32, 4, 4, 4), "hidden": 8},
    "vgg11_bn": {"image_size": 32, "channels": (2, 4, 4, 4, 4), "depths": (1, 1, 1, 1, 1), "hidden": 8},
    "resnet50": {"image_size": 16, "width": 2, "depths": (1, 1, 1, 2)},
    "resnet18": {"image_size": 16, "width": 4, "depths": (1, 1, 1, 1)},
    "vit_ti16": {"image_size": 32, "width": 24, "depth": 2},
}


def member(name, **options):
    model = jv.create_model(name, num_classes=3, **MEMBERS[name] | options)
    random = np.random.default_rng(0)

    def draw(path, leaf):
        values = random.normal(size=leaf.shape) * (leaf.size / leaf.shape[-1]) ** -0.5
        return np.float32(1 + values**2 if path[-1].key == "var" else values)

    variables = jax.tree.map_with_path(draw, variable_shapes(model))
    return model, variables, random.normal(size=blank_images(model, 8).shape).astype(np.float32)


def assert_close(ours, theirs):
    ours, theirs = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (ours, theirs))
    assert abs(theirs).max() > 0 and abs(ours - theirs).max() <= 1e-4 * abs(theirs).max()


@pytest.mark.parametrize("name", LOWERINGS)
def test_per_example_gradients_add_up_to_the_batch_gradient(name):
    model, variables, images = member(name)

    def gradient(model, images):
        return jax.grad(lambda params: jnp.sin(model.apply({**variables, "params": params}, images)).sum())(
            variables["params"]
        )

    each = jax.jit(jax.vmap(lambda image: gradient(model, image[None])))(images)
    whole = jax.jit(lambda images: gradient(model.clone(fast=False), images))(images)
    assert_close(jax.tree.map(lambda x: np.sum(np.asarray(x), 0), each), whole)


@pytest.mark.parametrize("name", ["lenet5", "alexnet"])
def test_forward_mode_on_the_plain_twin_agrees_with_reverse_mode_on_the_fast_path(name):
    model, variables, images = member(name)
    plain = model.clone(fast=False)
    _, forward = jax.jit(lambda x: jax.jvp(lambda x: plain.apply(variables, x).sum(), (x,), (jnp.cos(x),)))(images)
    reverse = jax.jit(jax.grad(lambda x: model.apply(variables, x).sum()))(images)
    assert_close(forward, np.vdot(reverse, np.cos(images)))


@pytest.mark.parametrize("name", LOWERINGS)
def test_the_gpu_path_computes_the_same_and_lowers_for_cuda(name, monkeypatch):
    model, variables, images = member(name)

    def run(model):
        return jax.jit(jax.value_and_grad(lambda v: jnp.sin(model.apply(v, images)).sum()))

    expected = run(model.clone(fast=False))(variables)
    for module in ("attention", "norm", "pool", "lowerings.im2col", "lowerings.convolution", "lowerings.matmul"):
        monkeypatch.setattr(f"jaxvision.layers.{module}.platform", lambda: "gpu")
    monkeypatch.setattr("jaxvision.backend.platform", lambda: "gpu")
    try:
        with jax.default_device(jax.devices()[0]):  # part of every trace's cache key, so none of these is reused
            assert_close(run(model)(variables), expected)
            text = run(model).trace(variables).lower(lowering_platforms=("cuda",)).as_text()
    finally:
        convolution.fastest.clear_cache()
        jv.layers.lowerings.matmul.project.clear_cache()
    assert "inlineable" not in text and "LayoutConstraint" in text
    assert ("stablehlo.convolution" in text) == (name in ("alexnet", "resnet18"))


@pytest.mark.parametrize("name", ["resnet18", "vit_ti16"])
def test_rematerialisation_changes_no_gradient(name):
    model, variables, images = member(name)

    def gradient(model):
        return jax.jit(jax.grad(lambda v: model.apply(v, images, train=True, mutable="batch_stats")[0][0, 0]))(
            variables
        )

    assert_close(gradient(model.clone(remat=True)), gradient(model))


def test_flash_attention_is_differentiated_at_an_even_length_and_ignores_the_added_token(monkeypatch):
    """cuDNN cannot be traced without a GPU, so XLA's form of the same function stands in for it."""
    model, variables, images = member("vit_ti16")  # 5 tokens
    real, lengths = jax.nn.dot_product_attention, []

    def stand_in(q, k, v, implementation, **settings):
        lengths.append(q.shape[1])
        return real(q, k, v, **settings)

    def run():
        return jax.jit(jax.value_and_grad(lambda v: jnp.sin(model.apply(v, images)).sum()))(variables)

    expected = run()
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr("jaxvision.layers.attention._cudnn_takes", lambda q, k, v: q.shape == k.shape)
    assert_close(run(), expected)
    assert lengths[-1] == 6


def test_whole_batches_map_and_gradients_have_gradients():
    model, variables, images = member("lenet5")

    def run(model):
        def steepness(images):
            return jnp.square(jax.grad(lambda x: jnp.sin(model.apply(variables, x)).sum())(images)).sum()

        return jax.jit(jax.vmap(jax.grad(steepness)))(np.stack([images, -images]))

    assert_close(run(model), run(model.clone(fast=False)))


def gradient_over(model, variables, images, chosen):
    leaves = flatten_dict(variables["params"])

    def loss(subset):
        return jnp.sin(model.apply({**variables, "params": unflatten_dict(leaves | subset)}, images)).sum()

    return jax.jit(jax.grad(loss))({path: leaves[path] for path in chosen})


@cache
def plain_gradient(name):
    model, variables, images = member(name, fast=False)
    return gradient_over(model, variables, images, flatten_dict(variables["params"]))


def assert_subset_gradient(name, chosen):
    assert_close(gradient_over(*member(name), chosen), {path: plain_gradient(name)[path] for path in chosen})


@pytest.mark.parametrize(
    ("name", "part"), [("vit_ti16", "fc2"), ("vit_ti16", "qkv"), ("resnet50", "layer4_1"), ("vgg11_bn", "fc2")]
)
def test_gradients_of_the_layers_that_fine_tuning_picks(name, part):
    assert_subset_gradient(name, [path for path in plain_gradient(name) if part in path])


@pytest.mark.parametrize("name", ["lenet5", "alexnet", "vgg11_bn", "resnet50", "vit_ti16"])
@settings(max_examples=4)
@given(data=st.data())
def test_the_gradient_of_any_subset_of_weights_is_the_plain_twins(name, data):
    paths = [path for path, gradient in plain_gradient(name).items() if abs(gradient).max() > 1e-6]
    assert_subset_gradient(name, data.draw(st.permutations(paths))[: data.draw(st.integers(1, 8))])


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", ["lenet5", "vgg11_bn", "resnet18"])
def test_one_nan_pixel_shows_in_its_images_logits_and_in_no_others(name, fast):
    model, variables, images = member(name, fast=fast, image_size=64)
    images[3, 30, 30, 0] = np.nan
    assert np.isnan(jv.Classifier(model, variables)(images)).all(1).tolist() == [n == 3 for n in range(8)]
