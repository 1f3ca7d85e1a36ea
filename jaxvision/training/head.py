"""A linear head in closed form: ridge regression on the labels, judged by exact leave-one-out predictions."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

PENALTIES = 10.0 ** np.arange(-3, 2.1, 0.25)  # on features of variance one, for each image
SHARPNESS = 2.0 ** np.arange(0, 5.1, 0.125)  # least squares aims at outputs from 0 to 1, which make flat probabilities
JUDGED = 4_000_000  # the most outputs by which a penalty is judged


@dataclass(frozen=True, eq=False)
class Head:
    kernel: Float[np.ndarray, "features classes"]
    bias: Float[np.ndarray, " classes"]
    penalty: float
    # Of each image, from the head that all the others give:
    logits: Float[np.ndarray, "images classes"]
    losses: Float[np.ndarray, " images"]


def fit_head(
    features: Float[np.ndarray, "images features"],
    labels: Int[np.ndarray, " images"],
    classes: int,
    class_weights: Float[np.ndarray, " classes"] | None = None,
) -> Head:
    """The penalty, and then the scale of the logits, are those with the least leave-one-out cross-entropy."""
    weights = np.ones(len(labels)) if class_weights is None else np.asarray(class_weights, float)[labels]
    weights /= weights.sum()
    x, y, roots = np.array(features, float), labels[:, None] == np.arange(classes), np.sqrt(weights)[:, None]
    centre, prior = weights @ x, weights @ y
    x -= centre
    spread = np.sqrt(weights @ x**2)
    spread += 0.01 * spread.mean() + 1e-12  # a feature that hardly varies stays small
    x *= roots / spread
    y = (y - prior) * roots
    # Along the principal axes every penalty is a division. With few images, theirs is the smaller problem.
    if len(x) < x.shape[1]:
        variances, scores = np.linalg.eigh(x @ x.T)
        scores, variances = scores[:, variances > 1e-9], variances[variances > 1e-9]
        axes = x.T @ scores / np.sqrt(variances)
    else:
        variances, axes = np.linalg.eigh(x.T @ x)
    x = x @ axes
    moments = x.T @ y

    def left_out(penalty: float, rows: slice) -> Float[np.ndarray, "images classes"]:
        shrunk = x[rows] / (variances + penalty)
        leverage = np.minimum((shrunk * x[rows]).sum(1) + weights[rows], 1 - 1e-9)[:, None]
        return (shrunk @ moments - leverage * y[rows]) / (1 - leverage) / np.maximum(roots[rows], 1e-30) + prior

    def best_scale(penalty: float) -> tuple[float, float, float]:
        outputs = left_out(penalty, rows := slice(None, None, y.size // JUDGED + 1))
        # The loss is convex in the scale, so a bisection on its slope finds the least.
        low, high = 0, len(SHARPNESS) - 1
        while low < high:
            middle = (low + high) // 2
            here, further = (weights[rows] @ _losses(s * outputs, labels[rows]) for s in SHARPNESS[middle : middle + 2])
            low, high = (middle + 1, high) if further < here else (low, middle)
        return weights[rows] @ _losses(SHARPNESS[low] * outputs, labels[rows]), penalty, SHARPNESS[low]

    _, penalty, scale = min(map(best_scale, PENALTIES))
    kernel = scale * axes @ (moments / (variances + penalty)[:, None]) / spread[:, None]
    logits = scale * left_out(penalty, slice(None))
    return Head(kernel, scale * prior - centre @ kernel, float(penalty), logits, _losses(logits, labels))


def _losses(logits: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]) -> np.ndarray:
    logits = logits - logits.max(1, keepdims=True)
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]
