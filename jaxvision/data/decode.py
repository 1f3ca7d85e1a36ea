"""Image files to uint8 arrays, by Pillow. Training, evaluation and prediction all come through here."""

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image

from jaxvision.data.pixel_limit import MAX_PIXELS, pillow_allows
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.tones import Stored
from jaxvision.errors import InputError, UnusableImages
from jaxvision.files import PathLike, expanded

SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".jfif", ".jpe"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")  # none starts another program
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LARGE = 32_000_000  # pixels; such images take turns, or every thread could hold a gigabyte
_large_turn = threading.Lock()
_LISTED = 200
REPLACE = "Replace them or leave them out."

Picture = PathLike | bytes | Image.Image | np.ndarray
Form = Literal["header", "stored", "shown"] | Preprocess


class BadImage(InputError):
    """Why an image cannot be used. Whoever catches it adds the name."""


def load_images(pictures: Sequence[Picture], preprocess: Preprocess) -> UInt8[np.ndarray, "n side side channels"]:
    """Decodes, resizes and crops files, PIL images or uint8 arrays. One error lists every unusable one."""
    images, faults = try_images(pictures, preprocess)
    if faults:
        raise unusable([f"{title(pictures[n], n)}: {fault}" for n, fault in faults.items()], REPLACE)
    return images


def try_images(
    pictures: Sequence[Picture], preprocess: Preprocess
) -> tuple[UInt8[np.ndarray, "n side side channels"], dict[int, BadImage]]:
    """`load_images`, with black in the place of each unusable image, and why those are so, by position."""
    images = np.zeros((len(pictures), preprocess.side, preprocess.side, preprocess.channels), np.uint8)
    faults = {}
    for number, result in enumerate(in_threads(lambda picture: load_image(picture, preprocess), pictures)):
        if isinstance(result, BadImage):
            faults[number] = result
        else:
            images[number] = result
    return images, faults


def title(picture: Picture, number: int) -> str:
    """An image's path or, if it is not a file, its position."""
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else f"image {number}"


def each_picture(given: Picture | Iterable[Picture]) -> list[Picture]:
    """The images in one picture, a batch or a list. A folder stands for the images in it."""
    if hasattr(given, "__array__") and np.asarray(given).dtype.kind not in "UO":
        array = np.asarray(given)
        is_one = array.ndim < 3 or (array.ndim == 3 and bool({array.shape[0], array.shape[2]} & {1, 3, 4}))
        return [array] if is_one else list(array)
    found: list[Picture] = []
    for item in given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]:
        found += find_images([item]) if isinstance(item, str | os.PathLike) else [item]
    return found


def load_image(picture: Picture, preprocess: Preprocess) -> UInt8[np.ndarray, "side side channels"]:
    """One image as the host delivers it. Raises `BadImage`."""
    if preprocess.channels not in (1, 3):
        raise InputError(f"Images have 1 or 3 channels, but this model takes {preprocess.channels}.")
    return with_image(picture, lambda image: _fit(image, preprocess), preprocess)


def with_image[Result](picture: Picture, use: Callable[[Any], Result], form: Form = "shown") -> Result:
    """Calls `use` on the image. Raises `BadImage`.

    `form` is "header" for a PIL image that is not decoded, "stored" for a `Stored`, or else the upright L or RGB
    image: with a preprocessing's levels and background, or "shown" by its own.
    """
    with pillow_allows(), ExitStack() as stack:
        try:
            image: Any = _open(picture, stack)
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise BadImage(f"it has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}")
            if form != "header":
                if image.width * image.height > _LARGE:
                    stack.enter_context(_large_turn)
                stored = _load(image)
                tones = (form.levels, form.background) if isinstance(form, Preprocess) else ()
                image = stored if form == "stored" else _upright(image, stored.shown(*tones))
        except BadImage:
            raise
        except Image.DecompressionBombError as error:
            raise BadImage(f"it has too many pixels; the limit is {MAX_PIXELS:,}") from error
        except Exception as error:  # Pillow's parsers raise anything from SyntaxError to struct.error
            cause = getattr(error, "strerror", None) or f"it is damaged ({error or type(error).__name__})"
            raise BadImage(cause) from error
        return use(image)


def find_images(paths: Iterable[PathLike]) -> list[Path]:
    """Files as given and, in sorted order, the images anywhere inside folders."""
    found: list[Path] = []
    for path in map(expanded, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        inside = [Path(file) for file in walk_images(path)] if path.is_dir() else [path]
        if not inside:
            raise InputError(f"{path} holds no images. These endings count: {' '.join(SUFFIXES)}.")
        found += inside
    return found


def entries(folder: PathLike) -> list[os.DirEntry[str]]:
    """A folder's entries by name, less those that an operating system or a notebook left there."""
    with os.scandir(folder) as listing:
        kept = [e for e in listing if not e.name.startswith(".") and e.name not in ("__MACOSX", "@eaDir")]
    return sorted(kept, key=lambda entry: entry.name)


def walk_images(folder: PathLike, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every image under `folder`, in sorted order. Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in entries(folder):
            if entry.is_dir():
                yield from walk_images(entry.path, (*above, real))
            elif entry.name.lower().endswith(SUFFIXES):
                yield entry.path


def in_threads[Item, Result](work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result | BadImage]:
    """Each item's result, or its `BadImage`, in order. Pillow releases the GIL, so threads scale and nothing forks."""

    def attempt(item: Item) -> Result | BadImage:
        try:
            return work(item)
        except BadImage as fault:
            return BadImage(str(fault))  # without the traceback, which would keep the pixels alive

    threads = min(32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    chunk = min(16, len(items) // (4 * threads) + 1)
    pending: deque[Future[list[Result | BadImage]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), chunk):
            pending.append(pool.submit(list, map(attempt, items[start : start + chunk])))
            if len(pending) > 2 * threads:  # bounds both the memory and the wait after Ctrl-C
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def unusable(faults: Sequence[str], remedy: str) -> InputError:
    """One error for many unusable images."""
    lines = [*faults[:_LISTED], *([f"and {len(faults) - _LISTED:,} more"] if len(faults) > _LISTED else [])]
    count = "1 image" if len(faults) == 1 else f"{len(faults):,} images"
    return UnusableImages("\n  ".join([f"{count} cannot be used:", *lines]) + f"\n{remedy}")


def _open(picture: Picture, stack: ExitStack) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    if isinstance(picture, bytes):
        return _identify(BytesIO(picture))
    if isinstance(picture, str | os.PathLike):
        if not Path(picture).is_file():
            raise BadImage("there is no such file")
        return _identify(stack.enter_context(Path(picture).open("rb")))
    array = np.asarray(picture)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise BadImage(f"it is {array.dtype} of shape {list(array.shape)}, not uint8 [height, width, channels]")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _identify(file: IO[bytes]) -> Image.Image:
    """`Image.open`, except that a damaged header is told from an unknown format."""
    start = file.read(16)
    file.seek(0)
    for load_plugins in (Image.preinit, Image.init):
        load_plugins()
        for factory, accept in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
            if accept and accept(start) is True:
                return factory(file, "")
    if start[4:8] == b"ftyp":
        from pillow_heif import HeifImageFile, is_supported  # not registered, which would change the user's Pillow

        if is_supported(start):
            return HeifImageFile(file)
        raise BadImage("it is a video; export a frame of it as JPEG")
    raise BadImage("it is not an image in a known format" if start else "the file is empty")


def is_deep(header: Image.Image) -> bool:
    """Whether an image that is not decoded yet has over 8 bits a channel."""
    return header.mode.startswith("I") or bool(_deep_colour(header))


def _deep_colour(header: Image.Image) -> list[Any]:
    """For 16-bit colour, of which Pillow keeps the high bytes: its plan for decoding, with the bytes swapped."""
    tiles = []
    for tile in getattr(header, "tile", ()):
        raw, *rest = tile.args if isinstance(tile.args, tuple) and tile.args else [tile.args]
        if isinstance(raw, str) and re.fullmatch("RGB[AX]?;16[BLN]", raw):
            swapped = raw[:-1] + ("L" if raw.endswith("B") else "B")
            tiles.append(tile._replace(args=(swapped, *rest) if rest else swapped))
    return tiles


def _load(image: Any) -> Stored:
    if image.mode == "F":
        raise BadImage("its pixels are floats of unknown range; save it with 8 or 16 bits")
    if swapped := _deep_colour(image):
        image.fp.seek(0)
        low: Any = _identify(image.fp)
        low.tile = swapped
        return Stored(image, np.asarray(low) + 256 * np.asarray(image, np.uint16))
    image.load()
    if not image.mode.startswith("I"):
        return Stored(image)
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero, which Pillow undoes up to 8 bits only
        values = 2 ** tags[ExifTags.Base.BitsPerSample][0] - 1 - values.astype(np.int64)
    return Stored(image, values)


def _upright(original: Image.Image, image: Image.Image) -> Image.Image:
    turn: Any = None
    with suppress(Exception):  # damaged metadata counts as upright
        turn = _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _fit(image: Image.Image, preprocess: Preprocess) -> UInt8[np.ndarray, "side side channels"]:
    """torchvision's `Resize` and `CenterCrop`, to the bit: the longer side rounds down, the offset half to even."""
    side, target = preprocess.side, preprocess.resize or (preprocess.side, preprocess.side)
    if isinstance(target, int):
        longer = int(target * max(image.size) / min(image.size))
        target = (longer, target) if image.width <= image.height else (target, longer)
    height, width = target
    whole: Callable[[float], int] = round if preprocess.crop_rounding == "even" else int
    top, left = whole((height - side) / 2), whole((width - side) / 2)
    resample = Image.Resampling[preprocess.interpolation.upper()]
    if preprocess.channels == 1:
        image = image.convert("L")
    if height * width > _LARGE:  # a sliver would grow without bound, so only its middle is resized
        x, y = image.width / width, image.height / height
        image = image.resize((side, side), resample, (left * x, top * y, (left + side) * x, (top + side) * y))
    else:
        image = image.resize((width, height), resample).crop((left, top, left + side, top + side))
    return np.broadcast_to(np.asarray(image).reshape(side, side, -1), (side, side, preprocess.channels))
