"""What the names of folders, files and columns mean."""

import re
import unicodedata
from functools import lru_cache

_SPLITS = {
    "train": "train|training|trn|trainval",
    "val": "val|valid|validation|validate|dev|eval|evaluation",
    "test": "test|testing|holdout|heldout",
}
_FILLER = "set|data|dataset|split|final|images?|imgs?|photos?|pics?|labels?|list|files?|annotations?|public|private"
_SPLIT_WORD = re.compile(
    f"(?:{_FILLER})?(?:{'|'.join(f'(?P<{split}>{names})' for split, names in _SPLITS.items())})(?:{_FILLER})?"
)


def folded(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def bare(name: str) -> str:
    """A name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", folded(name))


@lru_cache(4096)
def split_in(name: str) -> tuple[str, str]:
    """The split that a name mentions, or "", and its other telling words: `cars_train2017` gives ("train", "cars")."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = {match.lastgroup for word in words if (match := _SPLIT_WORD.fullmatch(word))}
    rest = [word for word in words if not re.fullmatch(f"{_FILLER}|.", word) and not _SPLIT_WORD.fullmatch(word)]
    if found == {"test"} and bare(name).startswith("public"):  # a competition's leaderboard, beside its private test
        found = {"val"}
    split = "train" if found == {"train", "val"} else found.pop() if len(found) == 1 else None
    return split or "", " ".join(rest)


def split_named(name: str) -> str:
    """The split of a name that says nothing else, such as `Training`, `testset` or `val_images`, or ""."""
    split, rest = split_in(name)
    return "" if rest else split


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]
