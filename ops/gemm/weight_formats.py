"""Storage formats of weights. Every GEMM kernel takes one as its constexpr `FORMAT`."""

from typing import Any, Self

import triton
import triton.language as tl


@triton.jit
def decode_identity(
    stored, weight_scales, channels, k_start, layout: tl.constexpr, dtype: tl.constexpr
):
    return stored


class WeightFormat(str):
    """How a weight [N, K] is stored, and how its tiles become operands of the multiplication.

    `decode(stored, weight_scales, channels, k_start, layout, dtype)` is a Triton function. It
    converts `stored` [R, C // pack_factor] to weights [R, C] of `dtype`, and runs after the PDL
    wait. Element (r, c) belongs to channel `channels[r, 0]` and to index `k_start + c` of K. C is a
    power of two, at least 32 if K is. `k_start`, a scalar or [R, 1], is a multiple of C. Channels
    are always valid, and are numbered across stacked weights and across experts. Indices may exceed
    `layout.k`: `stored` is zero there, and the result must be finite. `weight_scales` is the
    format's own tuple of tensors.

    The value is the format's unique name. It is a `str` because Triton serializes constexprs as
    JSON whenever any library has installed a JIT hook.
    """

    decode: Any
    # Consecutive weights along K in one stored element: a power of two, at most 8, that divides K.
    pack_factor: int
    # Whether `weight_scales[0]` holds an fp32 scale per channel, which the epilogue applies.
    has_channel_scales: bool
    # Whether `x` is quantized to int8. The weights must then be plain int8 with channel scales.
    quantizes_input: bool

    def __new__(
        cls,
        name: str,
        decode: Any = decode_identity,
        pack_factor: int = 1,
        has_channel_scales: bool = False,
        quantizes_input: bool = False,
    ) -> Self:
        self = super().__new__(cls, name)
        self.decode = decode
        self.pack_factor = pack_factor
        self.has_channel_scales = has_channel_scales
        self.quantizes_input = quantizes_input
        return self

    @property
    def cache_key(self) -> str:
        """Triton's disk cache identifies a constexpr by this, so an edited format recompiles."""
        return f"{self}-{vars(self)}-{self.decode.cache_key}"


FLOAT = WeightFormat("float")
INT8 = WeightFormat("int8", has_channel_scales=True, quantizes_input=True)
