"""GEMMs with their fused prologues and epilogues. docs/gemm.md describes the kernels."""

from hotloop.ops.gemm.head_linear import head_linear
from hotloop.ops.gemm.int8_linear import int8_linear
from hotloop.ops.gemm.linear import fused_linear, linear
from hotloop.ops.gemm.quantize_int8 import quantize_int8

__all__ = ["fused_linear", "head_linear", "int8_linear", "linear", "quantize_int8"]
