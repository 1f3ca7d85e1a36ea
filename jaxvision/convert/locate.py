"""Finds the files that a name stands for: on disk, on the Hugging Face hub, or in torchvision's cache."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

from jaxvision.convert.checkpoints import SUFFIXES
from jaxvision.convert.description import Description
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError, require_extra, unknown
from jaxvision.models import MODELS, create_model, describe

log = logging.getLogger(__name__)

Fetch = Callable[[str], Path | None]  # from a file's name in a folder or repository to its path, if it is there
HUB_ID = re.compile(r"(?P<marked>hf(-hub|_hub)?:)?(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
# torchvision's models that we have no name for, but options.
UNNAMED = {
    "vit_l32": ("vit_l16", {"patch_size": 32}),
    "vit_h14": ("vit_l16", {"patch_size": 14, "width": 1280, "depth": 32}),
}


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


def _download(repository: str, filename: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.utils import httpx

    try:
        cached = try_to_load_from_cache(repository, filename, revision=revision)
        if re.fullmatch("[0-9a-f]{40}", revision or "") and not isinstance(cached, str | None):
            return None  # the cache remembers that this commit has no such file
        if cached is None:  # with no network this fails at once, where the download would retry for half a minute
            with suppress(OSError, httpx.ReadTimeout):
                get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision))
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


def torchvision_weights(name: str) -> tuple[Path, Description]:
    """A name such as `VGG16_Weights.IMAGENET1K_V1`. The file is where torchvision itself keeps it."""
    require_extra("torchvision", "torch", "Loading torchvision's weights by name")
    import torch
    from torchvision import models

    enums = {ours: models.get_model_weights(theirs) for ours in MODELS | UNNAMED if (theirs := torchvision_name(ours))}
    known = {
        f"{enum.__name__}.{version}": (weights, ours)
        for ours, enum in enums.items()
        for version, weights in enum.__members__.items()
    }
    if name not in known:
        raise unknown("or unsupported torchvision weights", name, known)
    weights, ours = known[name]
    transform = weights.transforms()
    if weights.meta["categories"] is None:
        raise InputError("torchvision publishes these weights without a valid classifier. Choose IMAGENET1K_V1.")
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)
    if not path.exists():
        log.info("Downloading %s", weights.url)
        path.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(path.name)
        try:
            torch.hub.download_url_to_file(weights.url, str(path), digest[1] if digest else None)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Could not download {weights.url} ({error}). Check the network connection, or put that file at {path}."
            ) from error
    size = transform.crop_size[0]
    statistics = tuple(transform.mean), tuple(transform.std)
    preprocess = Preprocess(size, *statistics, transform.resize_size[0], interpolation=transform.interpolation.value)
    model, options = UNNAMED.get(ours, (ours, {}))
    options = describe(create_model(model, **options, image_size=size))[1]
    return path, Description(model, options, preprocess, list(weights.meta["categories"]))


def torchvision_name(name: str) -> str | None:
    """What torchvision calls one of our models, if it has it."""
    if name.startswith(("vgg", "resnet")):
        return name
    if re.fullmatch(r"vit_[blh]\d+", name):
        return f"vit_{name[4]}_{name[5:]}"
    return "alexnet" if name == "alexnet_tv" else None
