"""The interfaces of a weight storage format and of a checkpoint format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor

from hotloop.quantization.weight_loader import WeightLoader

if TYPE_CHECKING:
    from hotloop.quantization.linear_weights import LinearWeights, ProjectionSlice


class InputNorm(Protocol):
    """The RMSNorm that precedes a GEMM, and that an op may fuse into it."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...
    def __call__(self, x: Tensor, /) -> Tensor: ...


def get_fusion_kwargs(norm: InputNorm | None) -> dict[str, Any]:
    """Return the keyword arguments that fuse `norm` into an op.

    `settled` holds for every model weight, because weights are written only between steps.
    """
    if norm is None:
        return dict(settled=True)
    return dict(norm_weight=norm.weight, eps=norm.eps, settled=True)


@dataclass(frozen=True)
class QuantMethod(ABC):
    """A weight storage format: its parameters, how they are loaded, and the ops that read them.

    A method is an immutable value, and all tensors belong to the `LinearWeights`. Projections of
    one input are merged into one GEMM if their methods are equal. The `apply_` methods are traced
    once for all layers, so they must not read `input_values` or projection names.
    """

    # The checkpoint's values of the tensors in `get_input_tensor_names`.
    input_values: tuple[float, ...] = field(default=(), kw_only=True)

    @abstractmethod
    def create_weights(self, layer: "LinearWeights") -> None:
        """Register this format's parameters on `layer`, on the default device."""

    @abstractmethod
    def create_weight_loaders(self, destination: "ProjectionSlice") -> dict[str, WeightLoader]:
        """Return the loaders of one projection's tensors, by name suffix such as "weight"."""

    def get_input_tensor_names(self) -> tuple[str, ...]:
        """Return the name suffixes of the scalars that quantize the input statically."""
        return ()

    def create_input_loaders(
        self, layer: "LinearWeights", matrix_index: int
    ) -> dict[str, WeightLoader]:
        """Return the loaders that the merged projections of one matrix share, by name suffix."""
        return {}

    def process_weights_after_loading(self, layer: "LinearWeights") -> None:  # noqa: B027
        """Recompute derived parameters in place, after the first load and after each update."""

    @abstractmethod
    def dequantize_weight(self, layer: "LinearWeights") -> Tensor:
        """Return the weight in `layer.dtype`."""

    @abstractmethod
    def apply_linear(
        self,
        layer: "LinearWeights",
        x: Tensor,
        norm: InputNorm | None,
        gated: bool,
        residual: Tensor | None,
        out_dtype: torch.dtype | None,
    ) -> Tensor:
        """Return `norm(x) @ weight.T + bias`, then `silu_and_mul` if `gated`, plus `residual`."""

    @abstractmethod
    def apply_experts(
        self,
        layer: "LinearWeights",
        x: Tensor,
        expert_ids: Tensor,
        norm: InputNorm | None,
        gated: bool,
    ) -> Tensor:
        """Return the grouped GEMM [T, top_k, N] that `ops.expert_linear` defines."""

    def apply_router(self, layer: "LinearWeights", x: Tensor, norm: InputNorm | None) -> Tensor:
        """Return fp32 router logits with the same bits in eager and compiled execution."""
        return self.apply_linear(
            layer, x, norm, gated=False, residual=None, out_dtype=torch.float32
        )


class QuantConfig(ABC):
    """A checkpoint format's quantization metadata, which assigns a `QuantMethod` to each layer."""

    # The `quantization` option that gives random weights the same storage format.
    on_load_name: ClassVar[str]

    @abstractmethod
    def get_quant_methods(self, tensor_dtypes: Mapping[str, str]) -> dict[str, QuantMethod]:
        """Return the method of each quantized layer, by layer name.

        `tensor_dtypes` maps each tensor name to its safetensors dtype, such as "I8".
        """
