import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxvision.training.head import fit_head


def clusters(count, width, classes, seed=0, apart=1.0):
    random, labels = np.random.default_rng(seed), np.arange(count) % classes
    return random.normal(size=(count, width)) + apart * random.normal(size=(classes, width))[labels], labels


@given(st.integers(6, 30), st.integers(1, 40), st.integers(2, 4), st.booleans())
def test_the_left_out_logits_are_those_of_a_fit_without_that_image(count, width, classes, weighted):
    (x, labels), class_weights = clusters(count, width, classes), 1 + weighted * np.arange(classes)
    head, weights = fit_head(x, labels, classes, class_weights), class_weights[labels] / class_weights[labels].sum()
    spread = np.sqrt(weights @ (x - weights @ x) ** 2)
    design = np.column_stack([x / (spread + 0.01 * spread.mean()), np.ones(count)])

    def outputs(weights):
        normal = design.T * weights @ design + np.diag([head.penalty] * width + [0])
        return design @ np.linalg.solve(normal, design.T * weights @ np.eye(classes)[labels])

    scale = head.logits[0].sum()  # the outputs of least squares sum to one
    np.testing.assert_allclose(x @ head.kernel + head.bias, scale * outputs(weights), atol=1e-6)
    np.testing.assert_allclose(head.logits[3], scale * outputs(weights * (np.arange(count) != 3))[3], atol=1e-6)


def test_its_probabilities_are_about_as_sure_as_they_are_right():
    x, labels = clusters(3000, 20, 4, apart=0.3)
    head = fit_head(x[:1000], labels[:1000], 4)
    chances = np.exp(x[1000:] @ head.kernel + head.bias)
    accuracy = np.mean(chances.argmax(1) == labels[1000:])
    assert 0.5 < accuracy < 0.9
    assert (chances.max(1) / chances.sum(1)).mean() == pytest.approx(accuracy, abs=0.04)


@pytest.mark.parametrize("x", [np.ones((2, 5)), np.zeros((9, 2)), np.eye(3), 1e6 + np.eye(4)[:, :2]])
def test_flat_features_lone_images_and_empty_classes_give_finite_weights(x):
    head = fit_head(x, np.arange(len(x)) % 2, 3, np.array([1, 0.0, 1]) if len(x) == 9 else None)
    assert all(np.isfinite(part).all() for part in (head.kernel, head.bias, head.logits))
