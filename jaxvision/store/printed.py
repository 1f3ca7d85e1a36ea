"""What printed source imports to read its weights."""

from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict

from jaxvision.errors import about
from jaxvision.store.saved_model import WEIGHTS
from jaxvision.store.tensors import on_device, open_safetensors, read_tensor


def variables_beside(script: str) -> dict[str, Any]:
    """The variables in the weights file of the script's folder."""
    with about(path := Path(script).with_name(WEIGHTS)), open_safetensors(path) as file:
        return unflatten_dict({key: on_device(read_tensor(file, key)) for key in file.offset_keys()}, sep="/")
