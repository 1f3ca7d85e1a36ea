"""Has timm or transformers build the module that a config describes. No code of a repository's is ever run."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jaxvision.convert.description import require, unsupported
from jaxvision.errors import InputError, require_extra, some
from jaxvision.store.json_fields import field
from jaxvision.store.tensors import State, widened

DEEPEST, WIDEST = 256, 1 << 20
# These would have a library read files, or fetch and run kernels.
_UNSAFE = re.compile(r"_.*|pretrained(_cfg.*|_strict)?|checkpoint_path|cache_dir|\w+_implementation|use_kernels")


def library_of(config: Mapping[str, Any]) -> str:
    return "timm" if "architecture" in config else "transformers"


def origin_of(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that says how to build its model."""
    require(config, {"problem_type": ("single_label_classification",), "auto_map": (), "quantization_config": ()})
    if library_of(config) == "transformers":
        return _checked({key: value for key, value in config.items() if key not in ("id2label", "label2id")})
    arguments = {"global_pool": config.get("global_pool") or None} | field(config, "model_args", dict, {})
    settings = field(config, "pretrained_cfg", dict, config)
    is_fixed, shape = bool(settings.get("fixed_input_size")), field(settings, "input_size", list, [3, 224, 224])
    arguments = {key: value for key, value in arguments.items() if value is not None and key != "num_classes"}
    origin = {"architecture": config["architecture"], "model_args": arguments}
    return _checked(origin | {"input_size": shape, "fixed_input_size": is_fixed})


def _checked(settings: Any, name: str = "") -> Any:
    if isinstance(settings, dict):
        return {key: _checked(value, key) for key, value in settings.items() if not _UNSAFE.fullmatch(key)}
    if isinstance(settings, list):
        return [_checked(value, name) for value in settings]
    largest = DEEPEST if re.search("depth|layers|blocks|repeats", name) else WIDEST
    if isinstance(settings, int | float) and abs(settings) > largest:
        raise unsupported(name, settings, [f"up to {largest:,}"])
    return settings


def require_library(origin: Mapping[str, Any]) -> None:
    """Refuses what cannot be built here, before any weights are fetched."""
    library = library_of(origin)
    for name in ("torch", library):
        require_extra(name, "torch", "This model is not among the hand-written ones, so its first conversion")
    if library == "timm":
        import timm

        if (architecture := origin["architecture"]) not in timm.list_models():
            raise InputError(f"timm {timm.__version__} has no architecture {architecture!r:.80}. Upgrade timm.")
    elif not _classes(origin):
        raise unsupported("model_type", origin.get("model_type"), ["transformers' image classifiers"])


def build(origin: Mapping[str, Any], classes: int, state: State | None = None) -> tuple[Any, bool]:
    """The module, with the weights of `state` if there are any, and whether those lack its head."""
    require_library(origin)
    import torch

    library = library_of(origin)
    origin, builder = _checked(dict(origin)), _timm if library == "timm" else _transformers
    try:
        make = builder(origin, classes)
        with torch.random.fork_rng([]):
            if state is None:
                return make(None)
            with torch.device("meta"):
                size = sum(x.numel() for x in make(None)[0].parameters())
            if size > 2 * sum(x.size for x in state.values()) + 10**8:
                raise InputError(f"Its config describes {size:,} weights, far more than it has. Check the config.")
            return make({key: torch.tensor(widened(value)) for key, value in state.items()})
    except InputError:
        raise
    except Exception as error:  # a library may raise anything for a config or weights that it cannot take
        raise InputError(
            f"{library} cannot build it ({' '.join(str(error).split()):.300}). Check its config against its weights."
        ) from error


def _timm(origin: Any, classes: int) -> Callable[[Any], tuple[Any, bool]]:
    import timm

    settings = {"input_size": tuple(origin["input_size"]), "fixed_input_size": origin["fixed_input_size"]}

    def make(state: Any) -> tuple[Any, bool]:
        config = settings | {"num_classes": classes, "state_dict": state}
        return timm.create_model(origin["architecture"], state is not None, config, **origin["model_args"]), not classes

    return make


def _classes(origin: Any) -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    names = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.get(str(origin.get("model_type")), ())
    return [names] if isinstance(names, str) else list(names)


def _transformers(origin: Any, classes: int) -> Callable[[Any], tuple[Any, bool]]:
    import transformers

    names = _classes(origin)
    kind = getattr(transformers, next((name for name in origin.get("architectures") or () if name in names), names[0]))
    config = kind.config_class.from_dict(origin | {"num_labels": classes})

    def make(state: Any) -> tuple[Any, bool]:
        if state is None:
            return kind(config), False
        with _quiet(transformers.logging):
            module, found = kind.from_pretrained(None, config=config, state_dict=state, output_loading_info=True)
        if missing := [key for key in sorted(found["missing_keys"]) if "classifier" not in key]:
            raise InputError(f"The weights lack {some(missing)}. Check that they are whole.")
        if not found["missing_keys"] and (extra := sorted(found["unexpected_keys"])):
            raise InputError(f"The model has no place for {some(extra)}. Check its config against its weights.")
        return module.float(), bool(found["missing_keys"])

    return make


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Without transformers' progress bar and its report of missing keys, which are judged here."""
    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()
