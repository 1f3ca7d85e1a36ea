import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvision as jv
from jaxvision.training.losses import cross_entropy

IMAGES = np.random.default_rng(0).normal(size=(6, 2, 2, 1)).astype(np.float32)
LABELS = np.arange(6) % 3


class Own(nn.Module):
    @nn.compact
    def __call__(self, images, train=False):
        x = nn.Dropout(0.5, deterministic=not train)(nn.Dense(16, name="body")(images.reshape(len(images), -1)))
        return nn.Dense(3, name="head")(x)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Own().init)(jax.random.key(0), IMAGES)


def test_the_state_is_donated_but_the_callers_arrays_survive(variables):
    optimizer, key = optax.sgd(0.1), jax.random.key(1)
    state = jv.TrainState.create(variables, optimizer, key)
    after, _ = jv.make_train_step(Own(), optimizer)(state, IMAGES, LABELS)
    assert state.params["head"]["kernel"].is_deleted()
    assert not any(leaf.is_deleted() for leaf in [key, *jax.tree.leaves(variables)])
    assert after.step == 1
    assert not np.array_equal(after.params["head"]["kernel"], variables["params"]["head"]["kernel"])


def test_dropout_depends_on_the_key_and_the_step_alone(variables):
    optimizer = optax.sgd(0.0)
    step = jv.make_train_step(Own(), optimizer)

    def losses(seed):
        state, first = step(jv.TrainState.create(variables, optimizer, jax.random.key(seed)), IMAGES, LABELS)
        return float(first["loss"]), float(step(state, IMAGES, LABELS)[1]["loss"])

    assert losses(1) == losses(1)
    assert len({*losses(1), *losses(2)}) == 4


def test_frozen_parameters_stay_put_and_have_no_optimiser_state(variables):
    optimizer = optax.adamw(0.1)
    state = jv.TrainState.create(variables, optimizer, jax.random.key(1), frozen=("body",))
    state, _ = jv.make_train_step(Own(), optimizer)(state, IMAGES, LABELS)
    np.testing.assert_array_equal(state.variables["params"]["body"]["kernel"], variables["params"]["body"]["kernel"])
    assert list(optax.tree.get(state.opt_state, "mu")) == ["head"]


def test_an_unknown_frozen_name_is_refused(variables):
    with pytest.raises(jv.InputError, match="Did you mean 'body'"):
        jv.TrainState.create(variables, optax.sgd(0.1), jax.random.key(1), frozen=("bodi",))


def test_own_loss_and_transform_run_inside_the_step(variables):
    optimizer = optax.sgd(0.1)
    step = jv.make_train_step(
        Own(),
        optimizer,
        loss=lambda logits, labels: jnp.square(logits).sum() + labels.sum(),
        transform=lambda key, images, labels: (images * 0.0, labels + 1),
    )
    _, metrics = step(jv.TrainState.create(variables, optimizer, jax.random.key(1)), np.uint8(IMAGES > 0), LABELS)
    assert metrics["loss"] == (LABELS + 1).sum()


@pytest.mark.parametrize("label", [3, -1])
def test_a_class_number_out_of_range_cannot_pass_for_a_loss(label):
    assert np.isnan(jax.jit(cross_entropy)(np.float32([[0, 1, 2]]), np.array([label])))


@pytest.mark.parametrize("labels", [np.zeros((2, 1), int), np.zeros(2, np.float32)])
def test_labels_that_would_broadcast_are_refused(labels):
    with pytest.raises(jv.InputError, match="Labels must be"):
        cross_entropy(np.zeros((2, 2), np.float32), labels)
