"""Runs PyTorch code in float64, even where it asks for float32."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map


class Widened(TorchFunctionMode):
    """Inside it, every float32 tensor that a function takes or would make is float64 instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__set__", "__setitem__", "register_hook"):
            return func(*args, **kwargs or {})
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            func = torch.Tensor.double if func is torch.Tensor.float else func
            return func(*tree_map(_wide, tuple(args)), **tree_map(_wide, dict(kwargs or {})))
        finally:
            torch.set_default_dtype(before)


def _wide(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.double() if x.dtype == torch.float32 else x
    return torch.float64 if x is torch.float32 else x
