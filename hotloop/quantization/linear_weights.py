"""The layout of a linear layer's weights: merged projections, experts and shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from hotloop.quantization.base import QuantMethod
from hotloop.quantization.weight_loader import WeightLoader, create_parameter, discard_tensor


class ProjectionShard(NamedTuple):
    """One projection of a checkpoint, and the output rows that this rank holds."""

    name: str
    output_size: int  # before sharding
    local_rows: range
    has_bias: bool = False


class RowParallelGroup(Protocol):
    """The ranks over which a row-parallel layer's input columns are sharded."""

    def all_reduce_max(self, x: Tensor) -> Tensor: ...


class LinearWeights(nn.Module):
    """The parameters of one GEMM: a logical weight [N, K], or [E, N, K] if `has_experts`.

    `projections` lists, for each matrix, the projections that are concatenated along N. This rank
    holds `local_columns` of the `input_size` columns. `quant_method` creates the parameters.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(
        self,
        quant_method: QuantMethod,
        dtype: torch.dtype,
        projections: Sequence[Sequence[ProjectionShard]],
        input_size: int,
        local_columns: range | None = None,
        row_parallel_group: RowParallelGroup | None = None,
        has_experts: bool = False,
    ) -> None:
        super().__init__()
        self.quant_method = quant_method
        self.dtype = dtype  # of the activations
        self.projections = projections
        self.input_size = input_size
        self.local_columns = range(input_size) if local_columns is None else local_columns
        self.row_parallel_group = row_parallel_group
        self.has_experts = has_experts
        self.has_bias = any(projection.has_bias for projection in projections[0])
        self.matrix_count = len(projections)
        row_count = sum(len(projection.local_rows) for projection in projections[0])
        # The shapes of a parameter with one value per output channel, and of the logical weight.
        self.channel_shape = (self.matrix_count, row_count) if has_experts else (row_count,)
        self.weight_shape = (*self.channel_shape, len(self.local_columns))
        quant_method.create_weights(self)

    def register_zeros(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, enabled: bool = True
    ) -> None:
        """Register a zero-filled parameter, or None if not `enabled`."""
        parameter = None
        if enabled:
            parameter = create_parameter(*shape, dtype=dtype)
            parameter.zero_()
        self.register_parameter(name, parameter)

    def select_matrix(self, parameter: Tensor, matrix_index: int) -> Tensor:
        """Return the view of `parameter` for one expert, or all of it in a dense layer."""
        return parameter[matrix_index] if self.has_experts else parameter

    def iterate_slices(self, matrix_index: int) -> Iterator["ProjectionSlice"]:
        row_offset = 0
        for projection in self.projections[matrix_index]:
            yield ProjectionSlice(self, projection, matrix_index, row_offset)
            row_offset += len(projection.local_rows)

    def create_weight_loaders(self) -> Iterator[tuple[str, WeightLoader]]:
        for matrix_index in range(self.matrix_count):
            input_loaders = self.quant_method.create_input_loaders(self, matrix_index)
            for destination in self.iterate_slices(matrix_index):
                loaders = self.quant_method.create_weight_loaders(destination) | input_loaders
                for suffix, loader in loaders.items():
                    yield f"{destination.projection.name}.{suffix}", loader

    def process_weights_after_loading(self) -> None:
        self.quant_method.process_weights_after_loading(self)


@dataclass(frozen=True)
class ProjectionSlice:
    """The rows of `layer`'s parameters that store one projection."""

    layer: LinearWeights
    projection: ProjectionShard
    matrix_index: int
    row_offset: int

    @property
    def checkpoint_shape(self) -> tuple[int, int]:
        """The projection's unsharded [N, K]."""
        return self.projection.output_size, self.layer.input_size

    def select_rows(self, parameter: Tensor) -> Tensor:
        """Return this projection's view of a parameter with a row per output channel."""
        matrix = self.layer.select_matrix(parameter, self.matrix_index)
        return matrix.narrow(0, self.row_offset, len(self.projection.local_rows))

    def shard_rows(self, tensor: Tensor) -> Tensor:
        """Return this rank's rows of a checkpoint tensor."""
        rows = self.projection.local_rows
        return tensor.narrow(0, rows.start, len(rows))

    def shard_columns(self, tensor: Tensor) -> Tensor:
        """Return this rank's columns of a checkpoint tensor."""
        columns = self.layer.local_columns
        return tensor.narrow(1, columns.start, len(columns))

    def write_weight(self, tensor: Tensor) -> None:
        """Copy this rank's shard of `tensor` [N, K] to `layer.weight`."""
        self.select_rows(self.layer.weight).copy_(self.shard_columns(self.shard_rows(tensor)))

    def create_channel_writer(self, parameter: Tensor) -> Callable[[Tensor], None]:
        """Return a function that writes one value per output channel, or one for all channels."""

        def write_channels(tensor: Tensor) -> None:
            values = tensor.flatten().expand(self.projection.output_size)
            self.select_rows(parameter).copy_(self.shard_rows(values))

        return write_channels

    def create_bias_writer(self, parameter: Tensor) -> Callable[[Tensor], None]:
        """Row-parallel results are summed over ranks, so only the first shard stores a bias."""
        if self.layer.local_columns.start > 0:
            return discard_tensor
        return self.create_channel_writer(parameter)

    def create_bias_loaders(self) -> dict[str, WeightLoader]:
        """Return the loader of `layer.bias`, if the projection has a bias."""
        if not self.projection.has_bias:
            return {}
        write = self.create_bias_writer(self.layer.bias)
        return dict(bias=WeightLoader((self.projection.output_size,), write, random_std=0.1))
