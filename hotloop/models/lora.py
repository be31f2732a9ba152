"""The arithmetic of merging LoRA factors into a weight."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hotloop.models.weight_loader import check_tensor_data


class LoraDelta(NamedTuple):
    """The update `scaling * left @ right` of a weight [N, K]."""

    left: Tensor  # [N, rank]
    right: Tensor  # [rank, K]
    scaling: float

    @classmethod
    def from_factors(
        cls, name: str, lora_a: Tensor, lora_b: Tensor, scaling: float, is_embedding: bool
    ) -> Self:
        """Validate PEFT's factors of the weight `name`. An embedding's are transposed."""
        for factor_name, factor in ("lora_A", lora_a), ("lora_B", lora_b):
            check_tensor_data(f"{factor_name} of {name}", factor)
            if factor.ndim != 2 or not factor.is_floating_point():
                raise ValueError(
                    f"{factor_name} of {name} must be a float matrix, got shape"
                    f" {list(factor.shape)} and dtype {factor.dtype}"
                )
        if len(lora_a) != lora_b.shape[1]:
            raise ValueError(
                f"lora_A and lora_B of {name} have the ranks {len(lora_a)} and {lora_b.shape[1]}"
            )
        return cls(lora_a.T, lora_b.T, scaling) if is_embedding else cls(lora_b, lora_a, scaling)


def check_deltas(name: str, weight: Tensor, deltas: Sequence[LoraDelta]) -> None:
    """Check the metadata of `weight` against `deltas`."""
    for delta in deltas:
        shape = (len(delta.left), delta.right.shape[1])
        if weight.shape != shape or not weight.is_floating_point():
            raise ValueError(
                f"the LoRA factors of {name} need a float weight of shape {list(shape)}, got shape"
                f" {list(weight.shape)} and dtype {weight.dtype}"
            )


def merge_deltas(weight: Tensor, deltas: Sequence[LoraDelta]) -> Tensor:
    """Return `weight` plus `deltas`, in at least fp32 so that only the loader rounds the sum."""
    if not deltas:
        return weight
    merged = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    for delta in deltas:
        # Contiguous factors give tied layers equal bits. Autocast does not affect in-place ops.
        left = delta.left.to(merged).contiguous()
        right = delta.right.to(merged).contiguous()
        merged.addmm_(left, right, alpha=delta.scaling)
    return merged
