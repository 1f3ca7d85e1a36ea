"""What a layout is asked, and what it answers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxvision.errors import InputError


@dataclass(frozen=True)
class Options:
    """What may follow a data set's path, as in `photos,label=breed`."""

    layout: str | None = None
    images: str | None = None  # the one folder to look in
    image: str | None = None  # columns, by header or by number from 1
    label: str | None = None
    split: str | None = None  # or "none"
    encoding: str | None = None
    train: str | None = None  # values of the split column, or names of folders, joined by +
    val: str | None = None
    test: str | None = None

    @property
    def meanings(self) -> dict[str, str]:
        """The split that the user gave for each value."""
        given = {"train": self.train, "val": self.val, "test": self.test}
        return {value: split for split, values in given.items() if values for value in values.split("+")}


class Example(NamedTuple):
    path: str
    label: str  # empty if unknown
    split: str  # empty if nothing says
    origin: str = ""  # the file and row that list it


@dataclass
class Reading:
    """A layout's account of a folder."""

    examples: list[Example]
    sources: list[str] = field(default_factory=list)  # a line for each thing that gave labels or splits


def doubt(problem: str, options: Iterable[str]) -> InputError:
    """The error for a data set that can be read in several ways. Each of `options` says what it would pick."""
    return InputError(f"{problem} Add one of these to the data set's path, after a comma: {'; '.join(options)}.")
