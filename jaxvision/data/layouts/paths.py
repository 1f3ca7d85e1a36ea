"""Finds the image files that a table's cells name."""

import os
from collections import defaultdict
from collections.abc import Sequence

from jaxvision.data.decode import SUFFIXES
from jaxvision.data.layouts.folders import Sorting
from jaxvision.data.layouts.words import folded, folder_of, name_of

_DEEPEST = 32  # folders in a cell


def has_ending(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


class Finder:
    """Matches a cell to the ends of the images' paths, in any letter case and with or without their endings."""

    def __init__(self, sorting: Sorting) -> None:
        self.sorting = sorting
        self._with_folders = set(sorting.splits.values())
        self._folders = {folded(name_of(folder)) for folder in sorting.tree.children}
        self._indexes: dict[tuple[int, bool], dict[str, list[str]]] = {}

    def depth(self, home: str, cells: Sequence[str]) -> int | None:
        """How many leading folders of a column belong to another machine, or None if no cell is found.

        One number serves a whole column. Trying each cell by itself could take `train/1.jpg` for a lost `val/1.jpg`.
        """
        most = max((cell.count("/") + cell.count("\\") for cell in cells), default=0)
        return next((n for n in range(min(most, _DEEPEST) + 1) if any(self.find(home, c, n) for c in cells)), None)

    def find(self, home: str, cell: str, drop: int, split: str = "", label: str = "") -> list[str]:
        """The files that a cell of a table in the folder `home` may mean. Several are left only if nothing decides."""
        cell = cell.replace("\\", "/")
        end = "/".join(part for part in cell.split("/", drop)[-1].split("/") if part != ".") if "/" in cell else cell
        found = self._ending_in(end)
        if len(found) > 1 and label and folded(label) in self._folders:
            found = self._ending_in(f"{label}/{end}") or found
        if not found:  # it may lie outside the folder, or have no ending
            written = cell if os.path.isabs(cell) else f"{home}/{cell}"  # noqa: PTH117  (a Path for each row is slow)
            return [written] if cell and os.path.isfile(written) else []  # noqa: PTH113
        splits = self.sorting.splits
        if split and split in self._with_folders and "/" not in end:  # the other splits may use the same names
            found = [path for path in found if splits[folder_of(path)] in ("", split)]
        if len(found) == 1:
            return found
        for prefer in (
            lambda path: splits[folder_of(path)] == split != "",
            lambda path: path.startswith((f"{home}/{end}", f"{home}/{label}/{end}")),
            lambda path: path.startswith(f"{home}/"),
            lambda path: name_of(end) in (name_of(path), name_of(path).rpartition(".")[0]),
        ):
            found = list(filter(prefer, found)) or found
        return found

    def _ending_in(self, end: str) -> list[str]:
        key = parts, whole = end.count("/") + 1, has_ending(end)
        if key not in self._indexes and parts <= _DEEPEST:
            index = self._indexes[key] = defaultdict(list)
            for path in self.sorting.tree.images:
                tail = "/".join(path.rsplit("/", parts)[-parts:])
                index[folded(tail if whole else tail.rpartition(".")[0])].append(path)
        return self._indexes.get(key, {}).get(folded(end), [])
