"""Norms, linear layers and the MLP. Each layer is created with its name in the checkpoint."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hotloop import ops
from hotloop.models.batch import Batch
from hotloop.models.config import ModelConfig
from hotloop.models.tensor_parallel import TensorParallelGroup
from hotloop.quantization import (
    LinearWeights,
    ProjectionShard,
    QuantMethod,
    UnquantizedMethod,
    WeightLoader,
)
from hotloop.quantization.weight_loader import create_parameter


class RMSNorm(nn.Module):
    def __init__(self, name: str, size: int, dtype: torch.dtype, eps: float) -> None:
        super().__init__()
        self.name = name
        self.eps = eps
        self.weight = create_parameter(size, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)

    def create_weight_loaders(self) -> Iterator[tuple[str, WeightLoader]]:
        shape = tuple(self.weight.shape)
        loader = WeightLoader(shape, self.weight.copy_, random_mean=1.0, random_std=0.1)
        yield f"{self.name}.weight", loader


class Linear(LinearWeights):
    """One GEMM, with an optional norm before it and a SwiGLU gate or a residual add after it."""

    def forward(
        self,
        x: Tensor,
        norm: RMSNorm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return self.quant_method.apply_linear(self, x, norm, gated, residual, out_dtype)


class MixedQuantLinear(nn.ModuleList):
    """Projections of one input that need separate GEMMs because their quantization differs."""

    def forward(self, x: Tensor, norm: RMSNorm | None = None, gated: bool = False) -> Tensor:
        y = torch.cat([linear(x, norm) for linear in self], 1)
        return ops.silu_and_mul(y) if gated else y


@dataclass(frozen=True)
class LayerBuilder:
    """Creates this rank's shard of each layer, with the layer's quantization method."""

    config: ModelConfig  # with unsharded head counts
    tp_group: TensorParallelGroup
    checkpoint_methods: Mapping[str, QuantMethod]  # of the layers that are stored quantized
    on_load_method: QuantMethod | None  # of the layers that are stored in float

    def get_quant_method(self, name: str, skip_quantization: bool = False) -> QuantMethod:
        """`skip_quantization` exempts the layer from `on_load_method`."""
        if name in self.checkpoint_methods:
            return self.checkpoint_methods[name]
        if self.on_load_method is None or skip_quantization:
            return UnquantizedMethod()
        return self.on_load_method

    def create_norm(self, name: str, size: int | None = None, eps: float | None = None) -> RMSNorm:
        config = self.config
        return RMSNorm(name, size or config.hidden_size, config.dtype, eps or config.eps)

    def shard_projection(self, name: str, output_size: int, bias: bool = False) -> ProjectionShard:
        """Return a column-parallel projection: each rank computes a shard of the outputs."""
        return ProjectionShard(name, output_size, self.tp_group.get_shard_range(output_size), bias)

    def replicate_projection(
        self, name: str, output_size: int, bias: bool = False
    ) -> ProjectionShard:
        """Return a projection of which every rank computes all outputs."""
        return ProjectionShard(name, output_size, range(output_size), bias)

    def create_linear(
        self, input_size: int, *projections: ProjectionShard, skip_quantization: bool = False
    ) -> Linear:
        """Return one GEMM for `projections`, which must have equal quantization methods."""
        method = self.get_quant_method(projections[0].name, skip_quantization)
        return Linear(method, self.config.dtype, [projections], input_size)

    def create_merged_linear(
        self, input_size: int, projections: Sequence[ProjectionShard]
    ) -> Linear | MixedQuantLinear:
        """Return a layer that concatenates the outputs of `projections`, in the fewest GEMMs."""
        groups = itertools.groupby(projections, lambda shard: self.get_quant_method(shard.name))
        linears = [self.create_linear(input_size, *group) for _, group in groups]
        return linears[0] if len(linears) == 1 else MixedQuantLinear(linears)

    def create_row_parallel_linear(self, name: str, input_size: int, bias: bool = False) -> Linear:
        """Return a projection to the hidden size, whose result the caller sums over ranks."""
        return Linear(
            self.get_quant_method(name),
            self.config.dtype,
            [[self.replicate_projection(name, self.config.hidden_size, bias)]],
            input_size,
            local_columns=self.tp_group.get_shard_range(input_size),
            row_parallel_group=None if self.tp_group.group is None else self.tp_group,
        )


class MLP(nn.Module):
    """A SwiGLU MLP. `forward` has the sublayer signature that `PreNormBlock` describes."""

    def __init__(
        self, builder: LayerBuilder, name: str, intermediate_size: int, bias: bool = False
    ) -> None:
        super().__init__()
        gate = builder.shard_projection(f"{name}.gate_proj", intermediate_size, bias)
        up = builder.shard_projection(f"{name}.up_proj", intermediate_size, bias)
        self.gate_up = builder.create_merged_linear(builder.config.hidden_size, [gate, up])
        self.down = builder.create_row_parallel_linear(f"{name}.down_proj", intermediate_size, bias)

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self.down(self.gate_up(hidden, norm, gated=True), residual=residual)
