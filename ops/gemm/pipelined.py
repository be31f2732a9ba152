"""The dense GEMM that pipelines both operands through shared memory, with optional split-K."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.config import GemmConfig
from hotloop.ops.gemm.epilogue import (
    add_bias,
    apply_epilogue,
    apply_scales_and_bias,
    load_bias,
    load_channel_scales,
    load_residual,
)
from hotloop.ops.gemm.mainloop import accumulate_tile, prefetch_weight_tile
from hotloop.ops.gemm.weight_layout import create_weight_layout, get_channels, get_weight_rows
from hotloop.ops.launch import Launch
from hotloop.ops.overlap import await_inputs, launch_dependents_and_wait

_REDUCE_BLOCK_N = 512


@triton.jit
def _get_tile_indices(M, layout: tl.constexpr, config: tl.constexpr):
    """Return `tile_m`, `tile_n`, the index of `tile_m` in its group, and the split-K index.

    Consecutive programs multiply a group of row tiles by one weight tile, which they share in L2.
    """
    if config.group_m:
        GROUP_M: tl.constexpr = config.group_m
        GROUP_SIZE: tl.constexpr = GROUP_M * triton.cdiv(layout.n, layout.block_n)
        first_tile_m = tl.program_id(0) // GROUP_SIZE * GROUP_M
        program = tl.program_id(0) % GROUP_SIZE
        m_tile_count = tl.minimum(tl.cdiv(M, config.block_m) - first_tile_m, GROUP_M)
        tile_n = program // m_tile_count
        index_in_group = program % m_tile_count
        return first_tile_m + index_in_group, tile_n, index_in_group, tl.zeros((), tl.int32)
    else:
        m_tile_count = tl.cdiv(M, config.block_m)
        tile_n = tl.program_id(0) // m_tile_count
        tile_m = tl.program_id(0) % m_tile_count
        return tile_m, tile_n, tile_m, tl.program_id(1)


@triton.jit(do_not_specialize=["M"])
def _pipelined_gemm_kernel(
    out,
    x,
    x_stride,
    x_scales,
    M,
    weights,
    weight_scales,
    int_bias,
    biases,
    residual,
    residual_stride,
    layout: tl.constexpr,
    config: tl.constexpr,
    FORMAT: tl.constexpr,
    SETTLED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Program (i, j) sums tile i over segment j of K into `out[j]`. An int8 `x` is contiguous."""
    tile_m, tile_n, index_in_group, split_index = _get_tile_indices(M, layout, config)
    k_start = split_index * config.k_per_split
    channels = get_channels(tile_n, tl.arange(0, layout.padded_block_n), layout)
    weight_rows = get_weight_rows(weights, channels, layout)
    if SETTLED and PDL and config.launch_dependents_early:
        gdc_launch_dependents()
    if config.prefetch_k:
        is_first_wave = True
        if config.prefetch_program_count:
            program = split_index * tl.num_programs(0) + tl.program_id(0)
            is_first_wave = program < config.prefetch_program_count
        should_prefetch = (index_in_group == 0) & is_first_wave
        prefetch_weight_tile(weights, tile_n, k_start, should_prefetch, layout, config, FORMAT, PDL)
    rows = tile_m.to(tl.int64) * config.block_m + tl.arange(0, config.block_m)
    x_rows = x + rows * (layout.k if FORMAT.quantizes_input else x_stride)
    row_mask = rows < M
    await_inputs(PDL)

    if config.preload_epilogue:
        bias = load_bias(biases, channels, layout)
        residual_values = load_residual(residual, residual_stride, rows, row_mask, tile_n, layout)
    # The scales are loaded before the main loop, which hides their latency.
    row_scales = None if x_scales is None else tl.load(x_scales + rows, row_mask, 0.0)
    channel_scales = load_channel_scales(weight_scales, channels, None, FORMAT)
    accumulator = accumulate_tile(
        x_rows, row_mask, weight_rows, weight_scales, channels, k_start, layout, config, FORMAT
    )
    if not config.preload_epilogue:
        bias = load_bias(biases, channels, layout)
        residual_values = load_residual(residual, residual_stride, rows, row_mask, tile_n, layout)
    out += split_index.to(tl.int64) * M * layout.output_width
    y = apply_scales_and_bias(accumulator, row_scales, channel_scales, int_bias, bias, channels)
    apply_epilogue(out, y, residual_values, rows, row_mask, tile_n, layout)


@triton.jit(do_not_specialize=["M"])
def _reduce_split_k_kernel(
    out,
    partial_sums,
    M,
    biases,
    residual,
    residual_stride,
    layout: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
):
    """Sum `partial_sums` [SPLIT_K, M, N] in the order of the segments, and apply the epilogue."""
    N: tl.constexpr = layout.output_width
    TILES_PER_ROW: tl.constexpr = triton.cdiv(N, layout.block_n)
    tile_n = tl.program_id(0) % TILES_PER_ROW
    rows = (tl.program_id(0) // TILES_PER_ROW).to(tl.int64) + tl.arange(0, 1)
    offsets = tl.arange(0, layout.block_n)
    columns = tile_n * layout.block_n + offsets[None, :]
    launch_dependents_and_wait(PDL)
    row_mask = rows < M
    bias = load_bias(biases, get_channels(tile_n, offsets, layout), layout)
    residual_values = load_residual(residual, residual_stride, rows, row_mask, tile_n, layout)
    y = tl.zeros(columns.shape, tl.float32)
    for split_index in tl.static_range(SPLIT_K):
        pointers = partial_sums + ((rows[:, None] + split_index * M) * N + columns)
        y += tl.load(pointers, columns < N).to(tl.float32)
    apply_epilogue(out, add_bias(y, bias), residual_values, rows, row_mask, tile_n, layout)


def launch_pipelined_gemm(
    out: Tensor, x: Tensor, x_scales: Tensor | None, args: FusedLinearArgs, config: GemmConfig
) -> Iterator[Launch]:
    """`x` [M, K] has been through the prologue. With split-K, a second kernel has the epilogue."""
    m = len(x)
    layout = args.create_layout(config)
    if config.split_k > 1:
        gemm_out = out.new_empty(config.split_k, *out.shape, dtype=torch.float32)
        gemm_args = args._replace(biases=None, residual=None)
    else:
        gemm_out = out
        gemm_args = args
    tile_count = triton.cdiv(m, config.block_m) * triton.cdiv(layout.n, config.block_n)
    yield Launch(
        _pipelined_gemm_kernel,
        (tile_count, config.split_k),
        out=gemm_out,
        x=x,
        x_stride=None if args.weight_format.quantizes_input else x.stride(0),
        x_scales=x_scales,
        M=m,
        weights=tuple(args.weights),
        weight_scales=args.weight_scales,
        int_bias=args.int_bias,
        biases=gemm_args.biases,
        residual=gemm_args.residual,
        residual_stride=gemm_args.residual_stride,
        layout=layout,
        config=config,
        FORMAT=args.weight_format,
        SETTLED=args.settled,
        **config.get_launch_options(),
    )
    if config.split_k > 1:
        yield create_reduce_launch(out, gemm_out, args)


def create_reduce_launch(out: Tensor, partial_sums: Tensor, args: FusedLinearArgs) -> Launch:
    """Sum `partial_sums`, and add the biases and the residual. `out` may alias a partial sum."""
    m, output_width = out.shape
    layout = create_weight_layout(
        args.weights, args.weight_format, _REDUCE_BLOCK_N, gate_up_interleave=0
    )
    return Launch(
        _reduce_split_k_kernel,
        (m * triton.cdiv(output_width, _REDUCE_BLOCK_N),),
        out=out,
        partial_sums=partial_sums,
        M=m,
        biases=args.biases,
        residual=args.residual,
        residual_stride=args.residual_stride,
        layout=layout._replace(output_width=output_width),  # any gate has been applied
        SPLIT_K=len(partial_sums),
    )
