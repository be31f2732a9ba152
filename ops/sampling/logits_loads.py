"""Loads from a row of logits. A tile is a list of chunks, each split into four quarters."""

import triton
import triton.language as tl

from hotloop.ops.sampling.workspace import CHUNK_SIZE

QUARTER_SIZE = tl.constexpr(CHUNK_SIZE // 4)


@triton.jit
def load_logits(logits, token_ids, vocab_size):
    """Return fp32 logits, with -inf for ids past the vocabulary."""
    return tl.load(logits + token_ids, token_ids < vocab_size, -float("inf")).to(tl.float32)


@triton.jit
def load_quarters(logits, chunk_ids, vocab_size, other, EVICTION_POLICY: tl.constexpr):
    """Return the first quarter's token ids, and four [chunks, QUARTER_SIZE] tensors of logits.

    With four 2D loads, a thread holds the same columns of every quarter, so a reduction over a
    chunk needs few warp shuffles. The layout of a single 3D load depends on the Triton version.
    """
    token_ids = chunk_ids[:, None] * CHUNK_SIZE + tl.arange(0, QUARTER_SIZE)[None, :]
    first = _load_quarter(logits, token_ids, 0, vocab_size, other, EVICTION_POLICY)
    second = _load_quarter(logits, token_ids, 1, vocab_size, other, EVICTION_POLICY)
    third = _load_quarter(logits, token_ids, 2, vocab_size, other, EVICTION_POLICY)
    fourth = _load_quarter(logits, token_ids, 3, vocab_size, other, EVICTION_POLICY)
    return token_ids, (first, second, third, fourth)


@triton.jit
def _load_quarter(
    logits, token_ids, QUARTER: tl.constexpr, vocab_size, other, EVICTION_POLICY: tl.constexpr
):
    OFFSET: tl.constexpr = QUARTER * QUARTER_SIZE
    pointers = logits + token_ids + OFFSET
    in_bounds = token_ids + OFFSET < vocab_size
    return tl.load(pointers, in_bounds, other, eviction_policy=EVICTION_POLICY)


@triton.jit
def load_tile(logits, chunk_ids, vocab_size, EVICTION_POLICY: tl.constexpr):
    """Return fp32 logits [chunks, 4, QUARTER_SIZE], with -inf past the vocabulary."""
    _, quarters = load_quarters(logits, chunk_ids, vocab_size, -float("inf"), EVICTION_POLICY)
    first, second, third, fourth = quarters
    joined = tl.join(tl.join(first, third), tl.join(second, fourth))
    joined = tl.reshape(joined, (chunk_ids.shape[0], QUARTER_SIZE, 4))
    return tl.permute(joined, (0, 2, 1)).to(tl.float32)


@triton.jit
def get_tile_token_ids(chunk_ids):
    """Return the token ids of `load_tile`'s result."""
    quarter_offsets = tl.arange(0, 4)[None, :, None] * QUARTER_SIZE
    quarter_starts = chunk_ids[:, None, None] * CHUNK_SIZE + quarter_offsets
    return quarter_starts + tl.arange(0, QUARTER_SIZE)[None, None, :]
