"""The 1,000 classes of ILSVRC-2012, in the order that every library uses."""

from collections.abc import Sequence
from importlib.resources import files


def imagenet_names() -> list[str]:
    """Each class's first WordNet name."""
    return list(_classes().values())


def wordnet_numbers(names: Sequence[str]) -> dict[str, int]:
    """The class number of each id such as `n01440764`, if `names` are ImageNet's. Libraries spell a few otherwise."""
    classes = _classes() if len(names) == 1000 else {}
    same = sum(a.partition(",")[0].lower() == b.lower() for a, b in zip(names, classes.values(), strict=False))
    return {key: number for number, key in enumerate(classes)} if same >= 990 else {}


def _classes() -> dict[str, str]:
    lines = files(__package__).joinpath("imagenet.txt").read_text("utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines)
