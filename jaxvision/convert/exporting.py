"""Back to PyTorch: a `torch_ref` module, a state-dict file, or a folder that timm loads."""

import logging
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxvision.classifier import Classifier
from jaxvision.convert.families import converter_of
from jaxvision.convert.libraries import timm as timm_config
from jaxvision.convert.readers.checkpoints import SUFFIXES
from jaxvision.convert.state_dicts import to_state_dict
from jaxvision.errors import InputError, require_extra
from jaxvision.files import PathLike, expanded, refuse_ending, refuse_existing
from jaxvision.models import MODELS, describe
from jaxvision.store.saved_model import CONFIG, WEIGHTS, drafts, dump_config, make_config
from jaxvision.store.tensors import State, widened, write_safetensors

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


def to_torch(classifier: Classifier) -> "torch.nn.Module":
    """Converts a classifier to its twin in `torch_ref`, in evaluation mode and on the CPU.

    Args:
        classifier: one with a model of jaxvision's. Its weights are copied bit for bit.

    Examples:
        >>> module = torch_ref.create_model("lenet5")
        >>> torch.equal(jv.to_torch(jv.from_torch(module)).head.weight, module.head.weight)
        True
    """
    require_extra("torch", "torch", "to_torch")
    import torch

    import torch_ref

    state = to_state_dict(classifier.model, classifier.variables)
    name, options = describe(classifier.model)
    with torch.device("meta"):  # no random weights are made only to be replaced
        module = torch_ref.create_model(name, **options)
    module.load_state_dict({key: torch.from_numpy(widened(value)) for key, value in state.items()}, assign=True)
    return module.eval()


def check_destination(destination: Path, to: str, overwrite: bool) -> list[Path]:
    """The files that a conversion writes. Refuses to replace any unasked, and ever to replace a folder by a file."""
    refuse_ending(
        destination, {"jax": "a folder", "timm": "a folder or a state dict"}.get(to, "a state dict"), SUFFIXES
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
    (name, options), config = describe(classifier.model), _our_config(classifier)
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
    state = converter_of(model).timm_state(to_state_dict(model, classifier.variables), model)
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


def _our_config(classifier: Classifier) -> str:
    return dump_config(make_config(classifier.model, classifier.preprocess, classifier.class_names))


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
