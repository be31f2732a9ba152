"""Weights in the model's floating-point dtype."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hotloop import ops
from hotloop.quantization.base import InputNorm, QuantMethod, get_fusion_kwargs
from hotloop.quantization.linear_weights import LinearWeights, ProjectionSlice
from hotloop.quantization.weight_loader import WeightLoader, create_parameter


@dataclass(frozen=True)
class UnquantizedMethod(QuantMethod):
    def create_weights(self, layer: LinearWeights) -> None:
        layer.weight = create_parameter(*layer.weight_shape, dtype=layer.dtype)
        layer.register_zeros("bias", layer.channel_shape, layer.dtype, layer.has_bias)

    def create_weight_loaders(self, destination: ProjectionSlice) -> dict[str, WeightLoader]:
        weight_loader = WeightLoader(destination.checkpoint_shape, destination.write_weight)
        return dict(weight=weight_loader) | destination.create_bias_loaders()

    def dequantize_weight(self, layer: LinearWeights) -> Tensor:
        return layer.weight

    def apply_linear(
        self,
        layer: LinearWeights,
        x: Tensor,
        norm: InputNorm | None,
        gated: bool,
        residual: Tensor | None,
        out_dtype: torch.dtype | None,
    ) -> Tensor:
        # Separate ops, which the compiler passes fuse unless `fuse=False`.
        if norm is not None:
            x = norm(x)
        y = ops.linear(x, layer.weight, layer.bias, out_dtype)
        if gated:
            y = ops.silu_and_mul(y)
        return y if residual is None else residual + y

    def apply_experts(
        self,
        layer: LinearWeights,
        x: Tensor,
        expert_ids: Tensor,
        norm: InputNorm | None,
        gated: bool,
    ) -> Tensor:
        return ops.expert_linear(x, expert_ids, layer.weight, gated, **get_fusion_kwargs(norm))

    def apply_router(self, layer: LinearWeights, x: Tensor, norm: InputNorm | None) -> Tensor:
        # Fused in every graph mode, so that all modes round alike and select the same experts.
        biases = None if layer.bias is None else [layer.bias]
        return ops.fused_linear(x, [layer.weight], biases, torch.float32, **get_fusion_kwargs(norm))
