"""Finds the files that a name stands for: on disk or on the Hugging Face hub."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jaxvision.convert.readers.checkpoints import SUFFIXES
from jaxvision.errors import InputError
from jaxvision.files import expanded
from jaxvision.models import MODELS

Fetch = Callable[[str], Path | None]  # from a file's name in a folder or repository to its path, if it is there
HUB_ID = re.compile(r"(?P<marked>hf(-hub|_hub)?:)?(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


def in_folder(folder: Path) -> Fetch:
    return lambda name: folder / name if (folder / name).is_file() else None


def on_hub(name: str) -> Fetch:
    """Refuses what looks like a mistyped path, which must not be sent to the hub."""
    found = HUB_ID.fullmatch(name)
    is_file = name.endswith(SUFFIXES)
    if not found or (not found["marked"] and (is_file or Path(name).parent.exists())):
        hint = f" For the Hugging Face repository of that name, write hf:{name}." if found and not is_file else ""
        if name in MODELS:
            hint = " That is the name of a model, which has no weights until it is trained."
        raise InputError(
            f"No such file or folder.{hint} Give a saved model, a run folder, a checkpoint file, a hub id such as "
            "timm/resnet18.a1_in1k, or torchvision:NAME."
        )
    revision = found["revision"]

    def fetch(filename: str) -> Path | None:
        nonlocal revision
        path = _download(found["id"], filename, revision)
        if path:  # the other files must come from the same commit, and once cached they need no request
            revision = path.parent.name
        return path

    return fetch


def prefetch(name: str) -> None:
    """Downloads a repository's weights now, so that loading them later takes no network. A path needs nothing."""
    if not expanded(name).exists():
        fetch = on_hub(name)
        _ = fetch("config.json") and fetch("model.safetensors")


def licence_of(name: str) -> str | None:
    """What the card of a repository, or of a folder, states."""
    with suppress(Exception):  # it is asked at the end of a run, which no failure of the network may cost
        if card := (in_folder(expanded(name)) if expanded(name).exists() else on_hub(name))("README.md"):
            found = re.search(r"^license: *([\w.+-]{1,60}) *$", card.read_text("utf-8", "replace"), re.MULTILINE)
            return found[1] if found else None
    return None


def _download(repository: str, filename: str, revision: str | None) -> Path | None:
    from huggingface_hub import (
        constants,
        errors,
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )
    from huggingface_hub.utils import httpx

    # People set this to years to mean "no limit", which overflows in the HTTP library. No argument overrides it.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    try:
        cached = try_to_load_from_cache(repository, filename, revision=revision)
        if re.fullmatch("[0-9a-f]{40}", revision or "") and not isinstance(cached, str | None):
            return None  # the cache remembers that this commit has no such file
        if cached is None:  # with no network this fails at once, where the download would retry for half a minute
            with suppress(OSError, httpx.ReadTimeout):
                get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision), timeout=10)
        return Path(hf_hub_download(repository, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise InputError("This repository is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"This repository has no revision {revision!r}. Check its spelling.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError, httpx.HTTPError) as error:
        # A refusal may also arrive as the cause of "not found in the local cache".
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(error, errors.HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
            raise InputError(
                "There is no such file or folder, and the Hugging Face hub has no repository of this name that you may "
                "read. Check its spelling; for a private one, run `hf auth login`."
            ) from error
        raise InputError(
            f"Could not reach the Hugging Face hub, and {filename} is not in its cache. Check the network connection "
            "(and HF_HUB_OFFLINE), or download the repository elsewhere and pass its folder."
        ) from error
