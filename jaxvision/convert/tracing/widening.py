"""Runs PyTorch code in float64, even where it asks for float32."""

from typing import Any

import torch
from torch.nn import functional as F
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
            func = {torch.Tensor.float: torch.Tensor.double, F.hardsigmoid: _hard_sigmoid}.get(func, func)
            return func(*tree_map(_wide, tuple(args)), **tree_map(_wide, dict(kwargs or {})))
        finally:
            torch.set_default_dtype(before)


def _hard_sigmoid(x: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """PyTorch's own multiplies its gradient by a float32 sixth."""
    y = F.relu6(x + 3) / 6
    return x.copy_(y) if inplace else y


def _wide(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.double() if x.dtype == torch.float32 else x
    return torch.float64 if x is torch.float32 else x
