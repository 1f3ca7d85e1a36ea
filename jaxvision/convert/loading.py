"""`load` and `from_torch`: from any source to a `Classifier`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import flax.linen as nn

from jaxvision.backend import leave_room_for_torch
from jaxvision.classifier import Classifier
from jaxvision.convert.converter import USE_MODULE
from jaxvision.convert.description import Description, Unsupported
from jaxvision.convert.heads import without_deep_head
from jaxvision.convert.libraries import building
from jaxvision.convert.libraries import timm as timm_config
from jaxvision.convert.libraries import transformers as transformers_config
from jaxvision.convert.libraries.torchvision import torchvision_weights
from jaxvision.convert.readers.checkpoints import SUFFIXES, read_checkpoint
from jaxvision.convert.readers.hub import Fetch, in_folder, on_hub
from jaxvision.convert.recognise import (
    PORTED,
    REGULARISERS,
    Weights,
    ask_for_name,
    describing,
    match,
    settle,
)
from jaxvision.convert.renaming import rename
from jaxvision.convert.request import NewHead, Request, class_names_of, finish, name_in
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError, about, require_extra, some
from jaxvision.files import PathLike, expanded
from jaxvision.models import FAMILIES, describe
from jaxvision.ported.model import Ported
from jaxvision.store import saved_model
from jaxvision.store.json_fields import field, parse_json, read_json
from jaxvision.store.tensors import State

if TYPE_CHECKING:
    import torch

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def load(
    source: PathLike,
    *,
    model: str | nn.Module | None = None,
    class_names: Sequence[str] | Literal["imagenet"] | None = None,
    preprocess: Preprocess | Literal["imagenet"] | None = None,
    new_head: NewHead = False,
    subtree: str | None = None,
    module: "torch.nn.Module | None" = None,
    **options: Any,
) -> Classifier:
    """Loads a classifier from jaxvision's own files or from PyTorch's. No code in a file is ever run.

    Args:
        source: a saved model, a run folder, a checkpoint file, a hub id or `torchvision:NAME`.
        model: the model's name, which says what the weights compute. A file without a config needs this or
            `module`. "ported" asks for a traced program even where a hand-written model fits. For weights
            that were saved from your own Linen module, that module.
        class_names, preprocess: these replace the source's, or supply what it lacks.
        new_head: replace the head even if `num_classes` is unchanged, as other classes need. "if needed" replaces
            only a head that cannot be ported, and "never" refuses any change that would need training.
        subtree: the part of a checkpoint to take, such as "state_dict".
        module: the PyTorch module that a checkpoint belongs to. The result is verified against a copy of it.
        options: model options. Another `num_classes` gives a new head, another `image_size` resampled position
            embeddings, and `in_channels` of 1 or 3 an adapted first convolution.

    Examples:
        >>> torch.save(torch_ref.create_model("lenet5", num_classes=2).state_dict(), "last.pt")
        >>> jv.load("last.pt", model="lenet5", class_names=["cat", "dog"]).save("saved")
        >>> jv.load("saved").class_names
        ['cat', 'dog']
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"load takes a path or a name, not a {type(source).__name__}. For a module, use from_torch.")
    leave_room_for_torch()
    request = Request(model, class_names, preprocess, new_head, options, subtree, module)
    with about(name := os.fspath(source)):
        path = expanded(name)
        if name.startswith("torchvision:"):
            path, description, build = torchvision_weights(name.removeprefix("torchvision:"))
            with about(path):
                if description.name and model != PORTED:
                    return _from_state(read_checkpoint(path)[0], description, request)
                size = options.get("image_size") or description.preprocess.size  # type: ignore[union-attr]
                return finish(_ported(build(), size), replace(description, name=None), request)
        if name and path.is_dir():
            if not (path / saved_model.CONFIG).is_file():
                files = some(sorted(file.name for file in path.iterdir() if file.suffix in SUFFIXES))
                advice = f"Name one of its files: {files}." if files else "If it is a run, it has saved no weights yet."
                raise InputError(f"This folder has no {saved_model.CONFIG}, so it is not a saved model. {advice}")
            return _from_folder(path, request)
        if not path.is_file():
            return _from_repository(on_hub(name), request)
        if path.name in WEIGHT_FILES and _is_described(path.parent):
            return _from_folder(path.parent, request, (path.name,))
        state, note = read_checkpoint(path, subtree)
        return _from_state(
            state, _ours(parse_json(note, "Its config")) if isinstance(note, str) else Description(), request
        )


def from_torch(
    module: "torch.nn.Module",
    *,
    model: str | None = None,
    example: Any = None,
    class_names: Sequence[str] | Literal["imagenet"] | None = None,
    preprocess: Preprocess | Literal["imagenet"] | None = None,
    new_head: NewHead = False,
    **options: Any,
) -> Classifier:
    """Converts any PyTorch classifier, and refuses unless the result computes and trains as the module does.

    It becomes one of jaxvision's hand-written models where that is exact, and otherwise a traced program.

    Args:
        module: it is left as it was found, and may return logits, log-probabilities or probabilities.
        example: a batch as the module takes it, channels first. It sets the image size.
        model, class_names, preprocess, new_head, options: as for `load`.

    Examples:
        >>> classifier = jv.from_torch(torch_ref.create_model("lenet5", activation="tanh"))
        >>> classifier.model.activation
        'tanh'
    """
    require_extra("torch", "torch", "Converting a live module")
    from jaxvision.convert.live.modules import convert_module

    leave_room_for_torch()
    request = Request(model, class_names, preprocess, new_head, options)
    with about(type(module).__name__):
        return finish(*convert_module(module, None, name_in(request), options, example), request)


def port(module: "torch.nn.Module", example: Any) -> tuple[nn.Module, dict[str, Any]]:
    """Ports any PyTorch image model, such as a backbone or a U-Net, and refuses unless the result is proven equal.

    Args:
        module: it takes one batch of images, and returns tensors in any nest of tuples, lists and dicts.
        example: a batch as the module takes it, channels first. The port takes any number of images of that size.

    Returns:
        A Linen module and its variables. It takes images with their channels last and `train=`, and every output
        with four axes has its channels last too.

    Examples:
        >>> module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.SiLU())
        >>> model, variables = jv.port(module, torch.randn(1, 3, 10, 12))
        >>> model.apply(variables, np.zeros((5, 10, 12, 3), np.float32)).shape
        (5, 8, 10, 8)
    """
    require_extra("torch", "torch", "Porting a module")
    from jaxvision.convert.live.modules import port_module

    leave_room_for_torch()
    with about(type(module).__name__):
        result = port_module(module, example)
    return result.model, result.variables


def changed(classifier: Classifier, *, model: str | None, new_head: NewHead, **options: Any) -> Classifier:
    """`classifier` with the changes that `load` can make."""
    description = _described(classifier.model, classifier.preprocess, classifier.class_names)
    request = Request(model, None, None, new_head, options)
    result = finish(Weights(classifier.model, dict(classifier.variables)), description, request)
    return replace(result, membership=classifier.membership)


def _is_described(folder: Path) -> bool:
    """Whether the folder's config is a model's, rather than a training script's own."""
    config = folder / saved_model.CONFIG
    return config.is_file() and bool(read_json(config).keys() & {"format_version", "pretrained_cfg", "model_type"})


def _from_folder(folder: Path, request: Request, names: Sequence[str] = WEIGHT_FILES) -> Classifier:
    fetch = in_folder(folder.absolute())
    return replace(_from_repository(fetch, request, names), membership=fetch(saved_model.MEMBERSHIP))


def _from_repository(fetch: Fetch, request: Request, names: Sequence[str] = WEIGHT_FILES) -> Classifier:
    """Reads the config first, so that nothing large is downloaded for a model that is then refused."""
    if not (config_path := fetch(saved_model.CONFIG)):
        raise InputError(f"There is no such repository with a {saved_model.CONFIG}. Check its spelling.")
    config = read_json(config_path)
    if "format_version" in config:
        return _from_saved(config, fetch(saved_model.WEIGHTS), request)
    if not config.keys() & {"model_type", "architecture"}:
        raise InputError(
            f"Its {saved_model.CONFIG} is not jaxvision's, timm's or transformers'. Name the weights file itself."
        )
    is_timm = building.library_of(config) == "timm"
    processor_path = None if request.preprocess or is_timm else fetch("preprocessor_config.json")
    processor = read_json(processor_path) if processor_path else None
    try:
        if is_timm:
            description = timm_config.read_config(config, preprocess=not request.preprocess)
        else:
            description = transformers_config.read_config(config, processor)
        if description.unported and not request.options.keys() & set(REGULARISERS):
            raise Unsupported(f"It trains with {description.unported}, which the hand-written model lacks.")
    except Unsupported:
        description = None
    if description and request.model != PORTED:
        return _from_state(rename(_read_state(fetch, names, request), description.renames), description, request)

    origin, size = building.origin_of(config), request.options.get("image_size")
    if is_timm:
        description, size, classes = timm_config.read_surroundings(config, size, preprocess=not request.preprocess)
    else:
        description, size, classes = transformers_config.read_surroundings(config, processor, size)
    building.require_library(origin)
    module, headless = building.build(origin, classes, _read_state(fetch, names, request))
    weights = _ported(module, size)
    model = Ported.of(replace(weights.model.program, origin=origin))
    return finish(replace(weights, model=model, headless=headless), description, request)


def _ported(module: Any, size: int) -> Weights:
    from jaxvision.convert.live.modules import convert_module

    return convert_module(module, None, PORTED, {"image_size": size}, None)[0]


def _read_state(fetch: Fetch, names: Sequence[str], request: Request) -> State:
    state: State = {}
    for path in _weight_files(fetch, names):
        with about(path.name):
            state |= read_checkpoint(path, request.subtree)[0]
    return state


def _weight_files(fetch: Fetch, names: Sequence[str]) -> list[Path]:
    for name in names:
        if path := fetch(name):
            return [path]
        if index := fetch(f"{name}.index.json"):
            shards = sorted(set(map(str, field(read_json(index), "weight_map", dict).values())))
            paths = [fetch(shard) if re.fullmatch(r"\w[\w.-]{0,200}", shard) else None for shard in shards]
            if None in paths:
                raise InputError(
                    f"{index.name} lists {shards[paths.index(None)]!r:.80}, which is not beside it. Fetch it."
                )
            return list(filter(None, paths))
    raise InputError(f"It has a config but no {' or '.join(names)}. Fetch the weights too.")


def _ours(config: dict[str, Any]) -> Description:
    return _described(*saved_model.parse_config(config))


def _described(model: Any, preprocess: Preprocess | None, class_names: Any) -> Description:
    name, options = describe(model) if type(model) in FAMILIES else (None, {})
    return Description(name, options, preprocess, class_names)


def _from_saved(config: dict[str, Any], path: Path | None, request: Request) -> Classifier:
    model, preprocess, class_names = saved_model.parse_config(config)
    if not path:
        raise InputError(f"It has a config but no {saved_model.WEIGHTS}. Copy the whole folder.")
    if request.subtree or request.module is not None:
        raise InputError("This is a saved jaxvision model, not a PyTorch checkpoint. Leave out --subtree and --module.")
    if isinstance(request.model, nn.Module):
        if request.options or request.new_head or request.preprocess == "imagenet":
            raise InputError("A module of your own cannot be changed on loading. Set its options on the module.")
        variables = saved_model.read_variables(path, request.model, preprocess)
        return Classifier(
            request.model, variables, request.preprocess or preprocess, class_names_of(request, class_names)
        )
    if model is None:
        raise InputError(
            f"These weights belong to a Linen module of its author's, {config['module']!s:.80}, whose code is not "
            "saved. Load them in Python, with jaxvision.load(folder, model=that module)."
        )
    description = _described(model, preprocess, class_names)
    return finish(Weights(model, saved_model.read_variables(path, model, preprocess)), description, request)


def _from_state(state: State, description: Description, request: Request) -> Classifier:
    if request.module is not None:
        from jaxvision.convert.live.modules import convert_module

        size = {"image_size": description.preprocess.size} if description.preprocess and not description.name else {}
        weights, seen = convert_module(request.module, state, name_in(request), size | request.options, None)
        return finish(weights, description if description.name or description.preprocess else seen, request)
    if request.model == PORTED:
        raise InputError(f"Weights alone cannot be traced. {USE_MODULE}")
    state, classes = without_deep_head(state, request.drops_deep_head)
    name = description.name or name_in(request)
    found = match(state, name, description.options if description.name else request.options)
    found.implied |= {"num_classes": classes} if classes else {}
    if not name:
        raise ask_for_name(found, request.options)
    options = description.options if description.name else describing(found, request.options)
    return finish(settle(found, name, options), description, request)
