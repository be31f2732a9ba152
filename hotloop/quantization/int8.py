"""W8A8: int8 weights with a scale per output channel, and int8 activations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hotloop import ops
from hotloop.quantization.base import InputNorm, QuantMethod, get_fusion_kwargs
from hotloop.quantization.linear_weights import LinearWeights, ProjectionSlice
from hotloop.quantization.weight_loader import (
    FLOAT_DTYPES,
    ValueConstraint,
    WeightLoader,
    create_parameter,
    discard_tensor,
)

_NUMERIC_DTYPES = (*FLOAT_DTYPES, torch.int8, torch.int32, torch.int64)
_NON_NEGATIVE = ValueConstraint("finite and not negative", lambda t: t.isfinite() & (t >= 0))
_POSITIVE = ValueConstraint("finite and positive", lambda t: t.isfinite() & (t > 0))
_FINITE = ValueConstraint("finite", Tensor.isfinite)
_ZERO = ValueConstraint("zero, because the quantization is symmetric", lambda t: t == 0)


def _create_zero_point_loader(size: int) -> WeightLoader:
    """Return the loader of a zero point that symmetric checkpoints may store as zeros."""
    return WeightLoader(
        (size,),
        discard_tensor,
        _NUMERIC_DTYPES,
        allow_broadcast=True,
        optional=True,
        constraint=_ZERO,
    )


def _create_scalar_loader(destination: Tensor, constraint: ValueConstraint) -> WeightLoader:
    return WeightLoader(
        (1,),
        lambda tensor: destination.copy_(tensor.view(())),
        _NUMERIC_DTYPES,
        allow_broadcast=True,
        constraint=constraint,
    )


@dataclass(frozen=True)
class Int8Method(QuantMethod):
    """Loads an int8 `weight` and its `weight_scale`."""

    levels: float = 127.0  # a dynamic activation scale is max(abs(x)) / levels
    static_input: bool = False  # the checkpoint has an `input_scale`
    asymmetric_input: bool = False  # it also has the input's zero point

    def create_weights(self, layer: LinearWeights) -> None:
        matrix_shape = (layer.matrix_count,)
        layer.weight = create_parameter(*layer.weight_shape, dtype=torch.int8)
        layer.register_zeros("bias", layer.channel_shape, layer.dtype, layer.has_bias)
        layer.register_zeros("weight_scale", layer.channel_shape, torch.float32)
        layer.register_zeros("input_scale", matrix_shape, torch.float32, self.static_input)
        layer.register_zeros("input_offset", matrix_shape, torch.float32, self.asymmetric_input)
        layer.register_zeros("int_bias", layer.channel_shape, torch.int32, self.asymmetric_input)

    def create_weight_loaders(self, destination: ProjectionSlice) -> dict[str, WeightLoader]:
        output_size = destination.projection.output_size
        return dict(
            weight=WeightLoader(
                destination.checkpoint_shape, destination.write_weight, (torch.int8,)
            ),
            weight_scale=WeightLoader(
                (output_size,),
                destination.create_channel_writer(destination.layer.weight_scale),
                allow_broadcast=True,
                constraint=_NON_NEGATIVE,
            ),
            weight_offset=_create_zero_point_loader(output_size),
            weight_zero_point=_create_zero_point_loader(output_size),
            **destination.create_bias_loaders(),
        )

    def get_input_tensor_names(self) -> tuple[str, ...]:
        if self.asymmetric_input:
            return "input_scale", "input_zero_point"
        return ("input_scale",) if self.static_input else ()

    def create_input_loaders(
        self, layer: LinearWeights, matrix_index: int
    ) -> dict[str, WeightLoader]:
        loaders = {}
        if self.static_input:
            scale = layer.input_scale[matrix_index]
            loaders["input_scale"] = _create_scalar_loader(scale, _POSITIVE)
        if self.asymmetric_input:
            _, offset_name = self.get_input_tensor_names()
            loaders[offset_name] = _create_scalar_loader(layer.input_offset[matrix_index], _FINITE)
        else:
            loaders["input_zero_point"] = _create_zero_point_loader(1)
        return loaders

    def process_weights_after_loading(self, layer: LinearWeights) -> None:
        if not self.asymmetric_input:
            return
        for matrix_index, zero_point in enumerate(layer.input_offset.int()):
            row_sums = layer.select_matrix(layer.weight, matrix_index).sum(1)
            layer.select_matrix(layer.int_bias, matrix_index).copy_(-zero_point * row_sums)

    def dequantize_weight(self, layer: LinearWeights) -> Tensor:
        return (layer.weight * layer.weight_scale[..., None]).to(layer.dtype)

    def apply_linear(
        self,
        layer: LinearWeights,
        x: Tensor,
        norm: InputNorm | None,
        gated: bool,
        residual: Tensor | None,
        out_dtype: torch.dtype | None,
    ) -> Tensor:
        input_scale = layer.input_scale
        if input_scale is None and layer.row_parallel_group is not None:
            # All ranks use each token's global maximum, and so quantize as one process would.
            abs_max = layer.row_parallel_group.all_reduce_max(x.abs().amax(1).float())
            # A tensor divisor, because CUDA divides by a Python scalar through its reciprocal.
            input_scale = torch.where(
                abs_max == 0, 1.0, abs_max / torch.full_like(abs_max, self.levels)
            )
        return ops.int8_linear(
            x,
            layer.weight,
            layer.weight_scale,
            bias=layer.bias,
            input_scale=input_scale,
            input_offset=layer.input_offset,
            int_bias=layer.int_bias,
            levels=self.levels,
            out_dtype=out_dtype,
            gated=gated,
            residual=residual,
            **get_fusion_kwargs(norm),
        )

    def apply_experts(
        self,
        layer: LinearWeights,
        x: Tensor,
        expert_ids: Tensor,
        norm: InputNorm | None,
        gated: bool,
    ) -> Tensor:
        return ops.expert_linear(
            x,
            expert_ids,
            layer.weight,
            gated=gated,
            weight_scale=layer.weight_scale,
            input_scale=layer.input_scale,
            input_offset=layer.input_offset,
            int_bias=layer.int_bias,
            levels=self.levels,
            **get_fusion_kwargs(norm),
        )


@dataclass(frozen=True)
class OnLoadInt8Method(Int8Method):
    """Loads a float `weight`, and quantizes each row with the scale max(abs(row)) / 127."""

    def create_weight_loaders(self, destination: ProjectionSlice) -> dict[str, WeightLoader]:
        layer = destination.layer

        def quantize_weight(tensor: Tensor) -> None:
            # The scale covers all columns, so that it does not depend on the sharding.
            rows = destination.shard_rows(tensor).to(layer.weight.device).float()
            abs_max = rows.abs().amax(1, keepdim=True)
            scale = torch.where(abs_max == 0, 1.0, abs_max / 127)
            quantized = (destination.shard_columns(rows) / scale).round_()
            destination.select_rows(layer.weight).copy_(quantized)
            destination.select_rows(layer.weight_scale).copy_(scale[:, 0])

        weight_loader = WeightLoader(destination.checkpoint_shape, quantize_weight)
        return dict(weight=weight_loader) | destination.create_bias_loaders()


@dataclass(frozen=True)
class FoldedInt8Method(Int8Method):
    """Loads static W8A8 with folded constants: `y = (q @ weight.T + quant_bias) * deq_scale`.

    `deq_scale` is `input_scale * weight_scale`. `quant_bias` includes the bias and the zero-point
    correction.
    """

    static_input: bool = True
    asymmetric_input: bool = True

    def create_weights(self, layer: LinearWeights) -> None:
        super().create_weights(layer)
        layer.register_parameter("bias", None)
        layer.register_zeros("deq_scale", layer.channel_shape, torch.float32)

    def create_weight_loaders(self, destination: ProjectionSlice) -> dict[str, WeightLoader]:
        layer = destination.layer
        channel_shape = (destination.projection.output_size,)
        write_channels = destination.create_channel_writer(layer.deq_scale)

        def write_deq_scale(tensor: Tensor) -> None:
            if tensor.dtype == torch.int64:  # the low 32 bits are those of an fp32 value
                tensor = tensor.int().view(torch.float32)
            write_channels(tensor)

        def create_unused_loader() -> WeightLoader:
            return WeightLoader(channel_shape, discard_tensor, allow_broadcast=True, optional=True)

        return super().create_weight_loaders(destination) | dict(
            weight_scale=create_unused_loader(),
            bias=create_unused_loader(),
            deq_scale=WeightLoader(
                channel_shape, write_deq_scale, (*FLOAT_DTYPES, torch.int64), allow_broadcast=True
            ),
            quant_bias=WeightLoader(
                channel_shape, destination.create_bias_writer(layer.int_bias), (torch.int32,)
            ),
        )

    def get_input_tensor_names(self) -> tuple[str, ...]:
        return "input_scale", "input_offset"

    def process_weights_after_loading(self, layer: LinearWeights) -> None:
        weight_scale = layer.deq_scale.view(layer.matrix_count, -1) / layer.input_scale[:, None]
        layer.weight_scale.copy_(weight_scale.view_as(layer.weight_scale))
