"""The launches of one attention call: prefill, split-KV decode, and the reduction of the splits."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from hotloop.ops.attention.arguments import AttentionArgs
from hotloop.ops.attention.config import AttentionConfig, create_cache_layout
from hotloop.ops.attention.decode import TOKENS_PER_SPLIT, decode_attention_kernel
from hotloop.ops.attention.heuristics import (
    TileConfig,
    fit_shared_memory,
    select_decode_tile,
    select_prefill_tile,
)
from hotloop.ops.attention.prefill import prefill_attention_kernel
from hotloop.ops.attention.split_reduction import reduce_splits_kernel
from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, DeviceProperties, Launch

# The workspace holds this many splits in all, or this many per sequence if that is more.
_WORKSPACE_SPLITS = 1024
_WORKSPACE_SPLITS_PER_SEQUENCE = 16
_MAX_GRID_Y = 65535
_BYTES_PER_WARP_COPY = 32 * 16


def _get_metadata_keywords(args: AttentionArgs) -> dict[str, Any]:
    return dict(
        block_table=args.block_table,
        seq_lens=args.seq_lens,
        query_starts=args.query_starts,
        block_table_stride=args.block_table.stride(0),
        q_row_count=len(args.q),
        max_seq_len=args.max_seq_len,
        page_count=len(args.k_cache),
    )


def _configure_kernel(
    gpu: DeviceProperties, args: AttentionArgs, is_decode: bool
) -> tuple[TileConfig, dict[str, Any]]:
    """Return the tile, and the keywords that the prefill and the decode kernel have in common."""
    q = args.q
    _, q_head_count, head_size = q.shape
    kv_head_count = args.k_cache.shape[2]
    # Packed loads make a latent kernel faster per token, but slower to start.
    allow_packing = is_decode and (args.batch_size > 4 or not args.is_latent)
    k_view, k_layout = create_cache_layout(
        gpu, q, args.k_cache, args.k_scale, (args.value_size, head_size), allow_packing
    )
    if args.v_cache is None:
        v_view, v_layout = create_cache_layout(
            gpu, q, args.k_cache, args.v_scale, (args.value_size,), k_layout.is_packed
        )
    else:
        v_view, v_layout = create_cache_layout(
            gpu, q, args.v_cache, args.v_scale, (args.value_size,), allow_packing
        )

    select_tile = select_decode_tile if is_decode else select_prefill_tile
    loaded_layouts = (k_layout,) if args.is_latent else (k_layout, v_layout)
    tile = fit_shared_memory(gpu, select_tile(gpu, q, args.k_cache), loaded_layouts)
    tile_bytes = tile.block_n * k_layout.load_ranges[0].block_size * k_view.itemsize
    rows_per_thread = max(tile_bytes // (_BYTES_PER_WARP_COPY * tile.num_warps), 1)
    config = AttentionConfig(
        kv_head_count=kv_head_count,
        group_size=q_head_count // kv_head_count,
        value_size=args.value_size,
        page_size=args.page_size,
        block_m=tile.block_m,
        block_n=tile.block_n,
        segment_size=math.gcd(args.page_size, rows_per_thread, tile.block_n),
        is_decode=is_decode,
        window=args.window,
        k_layout=k_layout,
        v_layout=v_layout,
        is_latent=args.is_latent,
        table_entry_stride=args.block_table.stride(1),
        seq_lens_stride=args.seq_lens.stride(0),
        query_starts_stride=None if args.query_starts is None else args.query_starts.stride(0),
    )
    return tile, dict(
        q=q,
        k_cache=k_view,
        v_cache=v_view,
        k_scale=args.k_scale,
        v_scale=args.v_scale,
        softmax_scale=head_size**-0.5 if args.scale is None else args.scale,
        q_strides=q.stride()[:2],
        **_get_metadata_keywords(args),
        batch_size=args.batch_size,
        config=config,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=tile.max_registers,
    )


def _create_prefill_launch(gpu: DeviceProperties, out: Tensor, args: AttentionArgs) -> Launch:
    tile, keywords = _configure_kernel(gpu, args, is_decode=False)
    config = keywords["config"]
    full_tile_count = triton.cdiv(len(args.q) * config.group_size, tile.block_m)
    partial_tile_count = min(args.batch_size, 2 * gpu.sm_count // config.kv_head_count)
    grid = config.kv_head_count, min(full_tile_count + partial_tile_count, _MAX_GRID_Y)
    return Launch(prefill_attention_kernel, grid, out=out, **keywords)


def _select_reduction_tile(args: AttentionArgs, min_splits: int) -> tuple[int, int]:
    """Return the number of splits per iteration, and of output columns per program."""
    if args.is_latent and min_splits <= 2:
        return 2, 1024  # with fewer columns, so wide an output takes several waves of programs
    if min_splits > 4 or args.batch_size <= 16:
        return 16, 128
    return 4, 512


def _launch_decode(gpu: DeviceProperties, out: Tensor, args: AttentionArgs) -> Iterator[Launch]:
    tile, keywords = _configure_kernel(gpu, args, is_decode=True)
    config = keywords["config"]
    batch_size = args.batch_size
    q_head_count = args.q.shape[1]
    programs_per_split = config.kv_head_count * triton.cdiv(config.group_size, tile.block_m)
    wave_size = tile.programs_per_sm * gpu.sm_count

    # Every sequence gets `min_splits`, which occupies all SMs, and a long one up to `max_splits`.
    max_tile_count = max(triton.cdiv(args.max_seq_len, tile.block_n), 1)
    min_splits = min(max(wave_size // max(batch_size * programs_per_split, 1), 1), max_tile_count)
    workspace_limit = max(_WORKSPACE_SPLITS // max(batch_size, 1), _WORKSPACE_SPLITS_PER_SEQUENCE)
    length_limit = triton.cdiv(args.max_seq_len, TOKENS_PER_SPLIT.value)
    max_splits = max(min_splits, min(workspace_limit, length_limit))
    # Idle overflow programs delay the kernel's end most when an SM runs them one at a time.
    overflow_wave_count = min(tile.programs_per_sm, 2)
    overflow_count = min(
        batch_size * (max_splits - min_splits),
        triton.cdiv(overflow_wave_count * wave_size, programs_per_split),
    )
    partial_lse = args.q.new_empty(batch_size, max_splits, q_head_count, dtype=torch.float32)
    workspace = dict(
        partial_out=partial_lse.new_empty(*partial_lse.shape, args.value_size),
        partial_lse=partial_lse,
        min_splits=min_splits,
        max_splits=max_splits,
    )
    yield Launch(
        decode_attention_kernel,
        ((batch_size * min_splits + overflow_count) * programs_per_split,),
        out=out,
        first_wave_size=wave_size,
        **workspace,
        **keywords,
    )

    block_splits, block_columns = _select_reduction_tile(args, min_splits)
    yield Launch(
        reduce_splits_kernel,
        (batch_size, 1 + triton.cdiv(q_head_count * args.value_size, block_columns)),
        out=out,
        **_get_metadata_keywords(args),
        **workspace,
        config=config,
        BLOCK_SPLITS=block_splits,
        BLOCK_COLUMNS=block_columns,
        num_stages=1,
        **DEVICE_ASSERT_OPTIONS,
    )


def launch_attention(gpu: DeviceProperties, out: Tensor, args: AttentionArgs) -> Iterator[Launch]:
    if not out.numel():
        return
    if args.query_starts is not None:
        yield _create_prefill_launch(gpu, out, args)
    yield from _launch_decode(gpu, out, args)
