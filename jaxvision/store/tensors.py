"""Named arrays: copying them, checking their shapes, and safetensors files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxvision.errors import InputError, some

State = dict[str, np.ndarray]


def owned(array: np.ndarray) -> np.ndarray:
    """A row-major copy that shares no memory with `array`."""
    return np.array(array, order="C")


def on_device(array: np.ndarray) -> jax.Array:
    """A finished copy on the default device, with half precision widened to float32."""
    array = widened(array)
    # `device_put` transposes four times as fast as `jnp.array`, in half the memory. But on a CPU it shares the memory
    # of an aligned, contiguous array, even with `may_alias=False`.
    placed = jax.device_put(array)
    shared = placed.unsafe_buffer_pointer() == array.ctypes.data
    return (jax.device_put(array.copy()) if shared else placed).block_until_ready()


def widened(array: np.ndarray) -> np.ndarray:
    """Half precision as float32, which loses nothing. Any other array as it is."""
    return array.astype(np.float32) if is_float(array) and array.itemsize < 4 else array


def is_float(array: np.ndarray) -> bool:
    return jax.dtypes.issubdtype(array.dtype, np.floating)  # NumPy's own test leaves out bfloat16


def refuse_integers(state: State) -> None:
    if integers := [key for key, value in state.items() if not is_float(value)]:
        raise InputError(f"These weights are not floats: {some(integers)}. Save the model without quantisation.")


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """Opens the file for reading into NumPy. It is read, not mapped, so it never counts twice against memory."""
    path.open("rb").close()  # for an OSError that names the file and the true cause, which safetensors' does not
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"This is not a whole safetensors file ({error}). Download or copy it again.") from error


def read_tensor(file: Any, key: str) -> np.ndarray:
    """One tensor of an open safetensors file."""
    dtype = file.get_slice(key).get_dtype()
    if dtype not in ("F64", "F32", "F16", "BF16", "BOOL") and dtype[0] not in "IU":
        raise InputError(f"{key} is of type {dtype}. Save the weights in float32, float16 or bfloat16.")
    return file.get_tensor(key)


def write_safetensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str] | None = None) -> None:
    """Saves arrays of any layout. safetensors itself writes raw memory, which scrambles a transposed view."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({key: np.asarray(value, order="C") for key, value in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"Could not write {path.name} ({error}). Check the free space.") from error
    path.chmod(mode)  # safetensors swaps in a temporary file that only its owner may read


def check_shapes(found: Mapping[str, Any], wanted: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses tensors that are missing, left over or of the wrong shape."""
    missing, extra = [key for key in wanted if key not in found], [key for key in found if key not in wanted]
    if missing:
        other = f", and hold {some(extra)} instead. They are of a model that is built otherwise; check the one you name"
        raise InputError(f"The weights lack {some(missing)}{other if extra else '. Check that they are whole'}.")
    if extra:
        raise InputError(
            f"The model has no place for {some(extra)}, and would compute something else without them. "
            "They may belong to a variant that jaxvision does not implement."
        )
    for key, shape in wanted.items():
        if tuple(found[key].shape) != shape:
            raise InputError(
                f"{key} has shape {list(found[key].shape)}, but the model needs {list(shape)}. "
                "Check that the model and its options are those that the weights were trained with."
            )
