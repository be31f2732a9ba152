"""Invariants of the selected configs, on every supported GPU."""

import itertools

import pytest
import torch
from triton import next_power_of_2

from compile_tests.offline import GPUS
from hotloop.ops.gemm.config import GemmProblem, Regime
from hotloop.ops.gemm.heuristics import select_gemm_config, select_per_head_config
from hotloop.ops.gemm.weight_formats import FLOAT, INT8
from hotloop.ops.gemm.weight_layout import create_weight_layout

WEIGHT_SHAPES = [(64, 16), (1024, 3072), (6144, 4096), (151936, 1024), (8192, 28672)]
ROW_COUNTS = [1, 16, 32, 64, 128, 256, 4096]
PROBLEMS = [
    GemmProblem(m, n, k, weight_format, operand_size, gated=gated, expert_count=expert_count)
    for m, (n, k), (weight_format, operand_size), gated, expert_count in itertools.product(
        ROW_COUNTS, WEIGHT_SHAPES, [(FLOAT, 2), (FLOAT, 4), (INT8, 1)], [False, True], [0, 8]
    )
]


def count_stage_bytes(problem, config):
    operand_rows = config.block_m + next_power_of_2(config.block_n)
    return operand_rows * config.block_k * problem.operand_size


@pytest.mark.parametrize("capability", GPUS, ids="sm_{}".format)
def test_pipelines_fit_in_shared_memory_and_cover_k(capability):
    gpu = GPUS[capability]
    regimes = set()
    for problem in PROBLEMS:
        config = select_gemm_config(gpu, problem)
        regimes.add(config.regime)
        if config.regime in (Regime.PIPELINED, Regime.GROUPED):
            assert config.num_stages >= 2, problem
            assert config.num_stages * count_stage_bytes(problem, config) <= gpu.shared_memory
            assert 0 <= config.split_k * config.k_per_split - problem.k < config.k_per_split
            if problem.gated or problem.weight_format == INT8 or config.group_m:
                assert config.split_k == 1, problem
    assert regimes == set(Regime) - {Regime.PER_HEAD}


@pytest.mark.parametrize("operand_size", [2, 4])
def test_per_head_tiles_fit_in_the_smallest_shared_memory(operand_size):
    shared_memory = min(gpu.shared_memory for gpu in GPUS.values())
    for m, k in itertools.product([1, 64], [1, 64, 128, 256, 512]):
        problem = GemmProblem(m, 512, k, operand_size=operand_size)
        assert count_stage_bytes(problem, select_per_head_config(problem)) <= shared_memory


@pytest.mark.parametrize(
    ("offset", "row_stride", "expected"), [(0, 64, 16), (1, 64, 2), (4, 64, 8), (0, 66, 4)]
)
def test_row_alignment_holds_for_every_stacked_weight(offset, row_stride, expected):
    aligned = torch.empty(4, 64, dtype=torch.bfloat16)
    other = aligned.new_empty(512).as_strided((4, 64), (row_stride, 1), offset)
    layout = create_weight_layout([aligned, other], FLOAT, block_n=16, gate_up_interleave=0)
    assert layout.row_alignment == expected
