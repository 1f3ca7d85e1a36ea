"""Deciding which PyTorch submodule each Flax submodule corresponds to: by mapping, by name, then by value."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxvision.convert.closeness import relative_error
from jaxvision.errors import unknown
from jaxvision.parity.taps import OUTPUT

Taps = Mapping[str, np.ndarray]
# From PyTorch's usual axis orders to Flax's: channels first, and sequence first.
LAYOUTS: dict[int, list[tuple[int, ...]]] = {
    3: [(0, 1, 2), (0, 2, 1), (1, 0, 2)],
    4: [(0, 2, 3, 1), (0, 1, 2, 3)],
    5: [(0, 2, 3, 4, 1), (0, 1, 2, 3, 4)],
}
SAME = 1e-3  # closer than this, two outputs are the same tensor, perhaps with a small fault


class Match(NamedTuple):
    error: float  # on a sample of the elements
    torch_name: str
    axes: tuple[int, ...]


def match(
    theirs: Taps,
    ours: Taps,
    mapping: Mapping[str, str] | None,
    by_name: bool,
    same_size: Callable[[str, str], bool],
) -> dict[str, Match]:
    """The partner of each Flax submodule that has one, in Flax's order of execution.

    `same_size(torch_name, flax_name)` says whether both hold parameters, and equally many.
    """
    found = {name: _lay_out(other, theirs, ours[name]) for other, name in _resolve(mapping or {}, theirs, ours).items()}
    found[OUTPUT] = _lay_out(OUTPUT, theirs, ours[OUTPUT])
    agree = found[OUTPUT].error <= SAME and bool(np.ptp(theirs[OUTPUT], axis=0).any())

    def free() -> list[str]:
        taken = {partner.torch_name for partner in found.values()}
        return [name for name in theirs if name not in taken]

    namesakes = {_plain(name): name for name in free()} if by_name else {}
    for name in ours:
        if name not in found and _plain(name) in namesakes:
            partner = _lay_out(namesakes.pop(_plain(name)), theirs, ours[name])
            if not (agree and partner.error > 0.1):  # else the name is a coincidence, since the outputs agree
                found[name] = partner
    if mapping is None:
        for name in ours:
            if name not in found:
                options = [_lay_out(other, theirs, ours[name]) for other in free()]
                # A block and its last layer give the same tensor, and the one of equal size is the better partner.
                close = [(p.error, not same_size(p.torch_name, name), p) for p in options if p.error <= SAME]
                if close:
                    found[name] = min(close, key=lambda entry: entry[:2])[-1]
        # Past a fault nothing has equal values. There, layers of equal size and output shape are taken in order.
        unpaired = [] if agree else [name for name in ours if name not in found]
        for name in unpaired:
            options = [_lay_out(other, theirs, ours[name]) for other in free() if same_size(other, name)]
            if fitting := [p for p in options if _shape(theirs, p) == ours[name].shape]:
                found[name] = fitting[0]
    return {name: found[name] for name in ours if name in found}


def _lay_out(name: str, theirs: Taps, ours: np.ndarray) -> Match:
    """PyTorch's output `name` in the axis order that brings it closest to `ours`."""
    x = theirs[name]
    options = [Match(np.inf, name, axes) for axes in LAYOUTS.get(x.ndim, [tuple(range(x.ndim))])]
    fitting = [option for option in options if _shape(theirs, option) == ours.shape]
    if not (fitting and ours.size and ours.ndim):
        return options[0]
    sample = np.unravel_index(np.arange(2048) * 2_654_435_761 % ours.size, ours.shape)  # a prime stride
    scored = [o._replace(error=relative_error(ours[sample], x.transpose(o.axes)[sample])) for o in fitting]
    best = min(scored, key=lambda option: option.error)
    return best if best.error < 0.1 else scored[0]


def _shape(theirs: Taps, partner: Match) -> tuple[int, ...]:
    return theirs[partner.torch_name].transpose(partner.axes).shape


def _resolve(mapping: Mapping[str, str], theirs: Taps, ours: Taps) -> dict[str, str]:
    """`mapping` in the spelling of the taps. It may be written in either direction."""
    left, right = ({_plain(name): name for name in taps} for taps in (theirs, ours))

    def fits(pairs: list[tuple[str, str]]) -> bool:
        return all(_plain(a) in left and _plain(b) in right for a, b in pairs)

    pairs, flipped = list(mapping.items()), [(b, a) for a, b in mapping.items()]
    pairs = flipped if fits(flipped) and not fits(pairs) else pairs
    for a, b in pairs:
        if _plain(a) not in left:
            raise unknown("PyTorch submodule", a, theirs)
        if _plain(b) not in right:
            raise unknown("Flax submodule", b, ours)
    return {left[_plain(a)]: right[_plain(b)] for a, b in pairs}


def _plain(name: str) -> str:
    return re.sub(r"[./]", "_", str(name))
