"""Quick ways to compute a layer. Each has a plain twin, and every layer asks `choose` which of the two to use."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import flax.linen as nn


class _Choice(nn.Module):
    """Puts the question to Flax, so that the answer belongs to the enclosing call and is stored nowhere."""

    def between(self, fast: Any, plain: Any) -> Any:
        return fast


def choose(fast: Any, plain: Any) -> Any:
    """`fast`, unless the caller is inside `lowered(False)`."""
    return _Choice(parent=None).between(fast, plain)


def lowered(fast: bool) -> AbstractContextManager[None]:
    """Unless `fast`, the layers that are called inside are plain `lax` operations."""

    def take_plain(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        return args[1] if isinstance(context.module, _Choice) else method(*args, **kwargs)

    return nullcontext() if fast else nn.intercept_methods(take_plain)
