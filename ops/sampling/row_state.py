"""The state that the row kernel passes to its device functions, and sums across chunks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hotloop.ops.sampling.settings import LOG2_E
from hotloop.ops.sampling.weights import COUNT, compute_fixed_point_weights, compute_weights
from hotloop.ops.sampling.workspace import CHUNK_MAX

# Sums across chunks are int64 with 40 fractional bits. Sums within a chunk have 24.
ROW_FIXED_POINT_ONE = tl.constexpr(2.0**40)
CHUNK_TO_ROW_SHIFT = tl.constexpr(16)
CHUNK_TO_ROW_SCALE = tl.constexpr(2.0**CHUNK_TO_ROW_SHIFT.value)


class RowState(NamedTuple):
    logits: Any  # pointer to the row
    vocab_size: Any
    workspace: Any  # pointer to the row's workspace
    chunk_count: Any
    programs_per_row: Any  # they have the same control flow, and split only the scans
    program_rank: Any
    program_workspace: Any  # pointer to this program's part of `workspace`
    chunk_ids: Any  # arange of `chunk_count`, padded to a power of two
    chunk_max: Any  # for each of `chunk_ids`; -inf in the padding
    row_max: Any
    logit_scale: Any  # log2(e) / temperature
    input_is_probs: Any
    tile_offsets: Any  # arange of the chunks that a scan loads per iteration
    max_poll_count: Any


@triton.jit
def reset_temperature(row):
    """Return the state of the same row of logits at temperature 1."""
    return RowState(
        logits=row.logits,
        vocab_size=row.vocab_size,
        workspace=row.workspace,
        chunk_count=row.chunk_count,
        programs_per_row=row.programs_per_row,
        program_rank=row.program_rank,
        program_workspace=row.program_workspace,
        chunk_ids=row.chunk_ids,
        chunk_max=row.chunk_max,
        row_max=row.row_max,
        logit_scale=tl.full((), LOG2_E, tl.float32),
        input_is_probs=row.input_is_probs,
        tile_offsets=row.tile_offsets,
        max_poll_count=row.max_poll_count,
    )


@triton.jit
def load_chunk_sums(row, STATISTIC: tl.constexpr):
    pointers = row.workspace + STATISTIC * row.chunk_count + row.chunk_ids
    return tl.load(pointers, row.chunk_ids < row.chunk_count, other=0).to(tl.uint32)


@triton.jit
def load_chunk_max(row, chunk_id):
    bits = tl.load(row.workspace + CHUNK_MAX * row.chunk_count + chunk_id)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def compute_token_weights(row, values, chunk_max, WEIGHT_KIND: tl.constexpr):
    """Return the fixed-point weights of `values`, relative to the maximum of their chunk."""
    return compute_fixed_point_weights(
        values, chunk_max, row.logit_scale, row.input_is_probs, WEIGHT_KIND
    )


@triton.jit
def rescale_chunk_sums(row, chunk_sums, chunk_max, WEIGHT_KIND: tl.constexpr):
    """Convert sums relative to `chunk_max` to int64 relative to `row_max`. Monotone in the sums."""
    if WEIGHT_KIND == COUNT:
        rescaled = chunk_sums.to(tl.int64)
    else:
        factors = compute_weights(chunk_max, row.row_max, row.logit_scale, row.input_is_probs)
        factors *= CHUNK_TO_ROW_SCALE
        rescaled = (chunk_sums.to(tl.float32) * factors).to(tl.int64)
    return rescaled


@triton.jit
def reduce_chunk_sums(row, chunk_sums, WEIGHT_KIND: tl.constexpr):
    return tl.sum(rescale_chunk_sums(row, chunk_sums, row.chunk_max, WEIGHT_KIND))
