"""How far two arrays lie apart."""

import math
from typing import Any

import numpy as np


def relative_error(ours: Any, reference: Any, largest: float = 0.0, floor: float = 1e-10) -> float:
    """`max|ours - reference| / max|reference|`. Infinite if the shapes differ or a value is not finite.

    A reference below `floor` times `largest`, the largest tensor of its kind, is rounding noise: it is judged against
    `largest`.
    """
    ours, reference = np.asarray(ours), np.asarray(reference)
    if ours.shape != reference.shape:
        return math.inf
    with np.errstate(invalid="ignore", over="ignore"):
        gap, scale = magnitude(ours - reference), magnitude(reference)
    if scale <= floor * largest:
        scale = largest
    if not gap:
        return 0.0
    return gap / scale if scale and math.isfinite(gap) else math.inf


def magnitude(x: np.ndarray) -> float:
    """`max|x|`, without a temporary of its size."""
    return float(np.maximum(x.max(initial=0), -x.min(initial=0)))
