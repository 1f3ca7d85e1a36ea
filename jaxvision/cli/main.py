"""The `jaxvision` command: picks a subcommand, sets up the process and words its failures."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxvision import __version__
from jaxvision.cli.process import restart_with_allocator, set_up_process
from jaxvision.errors import InputError, unknown
from jaxvision.files import expanded
from jaxvision.reports.text import printable

# Each is a module of this package with a dataclass `Flags` and a function `run(flags)`, which may return an
# exit status. A module imports JAX inside `run`, so that `--help` is instant.
COMMANDS = {
    "train": "train a classifier; with no flags, LeNet-5 on the bundled digits",
    "evaluate": "score a model on a data set",
    "predict": "classify image files",
    "embed": "write the features of image files",
    "review": "list labels that are probably wrong",
    "convert": "move weights between PyTorch and JAX",
    "parity": "compare a model with its PyTorch twin, stage by stage",
    "summary": "list a model's stages, parameters, memory and FLOPs",
    "models": "list the models",
    "inspect": "count, measure and check a data set",
    "explain": "draw a heat map of what a model looked at",
    "export": "write ONNX or another file that runs without jaxvision",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs one command and exits: 0 on success, 1 on a failed check, 2 on a user's mistake."""
    if argv is None:
        restart_with_allocator()
        argv = sys.argv[1:]
    parser = argparse.ArgumentParser(
        prog="jaxvision",
        description="Image classifiers in JAX and Flax, proven equal to PyTorch.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", metavar="COMMAND", help="COMMAND --help lists its flags")
    parser.add_argument("--version", action="version", version=f"jaxvision {__version__}")
    parser.add_argument("--completion", choices=("bash", "zsh", "fish", "tcsh"), help="print a completion script")
    asked = parser.parse_args(argv[:1] if argv and not argv[0].startswith("-") else argv or ["--help"])
    if asked.completion:
        with short_messages("jaxvision"):
            _print_completion(asked.completion)
    if (name := asked.command) not in COMMANDS:
        parser.error(printable(str(unknown("command", name, COMMANDS))))
    command = import_module(f"jaxvision.cli.{name}")
    if name != "train":  # which has an answer of its own. The others unwind, and so delete what they half wrote.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with short_messages(f"jaxvision {name}"):
        flags = parse(command, argv[1:], f"jaxvision {name}")
        set_up_process()
        paths = {name: expanded(value) for name, value in vars(flags).items() if isinstance(value, Path)}
        status = command.run(replace(flags, **paths))
    sys.exit(status or 0)


def parse(command: ModuleType, arguments: Sequence[str], program: str) -> Any:
    """The command's flags. One with too many for a screen has a `SHORT_HELP`, and lists them all for --help-all."""
    if hasattr(command, "SHORT_HELP") and {"-h", "--help"} & {*arguments}:
        print(command.SHORT_HELP.format(program=program))
        sys.exit(0)
    import tyro

    return tyro.cli(command.Flags, args=["--help"] if "--help-all" in arguments else arguments, prog=program)


def _print_completion(shell: str) -> None:
    """tyro writes the script, and exits."""
    import tyro

    flags = {name: import_module(f"jaxvision.cli.{name}").Flags for name in COMMANDS}
    tyro.extras.subcommand_cli_from_dict(flags, prog="jaxvision", args=["--tyro-write-completion", shell, "-"])


@contextmanager
def short_messages(program: str) -> Iterator[None]:
    """Ends the process with one message for a user's mistake, and with none for Ctrl-C or a closed pipe."""
    # Collecting the objects that JAX and its kin leave behind would add half a second to the exit. But Triton, which
    # PyTorch's tracer imports, prints a page about each one of its own that is left.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has what it wanted. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, OSError) as error:
        print(f"{program}: {printable(_explain(error), keep_lines=True)}", file=sys.stderr)
        logging.getLogger("jaxvision").debug("The traceback:", exc_info=True)
        sys.exit(2)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        path = Path(str(error.filename))
        where = path.parent.absolute() if path.name.startswith(".partial-") else error.filename  # a draft's name
        return f"{where}: {error.strerror}. Check the path, its permissions and the free space."
    return str(error)
