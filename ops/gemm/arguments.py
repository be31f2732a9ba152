"""The weights of a GEMM and the layers that are fused into it, as launchers pass them on."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hotloop.ops.gemm.config import GemmConfig, GemmProblem
from hotloop.ops.gemm.int8_math import InputQuantization
from hotloop.ops.gemm.weight_formats import FLOAT, WeightFormat
from hotloop.ops.gemm.weight_layout import WeightLayout, create_weight_layout


class FusedLinearArgs(NamedTuple):
    """`weights` are matrices [N_i, K] that are stacked along N, or one tensor [E, N, K]."""

    weights: Sequence[Tensor]
    weight_format: WeightFormat = FLOAT
    weight_scales: tuple[Tensor, ...] | None = None  # `weight_format` defines their meaning
    settled: bool = False

    # The prologue, in the order of application.
    norm_weight: Tensor | None = None
    eps: float = 0.0
    quantization: InputQuantization = InputQuantization()

    # The epilogue, in the order of application.
    int_bias: Tensor | None = None
    biases: tuple[Tensor, ...] | None = None  # one per weight
    gated: bool = False
    residual: Tensor | None = None

    @property
    def output_sizes(self) -> list[int]:
        return [weight.shape[-2] for weight in self.weights]

    @property
    def residual_stride(self) -> int | None:
        return None if self.residual is None else self.residual.stride(0)

    def create_problem(self, x: Tensor, top_k: int = 1) -> GemmProblem:
        weight = self.weights[0]
        has_word_rows = weight.shape[-1] * weight.itemsize % 4 == 0 and weight.data_ptr() % 4 == 0
        return GemmProblem(
            m=len(x),
            n=sum(self.output_sizes),
            k=x.shape[-1],
            weight_format=self.weight_format,
            operand_size=1 if self.weight_format.quantizes_input else x.itemsize,
            has_norm=self.norm_weight is not None,
            gated=self.gated,
            is_aligned=all(map(_is_aligned, (x, *self.weights))),
            is_contiguous=len(self.weights) == 1 and weight.is_contiguous() and has_word_rows,
            expert_count=len(weight) if weight.dim() == 3 else 0,
            top_k=top_k,
        )

    def create_layout(self, config: GemmConfig) -> WeightLayout:
        return create_weight_layout(
            self.weights, self.weight_format, config.block_n, config.gate_up_interleave
        )


def _is_aligned(matrix: Tensor) -> bool:
    """Triton specializes addresses and integer arguments only on their divisibility by 16."""
    return all(
        value % 16 == 0 for value in (matrix.data_ptr(), matrix.stride(-2), matrix.shape[-1])
    )
