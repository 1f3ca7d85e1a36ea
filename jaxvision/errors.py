"""The error for a user's mistake, and the wording that its messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec

_MOST = 10


class InputError(ValueError):
    """A mistake that the user can put right. The message names the file, the cause and the remedy.

    Examples:
        >>> jv.create_model("vgg_16")
        Traceback (most recent call last):
        jaxvision.errors.InputError: Unknown model 'vgg_16'. Did you mean 'vgg16'? ...
    """


class UnusableImages(InputError):
    """Some images are missing or broken."""


def some(names: Iterable[object]) -> str:
    """The first few names, for a message."""
    shown = [str(name)[:200] for name in names]
    return ", ".join(shown[:_MOST]) + (f" and {len(shown) - _MOST:,} more" if len(shown) > _MOST else "")


def not_finite() -> InputError:
    """The error for a model that gives NaN or infinity."""
    return InputError("The model's output is not finite, so its weights are damaged or its training diverged.")


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest of `known`, whatever its case, if one is near."""
    spellings = {other.casefold(): other for other in known}
    return "".join(f" Did you mean {spellings[x]!r}?" for x in get_close_matches(name[:200].casefold(), spellings, n=1))


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    known = list(known)
    return InputError(f"Unknown {kind} {name!r}.{nearest(str(name), known)} Choose from: {', '.join(known)}.")


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuses `purpose` if `module`, which the optional `extra` installs, is missing."""
    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}, which is not installed. "
            f"In the jaxvision checkout, run: pip install '.[{extra}]'. Without a checkout: pip install {module}"
        )


@contextmanager
def about(source: object) -> Iterator[None]:
    """Puts the name of a file or a repository in front of every `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__
