"""The child process that finds or prepares a TFDS data set: `python -m jaxvision.data.tfds.child REQUEST ANSWER`."""

import json
import logging
import sys
from difflib import get_close_matches
from functools import partialmethod
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import requests
import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError
from tensorflow_datasets.core.utils import gcs_utils

from jaxvision.data.tfds.index import write_index
from jaxvision.errors import InputError, require_extra

_TIMEOUTS = (4, 30)  # seconds: to connect, and to wait for more data


def find_or_prepare(name: str, folders: list[str], downloads: list | None) -> Any:
    """A read-only builder from the first of `folders` that has the data set; else it is prepared in the last."""
    if Path(name).is_absolute():
        return tfds.builder_from_directory(name)
    home, family = folders[-1], name.split(":")[0].split("/")[0]
    with FileLock(Path(home) / f"{family}.lock"):
        for folder in folders:
            try:
                return tfds.core.read_only_builder.builder_from_files(name, data_dir=folder)
            except tfds.core.DatasetNotFoundError:
                continue
        builder = _builder(name, family, home, downloads)
        if find_spec("array_record") is None:
            raise InputError(
                f"Preparing {name} needs array_record, which has no build for Windows. Download the data set's own "
                "files, and pass their folder instead."
            )
        manual = Path(home) / "downloads" / "manual" / family  # MNIST's and Fashion-MNIST's files share their names
        print(f"Preparing {name} in {home}. This happens once.", file=sys.stderr)
        try:
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=manual))
        except (requests.RequestException, tfds.download.DownloadError, NonMatchingChecksumError) as error:
            manual.mkdir(parents=True, exist_ok=True)
            urls = "".join(f"\n  {url}" for url in list(builder.url_infos or ())[:20])
            raise InputError(
                f"Cannot download {name}: {_cause(error)}. Try again, or fetch{urls}\ninto {manual}"
            ) from error
        return tfds.builder_from_directory(builder.data_dir)


def _builder(name: str, family: str, home: str, downloads: list | None) -> Any:
    if downloads:
        from jaxvision.data.tfds.builders import create_builder

        return create_builder(name, downloads, home)
    known = tfds.list_builders(with_community_datasets=False)
    if family not in known:
        hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(family, ["digits", *known], 1, 0.75))
        raise InputError(f"{name} is not a folder, a CSV file or the name of a TensorFlow data set.{hint}")
    require_extra("tensorflow", "tensorflow", f"Preparing {name}")
    return tfds.builder(name, data_dir=home, file_format="array_record")


def _cause(error: Exception) -> str:
    if isinstance(error, NonMatchingChecksumError):
        return f"a file has the wrong checksum ({str(error).partition(', has wrong')[0].rpartition(' to ')[2]})"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the download was cut off"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "the server does not answer"
    return str(error).rstrip(".")


def main(request: dict[str, Any]) -> dict[str, Any]:
    """The description of the index that was written, or `{"error": message}`."""
    # TFDS sets no timeout and retries for over three minutes. This process is ours, so both can be changed.
    requests.Session.get = partialmethod(requests.Session.get, timeout=_TIMEOUTS)  # type: ignore[method-assign, assignment]
    downloader.MAX_RETRIES = 1
    # Community data sets and ready-made metadata live on Google's servers, which must not be needed.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    gcs_utils._is_gcs_disabled = True  # the default differs between releases, and there is no public switch
    logging.disable(logging.WARNING)
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    try:
        builder = find_or_prepare(request["name"], request["folders"], request["downloads"])
        return write_index(builder, request["slices"], Path(request["index"]))
    except InputError as error:
        return {"error": str(error)}
    except Exception as error:  # a builder may raise anything, and its message often holds the remedy
        return {"error": f"TensorFlow Datasets cannot provide {request['name']}: {str(error).strip():.1500}"}


if __name__ == "__main__":
    try:
        Path(sys.argv[2]).write_text(json.dumps(main(json.loads(sys.argv[1]))))
    except KeyboardInterrupt:
        sys.exit(130)
