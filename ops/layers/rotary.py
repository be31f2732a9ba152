"""Rotary position embeddings (RoPE)."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import layers as fake
from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, DeviceProperties, Launch
from hotloop.ops.layers import rotary_sample_inputs
from hotloop.ops.overlap import await_inputs
from hotloop.ops.registry import define

_ELEMENTS_PER_PROGRAM = 1024


def compute_rope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    try:
        cos, sin = cos_sin.index_select(0, positions).unsqueeze(1).chunk(2, dim=2)
    except IndexError:
        raise IndexError(
            f"positions must lie in [0, {len(cos_sin)}), the rows of cos_sin"
        ) from None
    pair_shape = (-1, 2) if interleaved else (2, -1)
    pair_dim = 3 if interleaved else 2
    x1, x2 = torch.cat([q, k], 1).float().unflatten(2, pair_shape).unbind(pair_dim)
    y1 = torch.addcmul(x1 * cos, x2, sin, value=-1)
    y2 = torch.addcmul(x2 * cos, x1, sin)
    q_out, k_out = torch.stack([y1, y2], pair_dim).flatten(2).split([q.shape[1], k.shape[1]], 1)
    return q_out.to(q.dtype, copy=True), k_out.to(q.dtype, copy=True)


@triton.jit
def get_rotary_pair_index(columns, HEAD_SIZE: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Return the column that each column of a head is rotated with."""
    return columns ^ 1 if INTERLEAVED else (columns + HEAD_SIZE // 2) % HEAD_SIZE


@triton.jit
def load_cos_sin(
    cos_sin,
    cos_sin_stride,
    position_count,
    position,
    columns,
    HEAD_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """Return each column's cosine and signed sine. An out-of-range position loads nothing."""
    frequency_indices = columns // 2 if INTERLEAVED else columns % (HEAD_SIZE // 2)
    cos_sin += position.to(tl.int64) * cos_sin_stride + frequency_indices
    mask = (position >= 0) & (position < position_count) & (columns < HEAD_SIZE)
    cos = tl.load(cos_sin, mask)
    sin = tl.load(cos_sin + HEAD_SIZE // 2, mask)
    is_first_of_pair = columns < get_rotary_pair_index(columns, HEAD_SIZE, INTERLEAVED)
    return cos, tl.where(is_first_of_pair, -sin, sin)


@triton.jit
def check_position(position, position_count):
    in_bounds = (position >= 0) & (position < position_count)
    tl.device_assert(in_bounds, "position out of range for cos_sin")


@triton.jit
def apply_rotation(x, pair_x, cos, sin):
    """The explicit FMA gives the same bits in every kernel that inlines this."""
    return tl.fma(x.to(tl.float32), cos, pair_x.to(tl.float32) * sin).to(x.dtype)


@triton.jit
def _rotate_heads(
    out, x, strides, head_count, token_index, heads, columns, pair_columns, cos, sin, HEAD_SIZE
):
    mask = (heads < head_count) & (columns < HEAD_SIZE)
    x += token_index * strides[0] + heads * strides[1]
    result = apply_rotation(tl.load(x + columns, mask), tl.load(x + pair_columns, mask), cos, sin)
    tl.store(out + (token_index * head_count + heads) * HEAD_SIZE + columns, result, mask)


@triton.jit(do_not_specialize=["position_count"], do_not_specialize_on_alignment=["positions"])
def _rope_kernel(
    q_out,
    k_out,
    q,
    q_strides,
    q_head_count,
    k,
    k_strides,
    k_head_count,
    positions,
    positions_stride,
    cos_sin,
    cos_sin_stride,
    position_count,
    HEAD_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program rotates `BLOCK_H` heads of one token, in both `q` and `k`."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    columns = tl.broadcast_to(tl.arange(0, BLOCK_D)[None, :], BLOCK_H, BLOCK_D)
    await_inputs(PDL)
    position = tl.load(positions + token * positions_stride)
    check_position(position, position_count)
    cos, sin = load_cos_sin(
        cos_sin, cos_sin_stride, position_count, position, columns, HEAD_SIZE, INTERLEAVED
    )
    pair_columns = get_rotary_pair_index(columns, HEAD_SIZE, INTERLEAVED)
    _rotate_heads(
        q_out, q, q_strides, q_head_count, token, heads, columns, pair_columns, cos, sin, HEAD_SIZE
    )
    _rotate_heads(
        k_out, k, k_strides, k_head_count, token, heads, columns, pair_columns, cos, sin, HEAD_SIZE
    )


def launch_rope(
    gpu: DeviceProperties,
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
) -> Iterator[Launch]:
    q_out, k_out = outputs
    token_count, q_head_count, head_size = q.shape
    k_head_count = k.shape[1]
    block_d = triton.next_power_of_2(head_size)
    block_h = max(_ELEMENTS_PER_PROGRAM // block_d, 1)
    yield Launch(
        _rope_kernel,
        (token_count, triton.cdiv(max(q_head_count, k_head_count), block_h)),
        q_out=q_out,
        k_out=k_out,
        q=q,
        q_strides=q.stride()[:2],
        q_head_count=q_head_count,
        k=k,
        k_strides=k.stride()[:2],
        k_head_count=k_head_count,
        positions=positions,
        positions_stride=positions.stride(0),
        cos_sin=cos_sin,
        cos_sin_stride=cos_sin.stride(0),
        position_count=len(cos_sin),
        HEAD_SIZE=head_size,
        INTERLEAVED=interleaved,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        **DEVICE_ASSERT_OPTIONS,
    )


rope = define(
    fake.rope,
    reference=compute_rope,
    launch=launch_rope,
    inputs=rotary_sample_inputs.create_rotary_inputs,
    samples=rotary_sample_inputs.ROPE_SAMPLES,
    benchmarks=rotary_sample_inputs.ROPE_BENCHMARKS,
)
