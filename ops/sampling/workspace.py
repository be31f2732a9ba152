"""The layout of a row's int32 workspace, which is uninitialized when a call starts.

In order:

1. `STATISTIC_COUNT` arrays of `chunk_count` words: the per-chunk statistics.
2. Two shared exchange buffers and, if `programs_per_row > 1`, a private one for each program
   (see `row_scan.py`). Each has one int64 entry per chunk, then `2 * MAX_PROGRAMS_PER_ROW` entries.
3. For each program: a list of up to `chunk_count` selected chunks, the scan epoch, and the top-k
   candidates' token ids and sorted keys.
"""

import triton
import triton.language as tl

CHUNK_SIZE = tl.constexpr(128)  # tokens
LOG2_CHUNK_SIZE = tl.constexpr(7)
MAX_PROGRAMS_PER_ROW = tl.constexpr(8)

# Indices of the statistics arrays.
CHUNK_MAX = tl.constexpr(0)
CHUNK_MASS = tl.constexpr(1)
CHUNK_RAW_MASS = tl.constexpr(2)  # at temperature 1
CHUNK_MOMENT = tl.constexpr(3)  # for the entropy
STATISTIC_COUNT = tl.constexpr(4)

SHARED_BUFFER_COUNT = tl.constexpr(2)

CANDIDATE_CAPACITY = tl.constexpr(1024)  # token ids, before sorting
SORTED_KEY_COUNT = tl.constexpr(128)
CANDIDATES_OFFSET = tl.constexpr(16)  # words after the scan epoch, which keeps them aligned
_PROGRAM_STATE_WORDS = tl.constexpr(CANDIDATES_OFFSET + CANDIDATE_CAPACITY + 2 * SORTED_KEY_COUNT)


def get_chunk_count(vocab_size: int) -> int:
    """Return the chunks per row, padded to a multiple of 16 so that every array is aligned."""
    return 16 * triton.cdiv(vocab_size, 16 * CHUNK_SIZE.value)


def get_workspace_size(chunk_count: int, programs_per_row: int) -> int:
    """Return the int32 words per row."""
    private_buffer_count = programs_per_row if programs_per_row > 1 else 0
    buffer_count = SHARED_BUFFER_COUNT.value + private_buffer_count
    buffer_words = 2 * (chunk_count + 2 * MAX_PROGRAMS_PER_ROW.value)
    program_words = chunk_count + _PROGRAM_STATE_WORDS.value
    statistics_words = STATISTIC_COUNT.value * chunk_count
    return statistics_words + buffer_count * buffer_words + programs_per_row * program_words


@triton.jit
def get_exchange_buffer(workspace, chunk_count, buffer_index):
    buffers = (workspace + STATISTIC_COUNT * chunk_count).to(tl.pointer_type(tl.int64))
    return buffers + buffer_index * (chunk_count + 2 * MAX_PROGRAMS_PER_ROW)


@triton.jit
def get_program_workspace(workspace, chunk_count, programs_per_row, program_rank):
    buffer_count = SHARED_BUFFER_COUNT + tl.where(programs_per_row > 1, programs_per_row, 0)
    start = get_exchange_buffer(workspace, chunk_count, buffer_count).to(tl.pointer_type(tl.int32))
    return start + program_rank * (chunk_count + _PROGRAM_STATE_WORDS)
