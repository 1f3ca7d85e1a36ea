"""`--module file.py:Class`: builds a user's PyTorch module from their own script."""

import sys
from contextlib import redirect_stdout
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from jaxvision.errors import InputError, require_extra, unknown
from jaxvision.files import expanded
from jaxvision.store.json_fields import parse_json


def build_module(reference: str, as_json: str) -> Any:
    """Imports the file, and calls the class or function that is named after the colon, with the arguments `as_json`."""
    require_extra("torch", "torch", "--module")
    import torch

    arguments = parse_json(as_json, "--module-args")
    file, _, name = str(expanded(reference)).rpartition(":")
    spec = spec_from_file_location("jaxvision_user_script", file)
    if not (name and spec and spec.loader and Path(file).is_file()):
        raise InputError(f"--module takes FILE.py:CLASS, and {file or reference} is not such a file. Check the path.")
    sys.modules[spec.name] = script = module_from_spec(spec)
    sys.path.append(str(Path(file).resolve().parent))  # for its neighbours, which must not shadow our own imports
    with redirect_stdout(sys.stderr):  # whatever it prints stays out of the command's results
        try:
            spec.loader.exec_module(script)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"Importing {file} failed ({error!r}). Keep its training under a __main__ guard."
            ) from error
        if not hasattr(script, name):
            raise unknown("class or function", name, [key for key in vars(script) if not key.startswith("_")])
        builder = getattr(script, name)
        try:
            return builder if isinstance(builder, torch.nn.Module) else builder(**arguments)
        except Exception as error:
            raise InputError(f"Building {name} failed ({error!r}). Pass its arguments with --module-args.") from error
