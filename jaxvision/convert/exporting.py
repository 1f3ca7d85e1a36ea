"""Ways out: a PyTorch module, a state-dict file, a folder that timm loads, or Flax source."""

import logging
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxvision.classifier import Classifier
from jaxvision.convert.families import converter_of
from jaxvision.convert.libraries import timm as timm_config
from jaxvision.convert.libraries.building import build
from jaxvision.convert.printing.source import write_flax
from jaxvision.convert.readers.checkpoints import SUFFIXES
from jaxvision.convert.recognise import PORTED
from jaxvision.convert.state_dicts import to_state_dict
from jaxvision.errors import InputError, about, require_extra
from jaxvision.files import PathLike, expanded, refuse_ending, refuse_existing
from jaxvision.models import MODELS, Network, describe
from jaxvision.ported.model import Ported
from jaxvision.store.saved_model import CONFIG, WEIGHTS, drafts, dump_config, make_config
from jaxvision.store.tensors import State, widened, write_safetensors

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


def to_torch(classifier: Classifier, into: "torch.nn.Module | None" = None) -> "torch.nn.Module":
    """Copies a classifier's weights and statistics, bit for bit, into a PyTorch module.

    Args:
        classifier: one with a model of jaxvision's. For what `port` gave, pass `Classifier(model, variables)`.
        into: an instance of your own class, which is changed and returned once it is shown to compute the same.
            Without one, you get the model's twin in `torch_ref`, or the timm or transformers model that a
            repository's port came from, in evaluation mode and on the CPU.

    Examples:
        >>> module = torch_ref.create_model("lenet5")
        >>> torch.equal(jv.to_torch(jv.from_torch(module)).head.weight, module.head.weight)
        True
    """
    require_extra("torch", "torch", "to_torch")
    from jaxvision.convert.live.write_back import write_into
    from jaxvision.convert.twins import to_twin

    model = classifier.model
    if into is None and not isinstance(model, Ported):
        return to_twin(model, classifier.variables)
    if not isinstance(model, Network):
        raise InputError(f"{type(model).__name__} is not one of jaxvision's models, so its PyTorch keys are unknown.")
    if into is None:
        if not model.program.origin:
            raise InputError(
                f"{model.title} holds no PyTorch code. Pass an instance of that class as into= or --module."
            )
        into = build(model.program.origin, model.num_classes)[0].eval()
    with about(type(into).__name__):
        write_into(classifier, into)
    return into


def check_destination(destination: Path, to: str, overwrite: bool) -> list[Path]:
    """The files that a conversion writes. Refuses to replace any unasked, and ever to replace a folder by a file."""
    refuse_ending(
        destination, {"torch": "a state dict", "timm": "a folder or a state dict"}.get(to, "a folder"), SUFFIXES
    )
    if to == "torch" or (to == "timm" and destination.suffix in SUFFIXES):
        if destination.is_dir():
            raise InputError(
                f"{destination} already exists as a folder. Name a file, such as {destination / 'model.pt'}."
            )
        paths = taken = [destination, destination.with_name(f"{destination.name}.json")]
    elif destination.is_file() or destination.suffix in SUFFIXES:
        exists = "already exists as" if destination.exists() else "is the name of"
        raise InputError(f"{destination} {exists} a file, but --to {to} writes a folder. Name one, or use --to torch.")
    else:
        paths, taken = [destination / WEIGHTS, destination / CONFIG], [destination]
    for path in [] if overwrite else taken:
        refuse_existing(path)
    return paths


def save_torch(classifier: Classifier, file: PathLike, overwrite: bool = False) -> None:
    """Writes a state dict with torchvision's keys, and `FILE.json` with its options, preprocessing and classes."""
    paths = check_destination(expanded(file), "torch", overwrite)
    state = to_state_dict(classifier.model, classifier.variables)
    config = _our_config(classifier)
    if isinstance(classifier.model, Ported):
        _write(paths, state, config, config)
        log.info("It loads into %s, with load_state_dict.", classifier.model.program.name)
        return
    name, options = describe(classifier.model)
    converter = converter_of(classifier.model)
    del classifier  # unless the caller keeps it, its weights make room for PyTorch
    _write(paths, state, config, config)
    changed = {key: value for key, value in options.items() if value != getattr(MODELS[name], key)}
    log.info("It loads into %s", _call("torch_ref.create_model", name, changed))
    unseen = [key for key in changed if key in converter.unshown]
    if unseen and (name, {}) in converter.in_torchvision.values():
        log.warning("torchvision's %s has another %s, so it would compute something else.", name, " and ".join(unseen))


def save_timm(classifier: Classifier, destination: PathLike, overwrite: bool = False) -> None:
    """Writes a folder for `timm.create_model("local-dir:...")`, or, given a file's name, the state dict alone."""
    model, destination = classifier.model, expanded(destination)
    paths = check_destination(destination, "timm", overwrite)
    architecture, arguments = timm_config.architecture_for(model)
    state = to_state_dict(model, classifier.variables)
    state = state if isinstance(model, Ported) else converter_of(model).timm_state(state, model)
    if paths[0] == destination:
        _write(paths, state, _our_config(classifier), None)
        log.info(
            "It loads into %s", _call("timm.create_model", architecture, arguments | {"num_classes": model.num_classes})
        )
        return
    _write(
        paths,
        state,
        dump_config(timm_config.write_config(model, classifier.require_preprocess(), classifier.class_names)),
        None,
    )
    log.info("Load it with %s", _call("timm.create_model", f"local-dir:{destination}", {"pretrained": True}))


def save_flax(classifier: Classifier, folder: PathLike, overwrite: bool = False) -> None:
    """Writes a folder with `model.py` and its weights. A hand-written model is printed by way of its twin."""
    check_destination(expanded(folder), "flax", overwrite)
    if not isinstance(classifier.model, Ported):
        twin = to_torch(classifier)
        from jaxvision.convert.live.modules import convert_module

        weights, _ = convert_module(twin, None, PORTED, {"image_size": classifier.model.image_size}, None)
        classifier = replace(classifier, model=weights.model, variables=weights.variables)
    write_flax(classifier, expanded(folder))


def _our_config(classifier: Classifier) -> str:
    config = make_config(classifier.model, classifier.preprocess, classifier.class_names)
    if program := config.pop("program", None):  # a state dict lacks its constants, so it goes back through its module
        config["module"] = program["name"]
    return dump_config(config)


def _write(paths: list[Path], state: State, config: str, note: str | None) -> None:
    """`note` rides inside the file, unseen by PyTorch, so that `load` reads the file back with nothing to ask."""
    as_pickle = paths[0].suffix != ".safetensors"
    if as_pickle:
        require_extra("torch", "torch", f"Writing {paths[0].name}, unlike a .safetensors file,")
    with drafts(*paths) as (draft, config_draft):
        config_draft.write_text(config)
        if as_pickle:
            import torch

            tensors: Any = OrderedDict((key, torch.from_numpy(widened(value))) for key, value in state.items())
            if note:
                tensors._metadata = {"jaxvision": {"config": note}}
            try:
                torch.save(tensors, draft)
            except RuntimeError as error:
                raise OSError(f"Could not write {paths[0]} ({error}). Check the free space.") from error
        else:
            write_safetensors(draft, state, {"format": "pt"} | ({"jaxvision": note} if note else {}))


def _call(function: str, name: str, arguments: dict[str, Any]) -> str:
    return f"{function}({', '.join([repr(name), *(f'{key}={value!r}' for key, value in arguments.items())])})"
