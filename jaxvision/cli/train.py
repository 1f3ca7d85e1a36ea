"""`jaxvision train`."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from jaxvision.cli.main import parse, short_messages
from jaxvision.cli.process import restart_with_allocator, set_up_process
from jaxvision.cli.weights import parse_option
from jaxvision.data.settings import Augment
from jaxvision.training.config import TrainConfig

SHORT_HELP = """usage: {program} [FLAGS]

Trains an image classifier. Every flag is optional: what you leave open is
chosen to suit the data, the model and this machine.

  --data D              a folder, table or archive of images, or mnist, cifar10
  --out FOLDER          where the run goes; by default a new folder in runs/
  --time SECONDS        plan the best run that takes about this long
  --weights W           fine-tune a hub id, saved model, run or checkpoint
  --model NAME          train from scratch; `jaxvision models` has the names
  --recipe NAME         settings to start from, such as lenet-mnist or a run
  --epochs N            passes over the training images
  --batch-size N        images in each step
  --learning-rate RATE  the schedule's peak
  --image-size PIXELS   the side of the model's input
  --freeze STAGE        leave the stages up to this one, or the body, untrained
  --resume              carry on with the run in --out
  --sanity-check        run one batch through everything

  --help-all            list every flag"""


def _unset(settings: type, names: list[str]) -> Any:
    """`settings`, with these None unless their flag is given, so that each changes only its own part of a recipe."""
    kinds: dict[str, Any] = {setting.name: setting.type for setting in fields(settings)}
    bare = tyro.conf.arg(help_behavior_hint="")
    flags = [(name, Annotated[kinds[name] | None, tyro.conf.DisallowNone, bare], field(default=None)) for name in names]
    unchecked = {"__post_init__": lambda self: None}  # `run` checks them, where a mistake gets its short message
    return make_dataclass(settings.__name__, flags, bases=(settings,), namespace=unchecked, frozen=True, kw_only=True)


AugmentFlags: Any = _unset(Augment, list(vars(Augment())))
ConfigFlags: Any = _unset(TrainConfig, [setting.name for setting in fields(TrainConfig) if setting.default is None])


@dataclass(frozen=True, kw_only=True)
class Flags(ConfigFlags):
    """Trains a classifier. What no flag sets comes from the recipe, or is chosen to suit the model and the data."""

    options: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(name="option", metavar="NAME=VALUE")
    ] = ()
    """A model option, such as drop_path=0.1. May be repeated."""
    augment: AugmentFlags = field(default_factory=AugmentFlags)
    """Changes to the recipe's augmentation, or to the default one."""
    no_augment: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Switch off all augmentation but what the --augment flags ask for."""


def to_config(flags: Flags) -> TrainConfig:
    changes = {name: value for name, value in vars(flags.augment).items() if value is not None}
    settings = {setting.name: getattr(flags, setting.name) for setting in fields(TrainConfig)}
    settings["options"] = dict(map(parse_option, flags.options))
    settings["augment"] = Augment(**changes) if flags.no_augment else changes or None
    return TrainConfig(**settings)


def run(flags: Flags) -> None:
    config, started = to_config(flags), time.monotonic()

    from jaxvision.training.run import train

    print(train(config, started=started))


@contextmanager
def script(recipe: str) -> Iterator[TrainConfig]:
    """For a script: the recipe under its command line's flags, in a process that is set up as the command's is."""
    restart_with_allocator()
    with short_messages(Path(sys.argv[0]).name):
        flags = parse(sys.modules[__name__], ["--recipe", recipe, *sys.argv[1:]], Path(sys.argv[0]).name)
        set_up_process()
        yield to_config(flags)
