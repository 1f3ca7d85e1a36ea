"""Archives, and Parquet files that hold images, unpacked once into the cache. They are then read as any folder is."""

import csv
import json
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from jaxvision.data.cache import digest
from jaxvision.data.layouts.tree import ARCHIVES
from jaxvision.data.layouts.words import split_in
from jaxvision.data.listing import stamp
from jaxvision.errors import InputError
from jaxvision.files import atomic, cache_folder

MOST_GROWTH, ALWAYS_ALLOWED = 200, 1 << 30  # an archive may unpack to this many times its size, or to this many bytes


def holds_images(path: str) -> bool:
    """Whether a file is an archive, or Parquet with a column of image bytes."""
    if not path.lower().endswith(".parquet"):
        return path.lower().endswith(ARCHIVES)
    return bool(_explained(path, lambda: _byte_columns(_parquet(Path(path)).schema_arrow)))


def unpacked(paths: Sequence[str]) -> Path:
    """A folder with a subfolder for each file."""
    folder = cache_folder("unpacked") / digest(b"".join(stamp(str(Path(path).resolve())) for path in paths)).hex()
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # copies of images that may be private
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as draft:
                for number, path in enumerate(map(Path, paths)):
                    _explained(path, lambda: _unpack(path, draft, number))  # noqa: B023
    return folder


def _explained(path: object, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except InputError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise InputError(
            f"{path} cannot be unpacked ({error!s:.200}). Fetch it again, or check the free space."
        ) from error


def _unpack(path: Path, folder: Path, number: int) -> None:
    def check(size: int) -> None:
        most = min(max(MOST_GROWTH * path.stat().st_size, ALWAYS_ALLOWED), shutil.disk_usage(folder.parent).free)
        if size > most:
            raise InputError(f"{path} unpacks to {size:,} bytes, past the limit of {most:,}. Unpack it yourself.")

    if path.suffix.lower() == ".parquet":
        file = _parquet(path)
        check(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))
        split = split_in(path.stem)[0] or split_in(path.parent.name)[0]
        _write_rows(file, folder / split / f"part_{number}")
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:  # it keeps every name inside the folder, and makes no links
            check(sum(member.file_size for member in archive.infolist()))
            archive.extractall(folder / path.stem)
    else:
        with tarfile.open(path) as tar:
            total = 0
            for member in (member for member in tar if member.isfile() or member.islnk()):
                check(total := total + member.size)
                tar.extract(member, folder / path.name.partition(".")[0], filter="data")


def _parquet(path: Path) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(path)


def _byte_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if "binary" in str(field.type)]


def _write_rows(file: Any, folder: Path) -> None:
    """Each image as a file, and a table of the other columns, with the class names that Hugging Face records."""
    folder.mkdir(parents=True)
    about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features, pictures = about.get("info", {}).get("features", {}), _byte_columns(file.schema_arrow)
    records = (record for batch in file.iter_batches(256) for record in batch.to_pylist())
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as stream:
        table = csv.DictWriter(stream, file.schema_arrow.names)
        table.writeheader()
        for row, record in enumerate(records):
            for column, value in record.items():
                if column in pictures:
                    record[column] = f"{folder.name}-{pictures.index(column)}-{row}.png"  # decoding goes by content
                    (folder / record[column]).write_bytes((value["bytes"] if type(value) is dict else value) or b"")
                elif isinstance(feature := features.get(column), dict) and "names" in feature:
                    record[column] = feature["names"][value] if value is not None and value >= 0 else ""
                elif isinstance(value, list):
                    record[column] = ";".join(map(str, value))
            table.writerow(record)
