"""The input and the output of `select_gemm_config`."""

import enum
from typing import Any, NamedTuple

from hotloop.ops.gemm.weight_formats import FLOAT, WeightFormat


class GemmProblem(NamedTuple):
    """`x` [m, k] times the transpose of a weight [n, k], or of `top_k` experts' for each row."""

    m: int
    n: int
    k: int
    weight_format: WeightFormat = FLOAT
    operand_size: int = 2  # bytes per element of the operands, after decoding and quantization
    has_norm: bool = False
    gated: bool = False
    is_aligned: bool = True  # Triton can prove that all rows of both operands allow 16-byte loads
    is_contiguous: bool = True  # there is one contiguous weight, with rows of whole 4-byte words
    expert_count: int = 0  # 0 for a dense layer
    top_k: int = 1


class Regime(enum.StrEnum):
    """The kernel that computes a GEMM."""

    GEMV = enum.auto()
    REGISTER_RESIDENT = enum.auto()
    PIPELINED = enum.auto()
    GROUPED = enum.auto()
    PER_HEAD = enum.auto()
    CUBLAS = enum.auto()


class GemmConfig(NamedTuple):
    """A kernel and its compile-time parameters. Each kernel ignores the others' fields."""

    regime: Regime
    block_m: int = 1
    block_n: int = 0  # channels per tile: with a gate, gate and up channels together
    block_k: int = 0
    num_warps: int = 4
    num_stages: int = 3
    max_registers: int | None = None
    gate_up_interleave: int = 0  # see `WeightLayout`

    # GEMV
    tiles_per_program: int = 1

    # PIPELINED and GROUPED
    k_per_split: int = 0  # K itself, or a multiple of `block_k`
    prefetch_k: int = 0  # elements of each weight row to prefetch to L2 before the PDL wait
    prefetch_program_count: int = 0  # only so many of the first programs prefetch; 0: no limit

    # PIPELINED
    split_k: int = 1  # must be 1 with a gate, with `int_bias` or with `group_m`
    group_m: int = 0  # row tiles per group of the L2 swizzle; 0: all row tiles are one group
    launch_dependents_early: bool = False  # if the weights are settled, before the PDL wait
    preload_epilogue: bool = False  # load the bias and the residual before the main loop

    # GROUPED
    scan_size: int = 0  # ids that each program scans for its expert; 0: a kernel sorts them first

    def get_launch_options(self) -> dict[str, Any]:
        return dict(
            num_warps=self.num_warps, num_stages=self.num_stages, maxnreg=self.max_registers
        )
