"""MLA's latent norm, RoPE, cache write and query absorption in one launch."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from hotloop.fake_impls import mla as fake
from hotloop.fake_impls.kv_cache_layouts import get_layer_caches
from hotloop.ops.attention import sample_inputs
from hotloop.ops.gemm.head_linear import (
    MAX_TRITON_ROWS,
    compute_head_linear,
    compute_head_tile,
    create_bmm_call,
    select_head_tile,
)
from hotloop.ops.kv_cache.addressing import check_slot, get_slot_offset, view_for_kernel
from hotloop.ops.kv_cache.quantize import count_saturated, store_quantized
from hotloop.ops.kv_cache.write import run_write_kv_reference
from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, DeviceProperties, Launch, LaunchCommand
from hotloop.ops.layers import norm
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


def run_mla_write_kv_reference(
    q: Tensor,
    kv: Tensor,
    key_weight: Tensor,
    norm_weight: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    cache_scale: Tensor | None,
    layer: int | None,
    saturated: Tensor | None,
    eps: float,
    settled: bool,
) -> Tensor:
    _, latent_size, nope_size = key_weight.shape
    q_rotary, k_rotary = compute_rope(
        q[..., nope_size:], kv[:, None, latent_size:], positions, cos_sin, interleaved=True
    )
    latent = norm.compute_rms_norm(kv[:, None, :latent_size], norm_weight, eps)
    k = torch.cat([latent, k_rotary], 2)
    run_write_kv_reference(k, None, cache, None, slots, cache_scale, None, layer, saturated)
    return torch.cat([compute_head_linear(q[..., :nope_size], key_weight), q_rotary], 2)


@triton.jit
def _load_rotary_pairs(x, columns, mask, ROTARY_SIZE: tl.constexpr):
    values = tl.load(x + columns, mask)
    return values, tl.load(x + get_rotary_pair_index(columns, ROTARY_SIZE, INTERLEAVED=True), mask)


@triton.jit(
    do_not_specialize=["token_count", "position_count", "slot_count"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def _mla_write_kv_kernel(
    out,
    q,
    q_strides,
    kv,
    kv_stride,
    key_weight,
    key_weight_strides,
    norm_weight,
    eps,
    positions,
    positions_stride,
    cos_sin,
    cos_sin_stride,
    position_count,
    cache,
    cache_strides,
    slots,
    slots_stride,
    slot_count,
    cache_scale,
    saturated,
    token_count,
    PAGE_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    NOPE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SETTLED: tl.constexpr,
    PDL: tl.constexpr,
):
    """The first `token_count` programs each normalize, rotate and store one token.

    Each of the others computes one tile of the GEMM of a query head with `key_weight`.
    """
    OUT_SIZE: tl.constexpr = LATENT_SIZE + ROTARY_SIZE
    N_TILE_COUNT: tl.constexpr = (LATENT_SIZE + BLOCK_N - 1) // BLOCK_N
    program_index = tl.program_id(0).to(tl.int64)
    if PDL:
        gdc_launch_dependents()  # attention can then prefetch its first tiles during the GEMM
    if program_index < token_count:
        token_index = program_index
        latent_columns = tl.arange(0, triton.next_power_of_2(LATENT_SIZE))
        rotary_columns = tl.arange(0, triton.next_power_of_2(ROTARY_SIZE))
        heads = tl.arange(0, triton.next_power_of_2(HEAD_COUNT)).to(tl.int64)[:, None]
        positions += token_index * positions_stride
        # Before the PDL wait the position may be stale, so it only addresses a prefetch.
        speculative_position = tl.load(positions, volatile=True)
        speculative_position = tl.maximum(tl.minimum(speculative_position, position_count - 1), 0)
        cos_sin_row = cos_sin + speculative_position.to(tl.int64) * cos_sin_stride
        prefetch(cos_sin_row + rotary_columns % ROTARY_SIZE, PDL)
        prefetch(norm_weight + latent_columns % LATENT_SIZE, PDL)
        await_inputs(PDL)

        position = tl.load(positions)
        slot = tl.load(slots + token_index * slots_stride).to(tl.int64)
        scale = None if cache_scale is None else tl.load(cache_scale).to(tl.float32)
        kv_row = kv + token_index * kv_stride
        latent = tl.load(kv_row + latent_columns, latent_columns < LATENT_SIZE, 0.0)
        norm_values = tl.load(norm_weight + latent_columns, latent_columns < LATENT_SIZE)
        k_values, k_pair_values = _load_rotary_pairs(
            kv_row + LATENT_SIZE, rotary_columns, rotary_columns < ROTARY_SIZE, ROTARY_SIZE
        )
        q_mask = (heads < HEAD_COUNT) & (rotary_columns < ROTARY_SIZE)[None, :]
        q_rows = q + token_index * q_strides[0] + heads * q_strides[1] + NOPE_SIZE
        q_values, q_pair_values = _load_rotary_pairs(
            q_rows, rotary_columns[None, :], q_mask, ROTARY_SIZE
        )
        cos, sin = load_cos_sin(
            cos_sin,
            cos_sin_stride,
            position_count,
            position,
            rotary_columns,
            ROTARY_SIZE,
            INTERLEAVED=True,
        )

        mean_square = tl.sum(compute_squares(latent)) / LATENT_SIZE
        latent = apply_rms_norm(latent, mean_square, norm_values, eps)
        q_rotary = apply_rotation(q_values, q_pair_values, cos[None, :], sin[None, :])
        out_rows = out + (token_index * HEAD_COUNT + heads) * OUT_SIZE
        tl.store(out_rows + LATENT_SIZE + rotary_columns, q_rotary, q_mask)
        is_valid_slot = check_slot(slot, slot_count)
        cache_row = cache + get_slot_offset(slot, cache_strides, PAGE_SIZE)
        is_latent_saturated = store_quantized(
            cache_row + latent_columns * cache_strides[3],
            latent,
            scale,
            is_valid_slot & (latent_columns < LATENT_SIZE),
        )
        k_rotary = apply_rotation(k_values, k_pair_values, cos, sin)
        is_rotary_saturated = store_quantized(
            cache_row + (LATENT_SIZE + rotary_columns) * cache_strides[3],
            k_rotary,
            scale,
            is_valid_slot & (rotary_columns < ROTARY_SIZE),
        )
        count_saturated(saturated, is_latent_saturated)
        count_saturated(saturated, is_rotary_saturated)
        check_position(position, position_count)
    else:
        tile_index = program_index - token_count
        head = tile_index // N_TILE_COUNT % HEAD_COUNT
        tokens = tile_index // (N_TILE_COUNT * HEAD_COUNT) * BLOCK_M + tl.arange(0, BLOCK_M)
        compute_head_tile(
            out + (tokens * HEAD_COUNT + head) * OUT_SIZE,
            q + tokens * q_strides[0] + head * q_strides[1],
            tokens < token_count,
            key_weight + head * key_weight_strides[0],
            key_weight_strides[1],
            tile_index % N_TILE_COUNT,
            LATENT_SIZE,
            NOPE_SIZE,
            BLOCK_N,
            BLOCK_K,
            SETTLED,
            PDL,
        )


def launch_mla_write_kv(
    gpu: DeviceProperties,
    out: Tensor,
    q: Tensor,
    kv: Tensor,
    key_weight: Tensor,
    norm_weight: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    cache_scale: Tensor | None,
    layer: int | None,
    saturated: Tensor | None,
    eps: float,
    settled: bool,
) -> Iterator[LaunchCommand]:
    cache, _ = get_layer_caches(cache, None, layer)
    cache = view_for_kernel(cache, gpu)
    page_count, page_size, _, _ = cache.shape
    token_count = len(q)
    head_count, latent_size, nope_size = key_weight.shape
    tile = select_head_tile(token_count, key_weight)
    block_m, block_n, block_k = tile["BLOCK_M"], tile["BLOCK_N"], tile["BLOCK_K"]
    if token_count * head_count > MAX_TRITON_ROWS:
        gemm_program_count = 0
        yield create_bmm_call(out[..., :latent_size], q[..., :nope_size], key_weight)
    else:
        tiles_per_head = triton.cdiv(token_count, block_m) * triton.cdiv(latent_size, block_n)
        gemm_program_count = head_count * tiles_per_head
    yield Launch(
        _mla_write_kv_kernel,
        (token_count + gemm_program_count,),
        out=out,
        q=q,
        q_strides=q.stride()[:2],
        kv=kv,
        kv_stride=kv.stride(0),
        key_weight=key_weight,
        key_weight_strides=key_weight.stride()[:2],
        norm_weight=norm_weight,
        eps=eps,
        positions=positions,
        positions_stride=positions.stride(0),
        cos_sin=cos_sin,
        cos_sin_stride=cos_sin.stride(0),
        position_count=len(cos_sin),
        cache=cache,
        cache_strides=cache.stride(),
        slots=slots,
        slots_stride=slots.stride(0),
        slot_count=page_count * page_size,
        cache_scale=cache_scale,
        saturated=saturated,
        token_count=token_count,
        PAGE_SIZE=page_size,
        ROTARY_SIZE=cos_sin.shape[1],
        HEAD_COUNT=head_count,
        LATENT_SIZE=latent_size,
        NOPE_SIZE=nope_size,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        SETTLED=settled,
        **DEVICE_ASSERT_OPTIONS,
    )


mla_write_kv = define(
    fake.mla_write_kv,
    reference=run_mla_write_kv_reference,
    launch=launch_mla_write_kv,
    inputs=sample_inputs.create_mla_write_inputs,
    samples=sample_inputs.MLA_WRITE_SAMPLES,
    benchmarks=sample_inputs.MLA_WRITE_BENCHMARKS,
    mutates=("cache", "saturated"),
)
