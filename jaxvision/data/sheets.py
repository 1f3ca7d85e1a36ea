"""A CSV file as rows of text, however a spreadsheet or pandas wrote it."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from jaxvision.errors import InputError

log = logging.getLogger(__name__)
MAX_BYTES = 128 << 20
MAX_COLUMNS = 256
_SEPARATORS = "\t;,| "
# Telling other code pages apart takes more text than a list of labels has, so they must be named.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NAME_IT = "Save it as CSV UTF-8, or name its encoding after the data set's path, as in 'photos,encoding=cp1251'."


class Row(NamedTuple):
    number: int  # as a spreadsheet counts
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(path: Path, encoding: str | None = None) -> list[Row]:
    """The rows that are not blank, without the spaces around their cells or the empty cells at their end."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Keep only the columns you need.")
    text = _decode(path, encoding)
    rows: list[Row] = []
    number = 0
    try:
        for number, cells in enumerate(_parse(text, _separator(text), strict=True), 1):
            cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > MAX_COLUMNS:
                raise InputError(f"{path} has over {MAX_COLUMNS} columns. Keep the file names and the labels.")
            if cells:
                rows.append(Row(number, cells))
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}. Check the quotation marks there.") from error
    return rows


def _decode(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    if encoding:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except (LookupError, ValueError) as error:
            raise InputError(f"{path} cannot be read as {encoding}: {error}. Save it as CSV UTF-8.") from error
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf"), preemptive_behaviour=False)
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)  # valid Unicode is no accident
    # Western words never have three accented letters in a row, but another script misread as Western does.
    if match is None or "\0" in str(match) or (match.encoding == "cp1252" and re.search(b"[\x80-\xff]{3}", data)):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. {_NAME_IT}")
    if match.encoding == "cp1252" and (word := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", str(match))):
        log.warning("%s is not UTF-8, so it is read as Windows-1252. Is %r misspelt? %s", path, word[0], _NAME_IT)
    return str(match)


def _parse(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
    lines = (line.rstrip(" \r\n") + "\n" for line in io.StringIO(text, newline=""))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _separator(text: str) -> str:
    """The one that cuts most of the first rows into equally many cells. A space counts only if no other does."""

    def agreement(separator: str) -> float:
        widths = Counter(map(len, islice(_parse(text[:100_000], separator, strict=False), 500)))
        most = max((count for width, count in widths.items() if width > 1), default=0)
        return most * (0.45 if separator == " " else 1)

    return max(_SEPARATORS, key=agreement)
