"""Indexing with padding for the references. It never synchronizes, so it can be captured."""

import torch
from torch import Tensor

from hotloop.compat.torch_internals import assert_on_device
from hotloop.fake_impls.checks import FLOATS

INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by itemsize


def view_as_integers(tensor: Tensor) -> Tensor:
    """View as integers of the same size, because indexing does not support every dtype."""
    return tensor.view(INTEGER_DTYPES.get(tensor.itemsize, tensor.dtype))


def check_index_range(name: str, indices: Tensor, limit: int) -> None:
    """Raise if an index is `limit` or more. On a GPU this is a device-side assertion."""
    message = f"{name} has an index out of range: it must be below {limit}"
    if indices.is_cuda:
        assert_on_device((indices.long() < limit).all(), message)
    elif max(indices.tolist(), default=-1) >= limit:
        raise IndexError(message)


def scatter_rows(target: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Copy the bits of `rows[i]` to slot `slots[i]` of `target` [pages, page_size, ...].

    A negative slot is padding. Its write repeats that of a valid row, or if there is none,
    rewrites the contents of slot 0.
    """
    if not slots.numel() or not target.numel():
        return
    if target.dtype not in FLOATS or rows.dtype != target.dtype:
        target, rows = view_as_integers(target), view_as_integers(rows)
    if slots.is_cuda or min(slots.tolist()) < 0:
        is_valid = slots >= 0
        row_indices = torch.arange(len(slots), device=slots.device)
        source_indices = torch.where(is_valid, row_indices, is_valid.int().argmax())
        slots = slots[source_indices].long().clamp(min=0)
        rows = torch.where(is_valid.any(), rows[source_indices], target[0, 0])
    page_count, page_size, *row_shape = target.shape
    if target.stride(0) == page_size * target.stride(1):
        target.view(page_count * page_size, *row_shape).index_put_((slots,), rows)
    else:
        target[slots // page_size, slots % page_size] = rows
