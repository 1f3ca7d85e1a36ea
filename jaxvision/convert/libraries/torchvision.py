"""torchvision's published weights, through its own cache."""

import logging
from pathlib import Path
from urllib.parse import urlparse

from jaxvision.convert.description import Description
from jaxvision.convert.families import CONVERTERS
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError, require_extra, unknown
from jaxvision.models import create_model, describe

log = logging.getLogger(__name__)


def torchvision_weights(name: str) -> tuple[Path, Description]:
    """A name such as `VGG16_Weights.IMAGENET1K_V1`. The file is where torchvision itself keeps it."""
    require_extra("torchvision", "torch", "Loading torchvision's weights by name")
    import torch
    from torchvision import models

    known = {
        f"{type(weights).__name__}.{version}": (weights, *ours)
        for converter in CONVERTERS.values()
        for theirs, ours in converter.in_torchvision.items()
        for version, weights in models.get_model_weights(theirs).__members__.items()
    }
    if name not in known:
        raise unknown("or unsupported torchvision weights", name, known)
    weights, model, options = known[name]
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
    options = describe(create_model(model, **options, image_size=size))[1]
    return path, Description(model, options, preprocess, list(weights.meta["categories"]))
