"""The expected properties of one checkpoint tensor, and how it is written to a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class ValueConstraint(NamedTuple):
    description: str  # completes "<tensor name> must be ..."
    predicate: Callable[[Tensor], Tensor]  # elementwise


@dataclass(frozen=True, eq=False)
class WeightLoader:
    """Loads one checkpoint tensor. Tensors that share a loader must hold equal values.

    `write` receives the unsharded tensor. It must be idempotent: an interrupted call is repeated.
    """

    shape: tuple[int, ...]
    write: Callable[[Tensor], object]
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    random_mean: float = 0.0
    random_std: float = 0.02
    allow_broadcast: bool = False  # a vector [N] may also be stored as [N, 1] or as one value
    optional: bool = False
    constraint: ValueConstraint | None = None
    # For a fused tensor [E, N, K]: the names of its equal row blocks, in memory order. Each block
    # goes to the loader of that name.
    component_names: tuple[str, ...] = ()


def discard_tensor(tensor: Tensor) -> None:
    """The `write` function of a tensor that this rank validates but does not store."""


def create_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Return an uninitialized parameter on the default device."""
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)
