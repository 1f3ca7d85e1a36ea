"""How large an image may be. Phones take photographs past Pillow's own limit, which is a global setting."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

MAX_PIXELS = 256_000_000
_lock = threading.Lock()
_found: list[int | None] = []  # Pillow's limit as each reader found it, so the first entry is the program's own


@contextmanager
def pillow_allows() -> Iterator[None]:
    """Gives Pillow our limit for as long as any thread is inside, and then its own back."""
    with _lock:
        _found.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    try:
        yield
    finally:
        with _lock:
            Image.MAX_IMAGE_PIXELS = _found.pop()
