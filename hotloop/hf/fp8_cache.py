"""FP8 KV cache scales, and a transformers cache that stores keys and values in FP8."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from hotloop.kv_calibration import compute_fp8_scale

FP8_DTYPE = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(FP8_DTYPE).max


def compute_head_scales(states: Tensor) -> Tensor:
    """Return one scale per head for a prompt's keys or values, `states` [B, H, T, D]."""
    # The values of a one-token prompt can be far smaller than all later ones.
    return compute_fp8_scale(states.abs().amax((0, 2, 3)).clamp(min=1), FP8_DTYPE)


class Fp8Cache(DynamicCache):
    """Stores FP8 and returns dequantized states. A layer's first update sets its scales."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.saturated_count: Tensor | None = None  # if set, counts the clipped values
        self._scales: dict[int, list[Tensor]] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx not in self._scales:
            self._scales[layer_idx] = [
                compute_head_scales(states)[:, None, None] for states in (key_states, value_states)
            ]
        k_scale, v_scale = self._scales[layer_idx]
        keys, values = super().update(
            self._quantize(key_states, k_scale),
            self._quantize(value_states, v_scale),
            layer_idx,
            *args,
            **kwargs,
        )
        return (
            (keys.float() * k_scale).to(key_states.dtype),
            (values.float() * v_scale).to(value_states.dtype),
        )

    def _quantize(self, states: Tensor, scale: Tensor) -> Tensor:
        scaled = states.float() / scale
        if self.saturated_count is not None:
            self.saturated_count += (scaled.abs() > _FP8_MAX).sum().to(self.saturated_count.device)
        return scaled.clamp(-_FP8_MAX, _FP8_MAX).to(FP8_DTYPE)
