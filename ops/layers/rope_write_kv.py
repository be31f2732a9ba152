"""QK-norm, RoPE and the KV write in one launch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from hotloop.fake_impls import layers as fake
from hotloop.fake_impls.kv_cache_layouts import get_layer_caches
from hotloop.ops.kv_cache.addressing import (
    check_slot,
    get_scale_stride,
    get_slot_offset,
    load_scale,
    view_for_kernel,
)
from hotloop.ops.kv_cache.quantize import count_saturated, store_quantized
from hotloop.ops.kv_cache.write import run_write_kv_reference
from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, DeviceProperties, Launch
from hotloop.ops.layers import norm, rotary_sample_inputs
from hotloop.ops.layers.norm import apply_rms_norm, compute_squares
from hotloop.ops.layers.rotary import (
    apply_rotation,
    check_position,
    compute_rope,
    get_rotary_pair_index,
    load_cos_sin,
)
from hotloop.ops.overlap import await_inputs, prefetch
from hotloop.ops.registry import define

_PREFETCH_LANES = tl.constexpr(128)
_FLOATS_PER_CACHE_LINE = tl.constexpr(32)


def run_rope_write_kv_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    layer: int | None,
    saturated: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    interleaved: bool,
) -> Tensor:
    q = q if q_weight is None else norm.compute_rms_norm(q, q_weight, eps)
    k = k if k_weight is None else norm.compute_rms_norm(k, k_weight, eps)
    q, k = compute_rope(q, k, positions, cos_sin, interleaved)
    run_write_kv_reference(k, v, k_cache, v_cache, slots, k_scale, v_scale, layer, saturated)
    return q


class _RotaryLookup(NamedTuple):
    cos_sin: Any
    cos_sin_stride: Any
    position_count: Any
    position: Any
    speculative_position: Any  # loaded before the PDL wait


@triton.jit
def _normalize_and_rotate(rows, columns, mask, norm_weight, eps, lookup, HEAD_SIZE, INTERLEAVED):
    """Return the heads at `rows`, normalized and rotated.

    With a correct speculative position, no load depends on another.
    """
    pair_columns = get_rotary_pair_index(columns, HEAD_SIZE, INTERLEAVED)
    x = tl.load(rows + columns, mask, 0.0)
    pair_x = tl.load(rows + pair_columns, mask)
    if norm_weight is not None:
        weight = tl.load(norm_weight + columns, columns < HEAD_SIZE)
        pair_weight = tl.load(norm_weight + pair_columns, columns < HEAD_SIZE)
    cos_sin, stride, position_count, position, speculative_position = lookup
    cos, sin = load_cos_sin(
        cos_sin, stride, position_count, speculative_position, columns, HEAD_SIZE, INTERLEAVED
    )
    if position != speculative_position:
        cos, sin = load_cos_sin(
            cos_sin, stride, position_count, position, columns, HEAD_SIZE, INTERLEAVED
        )
    if norm_weight is not None:
        mean_square = tl.sum(compute_squares(x), 1, keep_dims=True) / HEAD_SIZE
        x = apply_rms_norm(x, mean_square, weight, eps)
        pair_x = apply_rms_norm(pair_x, mean_square, pair_weight, eps)
    return apply_rotation(x, pair_x, cos, sin)


@triton.jit
def _store_heads(cache, strides, slot, heads, columns, x, scale, mask, PAGE_SIZE: tl.constexpr):
    """Store `x`, and return 1 for each value that saturated."""
    cache += get_slot_offset(slot, strides, PAGE_SIZE) + heads * strides[2] + columns * strides[3]
    if scale is not None:
        x = tl.where(mask, x.to(tl.float32), 1.0)  # the division has a slow path for zeros
    return store_quantized(cache, x, scale, mask).to(tl.int32)


@triton.jit(
    do_not_specialize=["position_count", "slot_count"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def _rope_write_kv_kernel(
    out,
    q,
    k,
    v,
    k_cache,
    v_cache,
    q_strides,
    k_strides,
    v_strides,
    k_cache_strides,
    v_cache_strides,
    positions,
    positions_stride,
    cos_sin,
    cos_sin_stride,
    position_count,
    slots,
    slots_stride,
    slot_count,
    k_scale,
    k_scale_stride,
    v_scale,
    v_scale_stride,
    saturated,
    q_weight,
    k_weight,
    eps,
    PAGE_SIZE: tl.constexpr,
    Q_HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program processes `BLOCK_H` heads of one token. K's and V's programs precede Q's."""
    if PDL:
        gdc_launch_dependents()  # attention can then prefetch its first tiles
    KV_PROGRAM_COUNT: tl.constexpr = (KV_HEAD_COUNT + BLOCK_H - 1) // BLOCK_H
    token_index = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    columns = tl.broadcast_to(tl.arange(0, BLOCK_D)[None, :], BLOCK_H, BLOCK_D)
    positions += token_index * positions_stride
    speculative_position = tl.load(positions, volatile=True)
    # L2 serializes the prefetches of one line, so only one thread requests each line.
    line_offsets = tl.arange(0, _PREFETCH_LANES) * _FLOATS_PER_CACHE_LINE
    line_mask = (line_offsets < HEAD_SIZE) & (tl.program_id(1) == 0)
    prefetch(
        cos_sin + speculative_position.to(tl.int64) * cos_sin_stride + line_offsets,
        PDL,
        line_mask & (speculative_position >= 0) & (speculative_position < position_count),
    )
    if q_weight is not None:
        prefetch(q_weight + line_offsets, PDL, line_mask & (token_index == 0))
    if k_weight is not None:
        prefetch(k_weight + line_offsets, PDL, line_mask & (token_index == 0))
    await_inputs(PDL)

    position = tl.load(positions)
    lookup = _RotaryLookup(cos_sin, cos_sin_stride, position_count, position, speculative_position)
    if tl.program_id(1) < KV_PROGRAM_COUNT:
        head_mask = heads < KV_HEAD_COUNT
        mask = head_mask & (columns < HEAD_SIZE)
        slot = tl.load(slots + token_index * slots_stride).to(tl.int64)
        values = tl.load(v + token_index * v_strides[0] + heads * v_strides[1] + columns, mask)
        k_scale_value = (
            None if k_scale is None else load_scale(k_scale, k_scale_stride, heads, head_mask)
        )
        v_scale_value = (
            None if v_scale is None else load_scale(v_scale, v_scale_stride, heads, head_mask)
        )
        rows = k + token_index * k_strides[0] + heads * k_strides[1]
        keys = _normalize_and_rotate(
            rows, columns, mask, k_weight, eps, lookup, HEAD_SIZE, INTERLEAVED
        )
        mask &= check_slot(slot, slot_count)
        saturated_counts = _store_heads(
            k_cache, k_cache_strides, slot, heads, columns, keys, k_scale_value, mask, PAGE_SIZE
        )
        saturated_counts += _store_heads(
            v_cache, v_cache_strides, slot, heads, columns, values, v_scale_value, mask, PAGE_SIZE
        )
        count_saturated(saturated, saturated_counts)
    else:
        heads -= KV_PROGRAM_COUNT * BLOCK_H
        mask = (heads < Q_HEAD_COUNT) & (columns < HEAD_SIZE)
        rows = q + token_index * q_strides[0] + heads * q_strides[1]
        queries = _normalize_and_rotate(
            rows, columns, mask, q_weight, eps, lookup, HEAD_SIZE, INTERLEAVED
        )
        tl.store(out + (token_index * Q_HEAD_COUNT + heads) * HEAD_SIZE + columns, queries, mask)
    check_position(position, position_count)


def launch_rope_write_kv(
    gpu: DeviceProperties,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    layer: int | None,
    saturated: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    interleaved: bool,
) -> Iterator[Launch]:
    k_cache, v_cache = get_layer_caches(k_cache, v_cache, layer)
    assert v_cache is not None  # the fake has checked it against `v`
    k_cache = view_for_kernel(k_cache, gpu)
    v_cache = view_for_kernel(v_cache, gpu)
    token_count, q_head_count, head_size = q.shape
    page_count, page_size, kv_head_count, _ = k_cache.shape
    is_small_batch = token_count <= 16
    elements_per_program = gpu.choose(512 if is_small_batch else 2048, 128, 1024)
    elements_per_warp = 128 if is_small_batch else 256
    block_d = triton.next_power_of_2(head_size)
    max_block_h = 2 * triton.next_power_of_2(kv_head_count)
    block_h = max(min(elements_per_program // block_d, max_block_h), 1)
    yield Launch(
        _rope_write_kv_kernel,
        (token_count, triton.cdiv(kv_head_count, block_h) + triton.cdiv(q_head_count, block_h)),
        out=out,
        q=q,
        k=k,
        v=v,
        k_cache=k_cache,
        v_cache=v_cache,
        q_strides=q.stride(),
        k_strides=k.stride(),
        v_strides=v.stride(),
        k_cache_strides=k_cache.stride(),
        v_cache_strides=v_cache.stride(),
        positions=positions,
        positions_stride=positions.stride(0),
        cos_sin=cos_sin,
        cos_sin_stride=cos_sin.stride(0),
        position_count=len(cos_sin),
        slots=slots,
        slots_stride=slots.stride(0),
        slot_count=page_count * page_size,
        k_scale=k_scale,
        k_scale_stride=get_scale_stride(k_scale),
        v_scale=v_scale,
        v_scale_stride=get_scale_stride(v_scale),
        saturated=saturated,
        q_weight=q_weight,
        k_weight=k_weight,
        eps=eps,
        PAGE_SIZE=page_size,
        Q_HEAD_COUNT=q_head_count,
        KV_HEAD_COUNT=kv_head_count,
        HEAD_SIZE=head_size,
        INTERLEAVED=interleaved,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        num_warps=min(max(block_h * block_d // elements_per_warp, 1), 4),
        **DEVICE_ASSERT_OPTIONS,
    )


rope_write_kv = define(
    fake.rope_write_kv,
    reference=run_rope_write_kv_reference,
    launch=launch_rope_write_kv,
    inputs=rotary_sample_inputs.create_rope_write_inputs,
    samples=rotary_sample_inputs.ROPE_WRITE_SAMPLES,
    benchmarks=rotary_sample_inputs.ROPE_WRITE_BENCHMARKS,
    mutates=("k_cache", "v_cache", "saturated"),
    traffic=rotary_sample_inputs.count_rope_write_bytes,
)
