"""Argument checks whose errors name the argument. They accept symbolic sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)


def _matches_shape(sizes: torch.Size, shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for actual, expected in zip(sizes, shape, strict=True):
        if not isinstance(expected, str) and expected != actual:
            return False
    return True


def check(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int | str] | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> None:
    """Check an argument unless it is None. A string in `shape` names a dimension of any size."""
    if tensor is None:
        return
    if shape is not None and not _matches_shape(tensor.shape, shape):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{expected}], got {list(tensor.shape)}")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(
            f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}"
        )
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def check_dense_rows(name: str, tensor: Tensor) -> None:
    """Reject a tensor whose last dimension is not contiguous."""
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel() > 0:
        raise ValueError(
            f"{name} must be contiguous in its last dimension, got strides {tensor.stride()}"
        )
