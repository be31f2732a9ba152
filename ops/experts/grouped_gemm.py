"""The grouped GEMM: a program multiplies a block of one expert's rows by a tile of its weight."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hotloop.ops.experts.sort_by_expert import (
    count_assignments,
    create_sort_launch,
    find_assignment_ids,
    load_expert_ids,
)
from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.config import Regime
from hotloop.ops.gemm.dispatch import launch_prologue
from hotloop.ops.gemm.epilogue import apply_epilogue, apply_scales_and_bias, load_channel_scales
from hotloop.ops.gemm.gemv import create_gemv_launch
from hotloop.ops.gemm.heuristics import select_gemm_config
from hotloop.ops.gemm.mainloop import accumulate_tile, prefetch_weight_tile
from hotloop.ops.gemm.weight_layout import get_channels
from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, DeviceProperties, Launch, LaunchCommand
from hotloop.ops.overlap import await_inputs


@triton.jit(do_not_specialize=["assignment_count"])
def _grouped_gemm_kernel(
    out,
    x,
    x_strides,
    x_scales,
    x_scale_strides,
    ids,
    sorted_assignment_ids,
    assignment_count,
    expert_count,
    weight,
    weight_scales,
    int_bias,
    layout: tl.constexpr,
    config: tl.constexpr,
    FORMAT: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes one block of `sorted_assignment_ids`, or if None all blocks of one expert."""
    BLOCK_M: tl.constexpr = config.block_m
    BLOCK_N: tl.constexpr = layout.padded_block_n
    N_TILE_COUNT: tl.constexpr = triton.cdiv(layout.n, layout.block_n)
    block = tl.program_id(0) // N_TILE_COUNT
    tile_n = tl.program_id(0) % N_TILE_COUNT
    channels = get_channels(tile_n, tl.arange(0, BLOCK_N), layout)
    if sorted_assignment_ids is None and PDL and config.prefetch_k:  # noqa: SIM102 (constexprs)
        if (tl.program_id(0) < config.prefetch_program_count) & (block < expert_count):
            # Routing has usually finished by now. If not, stale ids only misdirect the prefetch.
            offsets = tl.arange(0, config.scan_size)
            speculated_ids = tl.load(ids + offsets, offsets < assignment_count, -1, volatile=True)
            is_selected = tl.max(speculated_ids == block) > 0
            expert_weight = weight + block.to(tl.int64) * layout.n * layout.stored_k
            prefetch_weight_tile(
                (expert_weight,), tile_n, 0, is_selected, layout, config, FORMAT, PDL
            )
    await_inputs(PDL)

    if sorted_assignment_ids is None:
        expert = tl.where(block < expert_count, block, -1)
        prefix_counts, row_count = count_assignments(
            expert, ids, assignment_count, expert_count, config.scan_size
        )
    else:
        first_id = tl.load(sorted_assignment_ids + block * BLOCK_M)
        expert = load_expert_ids(ids, tl.maximum(first_id, 0), assignment_count, expert_count)[0]
        row_count = (first_id >= 0).to(tl.int32)  # one iteration, or none for an empty block
    for first_rank in range(0, row_count, BLOCK_M):
        if sorted_assignment_ids is None:
            rows = find_assignment_ids(first_rank, prefix_counts, row_count, BLOCK_M)
        else:
            rows = tl.load(sorted_assignment_ids + block * BLOCK_M + tl.arange(0, BLOCK_M))
        rows = rows.to(tl.int64)
        row_mask = rows >= 0
        tokens = rows // TOP_K
        top_k_indices = rows % TOP_K
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if expert >= 0:
            x_rows = x + tokens * x_strides[0] + top_k_indices * x_strides[1]
            expert_channels = expert.to(tl.int64) * layout.n + channels
            # The scales are loaded before the main loop, which hides their latency.
            row_scales = None
            if x_scales is not None:
                pointers = x_scales + tokens * x_scale_strides[0]
                pointers += top_k_indices * x_scale_strides[1]
                row_scales = tl.load(pointers, row_mask, 0.0)
            channel_scales = load_channel_scales(weight_scales, expert_channels, None, FORMAT)
            weight_rows = weight + expert_channels * layout.stored_k
            accumulator = accumulate_tile(
                x_rows,
                row_mask,
                weight_rows,
                weight_scales,
                expert_channels,
                k_start=0,
                layout=layout,
                config=config,
                FORMAT=FORMAT,
            )
            y = apply_scales_and_bias(
                accumulator, row_scales, channel_scales, int_bias, None, expert_channels
            )
        apply_epilogue(out, y, None, rows, row_mask, tile_n, layout)


def expand_to_assignments(x: Tensor, ids: Tensor) -> Tensor:
    """View `x` [T, K] or [T, top_k, K] as [T, top_k, K]."""
    return (x[:, None] if x.dim() == 2 else x).expand(*ids.shape, -1)


def launch_expert_gemm(
    gpu: DeviceProperties, out: Tensor, x: Tensor, ids: Tensor, args: FusedLinearArgs
) -> Iterator[LaunchCommand]:
    """`launch_gemm` for one contiguous weight [E, N, K], without biases or a residual."""
    if not out.numel():
        return
    problem = args.create_problem(x, top_k=ids.shape[1])
    config = select_gemm_config(gpu, problem)
    if config.regime is Regime.GEMV:
        yield create_gemv_launch(out, expand_to_assignments(x, ids), args, config, ids)
        return
    if config.scan_size:
        sorted_assignment_ids = None
        block_count = problem.expert_count + 1  # the last one stores zeros for negative ids
    else:
        sorted_assignment_ids, sort_launch = create_sort_launch(
            ids, problem.expert_count, config.block_m
        )
        block_count = len(sorted_assignment_ids)
        yield sort_launch
    if args.quantization.scale is None:
        x, x_scales = yield from launch_prologue(gpu, x, args)
    else:  # each expert has its own static scale, so each assignment is quantized separately
        x, x_scales = yield from launch_prologue(gpu, expand_to_assignments(x, ids), args, ids)
    x = expand_to_assignments(x, ids)
    if x_scales is not None:
        x_scales = x_scales.view(len(ids), -1).expand(ids.shape)
    yield Launch(
        _grouped_gemm_kernel,
        (block_count * triton.cdiv(problem.n, config.block_n),),
        out=out,
        x=x,
        x_strides=x.stride()[:2],
        x_scales=x_scales,
        x_scale_strides=None if x_scales is None else x_scales.stride(),
        ids=ids,
        sorted_assignment_ids=sorted_assignment_ids,
        assignment_count=ids.numel(),
        expert_count=problem.expert_count,
        weight=args.weights[0],
        weight_scales=args.weight_scales,
        int_bias=args.int_bias,
        layout=args.create_layout(config),
        config=config,
        FORMAT=args.weight_format,
        TOP_K=problem.top_k,
        **config.get_launch_options(),
        **(DEVICE_ASSERT_OPTIONS if config.scan_size else {}),
    )
