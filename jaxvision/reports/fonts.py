"""Class names in scripts that matplotlib's own font lacks."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

log = logging.getLogger(__name__)


@contextmanager
def legible(names: Sequence[str], first: int = 0) -> Iterator[list[str]]:
    """Plots made inside may use any installed font that `names` need. Yields the names to draw.

    A name that no font can draw would be a row of empty boxes, so it becomes its class number, counted from `first`.
    """
    import matplotlib
    from matplotlib import font_manager

    def lacking(characters: set[str], path: str) -> set[str]:
        font = font_manager.get_font(path)
        return {character for character in characters if not font.get_char_index(ord(character))}

    families = list(matplotlib.rcParams["font.family"])
    missing = {character for character in "".join(names) if character.isprintable() and not character.isascii()}
    missing = missing and lacking(missing, font_manager.findfont(font_manager.FontProperties()))
    for entry in font_manager.fontManager.ttflist:
        # Last Resort has every character, as a box.
        usable = missing and entry.style == "normal" and "Last Resort" not in entry.name and Path(entry.fname).exists()
        if usable and (left := lacking(missing, entry.fname)) != missing:
            families, missing = [*families, entry.name], left
    if missing:
        _warn_of("".join(sorted(missing)[:5]), matplotlib.get_cachedir())
    with matplotlib.rc_context({"font.family": families}):
        yield [f"class {number}" if missing.intersection(name) else name for number, name in enumerate(names, first)]


@cache  # one warning serves all the plots of a run
def _warn_of(characters: str, folder: str) -> None:
    log.warning(
        "No installed font has %s, so plots show those classes by number. Install one, such as Noto Sans CJK, "
        "and delete matplotlib's list of fonts in %s.",
        characters,
        folder,
    )
