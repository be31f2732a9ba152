"""Broadcasts a Python number to a per-row tensor. A CUDA graph can capture the fill."""

from typing import Any

import torch
from torch import Tensor


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")


def _broadcast_scalar(logits: Tensor, name: str, value: Any, dtype: torch.dtype) -> Any:
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, (int, torch.SymInt)):
        if value >= 1 << 63:  # an unsigned 64-bit seed
            value -= 1 << 64
        if value >= 1 << 63 or value < -(1 << 63):
            raise ValueError(f"{name} must fit in 64 bits")
    elif not (dtype.is_floating_point and isinstance(value, (float, torch.SymFloat))):
        expected = "a number" if dtype.is_floating_point else "an integer"
        raise TypeError(f"{name} must be a tensor or {expected}, got {type(value).__name__}")
    # Dynamo recompiles for each float that fills a tensor, but not for one that scales a tensor.
    return logits.new_ones(logits.shape[:1], dtype=dtype) * value


def broadcast_floats(logits: Tensor, **settings: Any) -> list[Any]:
    """Return `settings` in order, with each number as fp32 [B]. Tensors and None pass through."""
    return [
        _broadcast_scalar(logits, name, value, torch.float32) for name, value in settings.items()
    ]


def broadcast_integers(logits: Tensor, **settings: Any) -> list[Any]:
    """Return `settings` in order, with each integer as int64 [B]. Tensors and None pass through."""
    return [_broadcast_scalar(logits, name, value, torch.int64) for name, value in settings.items()]
