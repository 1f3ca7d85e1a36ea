"""Image classifiers in JAX and Flax, proven equal to PyTorch.

Each public name is imported on first use, so importing the package is instant and changes no global setting.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0.dev0"

if TYPE_CHECKING:
    from jaxvision import plot as plot
    from jaxvision.classifier import Classifier as Classifier
    from jaxvision.convert.exporting import to_torch as to_torch
    from jaxvision.convert.loading import from_torch as from_torch
    from jaxvision.convert.loading import load as load
    from jaxvision.convert.loading import port as port
    from jaxvision.data.preprocess import Preprocess as Preprocess
    from jaxvision.data.sources import open_dataset as open_dataset
    from jaxvision.data.survey import inspect as inspect
    from jaxvision.errors import InputError as InputError
    from jaxvision.label_review import review as review
    from jaxvision.models import create_model as create_model
    from jaxvision.parity.compare import compare as compare
    from jaxvision.summary import summarize as summarize
    from jaxvision.training.config import TrainConfig as TrainConfig
    from jaxvision.training.evaluation import evaluate as evaluate
    from jaxvision.training.run import train as train
    from jaxvision.training.state import TrainState as TrainState
    from jaxvision.training.step import make_train_step as make_train_step

_HOMES = {
    "Classifier": "classifier",
    "InputError": "errors",
    "Preprocess": "data.preprocess",
    "TrainConfig": "training.config",
    "TrainState": "training.state",
    "compare": "parity.compare",
    "create_model": "models",
    "evaluate": "training.evaluation",
    "from_torch": "convert.loading",
    "inspect": "data.survey",
    "load": "convert.loading",
    "make_train_step": "training.step",
    "open_dataset": "data.sources",
    "port": "convert.loading",
    "review": "label_review",
    "summarize": "summary",
    "to_torch": "convert.exporting",
    "train": "training.run",
}
__all__ = [*_HOMES, "plot"]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("jaxvision.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxvision' has no attribute {name!r}")
    return getattr(import_module(f"jaxvision.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
