"""Results that are written a row at a time. If some images are unusable, the others' rows are kept."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxvision.errors import InputError, UnusableImages
from jaxvision.files import atomic
from jaxvision.reports.text import printable


def write_predictions(path: Path, predictions: Iterable[Mapping[str, Any]]) -> int:
    """CSV in UTF-8: the path, the likeliest class and its probability, then the runners-up. Returns the count."""
    count = 0
    with _sound(predictions) as rows, atomic(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for count, row in enumerate(rows, 1):
            if count == 1:
                ranks = ["", *(f"_{rank}" for rank in range(2, len(row["top"]) + 1))]
                writer.writerow(["path", *(column + rank for rank in ranks for column in ("label", "probability"))])
            guesses = ((_cell(guess["label"]), f"{guess['probability']:.6g}") for guess in row["top"])
            writer.writerow([_cell(row["path"]), *chain.from_iterable(guesses)])
    return count


def write_vectors(path: Path, names: Path, vectors: Iterable[tuple[str, Float[np.ndarray, " n"]]]) -> int:
    """A NumPy matrix, and a text file with each row's name. Returns the count."""
    header: dict[str, Any] = {"descr": "<f4", "fortran_order": False}
    with (
        _sound(vectors) as rows,
        atomic(names) as names_draft,
        atomic(path) as draft,
        draft.open("wb") as file,
        names_draft.open("w", encoding="utf-8") as text,
    ):
        for count, (name, vector) in enumerate(rows, 1):
            if count == 1:
                np.lib.format.write_array_header_1_0(file, header | {"shape": (1, *vector.shape)})
            file.write(vector.astype("<f4").tobytes())
            print(printable(name), file=text)
        file.seek(0)  # NumPy leaves room in the header for the first axis to grow
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count, *vector.shape)})
    return count


@contextmanager
def _sound[Row](results: Iterable[Row]) -> Iterator[Iterator[Row]]:
    """Holds back the error for unusable images, which comes last, until the files are whole."""
    errors: list[InputError] = []

    def rows() -> Iterator[Row]:
        yield next(remaining := iter(results))  # with no usable image, nothing is written
        try:
            yield from remaining
        except UnusableImages as error:
            errors.append(InputError(f"{error} The other images' results have been written."))

    yield rows()
    if errors:
        raise errors[0]


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe comes first."""
    text = printable(text)
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"[+-]\d+", text) else text
