"""torchvision's published weights, through its own cache."""

import logging
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from urllib.parse import urlparse

from jaxvision.convert.description import Description
from jaxvision.convert.families import CONVERTERS
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError, require_extra
from jaxvision.models import create_model, describe

log = logging.getLogger(__name__)


def torchvision_weights(name: str) -> tuple[Path, Description, Callable[[], Any]]:
    """For a name such as `VGG16_Weights.IMAGENET1K_V1`: the file in torchvision's cache, and its module's builder.

    The description has no model's name unless a hand-written one fits.
    """
    require_extra("torchvision", "torch", "Loading torchvision's weights by name")
    import torch
    from torchvision import models

    known = {
        f"{type(weights).__name__}.{version}": (weights, builder)
        for builder in models.list_models(models)
        for version, weights in models.get_model_weights(builder).__members__.items()
    }
    if name not in known:
        hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, known, n=1))
        raise InputError(
            f"Unknown torchvision weights {name!r}.{hint} Its documentation lists those of its classifiers."
        )
    weights, builder = known[name]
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
    description = Description(None, {}, preprocess, list(weights.meta["categories"]))
    for converter in (converter for converter in CONVERTERS.values() if builder in converter.in_torchvision):
        model, options = converter.in_torchvision[builder]
        options = describe(create_model(model, **options, image_size=size))[1]
        description = replace(description, name=model, options=options)

    def build() -> Any:
        # The builder knows each set of weights' settings, but would read the file as a pickle that may run code.
        weights.get_state_dict = lambda *_, **__: torch.load(path, weights_only=True)
        try:
            with torch.random.fork_rng([]):
                return models.get_model(builder, weights=weights)
        except (RuntimeError, UnpicklingError, EOFError) as error:
            raise InputError(f"It cannot be read ({error!s:.200}). Delete it, and it is downloaded again.") from error
        finally:
            del weights.get_state_dict

    return path, description, build
