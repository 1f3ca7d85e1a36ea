"""What a caller asks of some weights: a new head, other options, preprocessing and class names."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxvision.classifier import Classifier
from jaxvision.convert.adapt import adapt, adapt_preprocess
from jaxvision.convert.description import Description
from jaxvision.convert.recognise import INTERFACE, PORTED, REGULARISERS, Weights, conventions_in
from jaxvision.data.imagenet import imagenet_names
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError, some
from jaxvision.models import create_model, describe
from jaxvision.models.network import RUN_OPTIONS
from jaxvision.ported.model import Ported

log = logging.getLogger(__name__)

NewHead = bool | Literal["if needed", "never", "unused"]


@dataclass(frozen=True)
class Request:
    """The caller's arguments."""

    model: Any
    class_names: Any
    preprocess: Any
    new_head: NewHead
    options: dict[str, Any]
    subtree: str | None = None
    module: Any = None

    @property
    def drops_deep_head(self) -> bool:
        return self.new_head in (True, "if needed")


def finish(weights: Weights, description: Description, request: Request) -> Classifier:
    """Makes the changes that the caller asked for."""
    old, options = weights.model, request.options
    for note in weights.notes:
        log.warning(note)
    if (description.name or isinstance(old, Ported)) and (name := name_in(request)):
        _check_name(old, name, options)
    changes = {key: value for key, value in options.items() if key not in conventions_in(options)}
    if description.name and len(changes) < len(options):
        raise InputError(f"Its config settles how attention works. Leave out {some(options.keys() - changes.keys())}.")
    count = changes.get("num_classes", old.num_classes)
    new_head = request.new_head is True or count != old.num_classes or (weights.headless and "num_classes" in changes)
    if request.new_head == "never" and (new_head or weights.headless):
        wanted = "no head" if weights.headless else f"a head for {old.num_classes} classes, not {count}"
        raise InputError(
            f"These weights have {wanted}, and a new one would answer at random. Train one first: "
            "jaxvision train --weights W --data D."
        )
    if request.new_head == "unused":  # only the features are wanted
        weights = replace(weights, headless=False)
    changes = ({"image_size": description.image_size} if description.image_size else {}) | changes
    weights = adapt(weights, changes, new_head)
    for key in changes.keys() - {*INTERFACE, *RUN_OPTIONS, *REGULARISERS}:
        if (was := getattr(old, key)) != (now := getattr(weights.model, key)):
            if request.new_head in ("never", "unused"):
                raise InputError(f"These weights were made for {key}={was}, not {now}. Leave that option out.")
            log.warning("These weights were made for %s=%s. With %s, they compute something else.", key, was, now)

    preprocess, size = request.preprocess, weights.model.image_size
    if preprocess == "imagenet":
        preprocess = adapt_preprocess(Preprocess.imagenet(size, size * 256 // 224), weights.model)
    elif preprocess is None and description.preprocess:
        described = old.clone(image_size=description.image_size or old.image_size)
        if description.name:
            Classifier(described, {}, description.preprocess)  # refuses a config that contradicts itself
        preprocess = adapt_preprocess(description.preprocess, weights.model)
    class_names = class_names_of(request, None if new_head else description.class_names)
    return Classifier(weights.model, weights.variables, preprocess, class_names)


def _check_name(model: Any, name: str, options: dict[str, Any]) -> None:
    """A source that describes itself needs no name, so one that is given must agree with it."""
    actual = PORTED if isinstance(model, Ported) else describe(model)[0]
    if actual != name and (
        PORTED in (actual, name)
        or type(create_model(name)) is not type(model)
        or describe(create_model(name, **options))[0] != actual
    ):
        raise InputError(f"These are the weights of {actual}, not of {name}. Leave out --model.")


def name_in(request: Request) -> str | None:
    if not isinstance(request.model, str | None):
        raise InputError("model= must be a name here. Only a folder that Classifier.save wrote takes a Linen module.")
    return request.model


def class_names_of(request: Request, default: list[str] | None) -> Any:
    if isinstance(request.class_names, str) and request.class_names == "imagenet":
        return imagenet_names()
    return default if request.class_names is None else request.class_names
