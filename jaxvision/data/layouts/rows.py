"""A file as rows of text, whichever program wrote it."""

import csv
import io
import json
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from jaxvision.errors import InputError

MAX_BYTES = 128 << 20
MAX_COLUMNS = 4096
Rows = dict[int, list[str]]  # by their numbers, as a spreadsheet counts
Sheets = Iterator[tuple[str, Iterable[Iterable[str]]]]


def read_sheets(path: Path, encoding: str | None) -> dict[str, Rows]:
    """By the title of each sheet, or "": its rows but blank ones, without outer spaces or empty last cells."""
    _check_size(path, path.stat().st_size)
    read = {".xlsx": _workbook, ".parquet": _parquet, ".json": _json, ".jsonl": _json}.get(path.suffix.lower(), _csv)
    try:
        return {title: _tidy(path, sheet) for title, sheet in read(path, encoding)}
    except InputError:
        raise
    except Exception as error:  # these libraries raise anything for a damaged file
        raise InputError(f"{path} cannot be read ({error!s:.200}). Repair it, or save it as CSV UTF-8.") from error


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Keep only the columns you need.")


def _tidy(path: Path, sheet: Iterable[Iterable[str]]) -> Rows:
    rows: Rows = {}
    number = 0
    try:
        for number, row in enumerate(sheet, 1):
            cells = [cell.strip(" \t\r\n\xa0\ufeff\u200b") for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > MAX_COLUMNS:
                raise InputError(f"{path} has over {MAX_COLUMNS:,} columns. Keep the file names and the labels.")
            if cells:
                rows[number] = cells
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}. Check the quotation marks there.") from error
    return rows


def _text(path: Path, encoding: str | None) -> str:
    data, unicode = path.read_bytes(), ["utf_8", "utf_16", "utf_32"]
    text = data.decode(encoding) if encoding else from_bytes(data, cp_isolation=unicode, threshold=1e9).best()
    if text is None or "\0" in str(text):
        raise InputError(
            f"{path} is not text in Unicode. Save it as CSV UTF-8, or name its encoding after the data set's path, "
            "as in 'photos,encoding=cp1252'."
        )
    return str(text).removeprefix("\ufeff")


def _csv(path: Path, encoding: str | None) -> Sheets:
    def parse(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
        lines = (line.rstrip(" \r\n") + "\n" for line in io.StringIO(text, newline=""))
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    def agreement(separator: str) -> float:
        """How many of the first rows it cuts into equally many cells. A space counts only if no other does."""
        widths = Counter(map(len, islice(parse(text[:100_000], separator, strict=False), 500)))
        most = max((count for width, count in widths.items() if width > 1), default=0)
        return most * (0.45 if separator == " " else 1)

    text = _text(path, encoding)
    yield "", parse(text, max("\t,;| ", key=agreement), strict=True)


def _workbook(path: Path, _: str | None) -> Sheets:
    import openpyxl

    with path.open("rb") as file:
        _check_size(
            path, sum(part.file_size for part in zipfile.ZipFile(file).infolist() if "xml" in part.filename) // 8
        )
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs declare them wrongly, which would cut rows off
            yield sheet.title, (map(_cell, row) for row in sheet.iter_rows(values_only=True))


def _parquet(path: Path, _: str | None) -> Sheets:
    import pyarrow.parquet

    yield "", _records(pyarrow.parquet.read_table(path).to_pylist())


def _json(path: Path, encoding: str | None) -> Sheets:
    """Records; or an object from each name to a label, or from each class or split to a list of names."""
    text = _text(path, encoding)
    lines = path.suffix.lower() == ".jsonl"
    document = [json.loads(line) for line in text.split("\n") if line.strip()] if lines else json.loads(text)
    if isinstance(document, dict):
        pairs = [(key, item) for key, value in document.items() for item in (value if type(value) is list else [value])]
        document = [{"key": key, **item} if isinstance(item, dict) else [key, item] for key, item in pairs]
    yield "", _records(document if isinstance(document, list) else [])


def _records(records: list[Any]) -> list[Iterable[str]]:
    if not all(isinstance(record, dict) for record in records):
        return [map(_cell, record if isinstance(record, list) else [record]) for record in records]
    header = list(dict.fromkeys(key for record in records for key in record))
    return [header, *(map(_cell, map(record.get, header)) for record in records)]


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ";".join(map(_cell, value))
    return "" if value is None or value != value else f"{value:.15g}" if isinstance(value, float) else str(value)
