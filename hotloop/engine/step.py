"""What the scheduler, the executor and the engine core exchange. None of it is a tensor."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop.engine.sampling_params import SamplingParams

IntArray = NDArray[np.int64]


class Admission(NamedTuple):
    """The sampler's state for a request that starts or resumes running."""

    row: int
    params: SamplingParams
    seed: int
    prompt_length: int
    history: "array[int] | None"  # the prompt and output so far, if `params` has penalties


class PromptLogprobsChunk(NamedTuple):
    """Consecutive tokens of a prefill chunk whose outputs score the prompt's next tokens."""

    sequence_index: int  # in the step
    token_offset: int  # of the first of these tokens in the step
    position: int  # of that token in the prompt
    next_token_ids: IntArray
    top_count: int


class TokenMasks(NamedTuple):
    """Sequence b may sample the tokens of `bitmask[mask_indices[b]]`. Row 0 allows all tokens."""

    bitmask: NDArray[np.int32]  # in the layout of `ops.apply_token_bitmask`
    mask_indices: IntArray  # [B]


@dataclass(slots=True)
class Step:
    """One forward pass over B sequences and T tokens: decoding sequences, then prefill chunks."""

    rows: IntArray  # [B]: the index of each sequence's persistent state
    token_counts: IntArray  # [B]
    seq_lens: IntArray  # [B], including the new tokens
    rng_offsets: IntArray  # [B]: the number of tokens that each request has sampled
    positions: IntArray  # [T]
    slots: IntArray  # [T]
    # For each decoding sequence, its index in the previous step, whose sampled token is its input.
    previous_indices: IntArray
    prefill_token_ids: IntArray | None
    sampled_row_count: int  # B, or B - 1 if the last chunk does not complete its prompt
    block_table: NDArray[np.int32] | None  # None if unchanged since the previous step
    rows_changed: bool  # since the previous step
    admissions: list[Admission]
    uses_logits_processors: bool
    # [B] each, or None if no request needs logprobs. A count of -1 means no logprobs.
    logprob_counts: IntArray | None
    uses_processed_logprobs: NDArray[np.bool_] | None
    prompt_logprob_chunks: list[PromptLogprobsChunk]
    # The sequences that need `TokenMasks`. If there are any, the sampler is launched separately.
    masked_indices: list[int]


@dataclass(slots=True)
class StepOutput:
    """The results of the first `sampled_row_count` sequences, by their index in the step."""

    token_ids: list[list[int]]
    errors: dict[int, str]  # the sequences that failed, whose tokens are invalid
    # A record of `logprob_records` per token, for the requests that need them.
    logprobs: dict[int, list[bytes]] = field(default_factory=dict)
    # These two also cover a last chunk that samples no token.
    prompt_logprobs: dict[int, list[bytes]] = field(default_factory=dict)
    prompt_logprob_errors: dict[int, str] = field(default_factory=dict)


def format_error(operation: str, error: BaseException) -> str:
    """Return the message for the requests that `error` ends. Some errors have no text."""
    message = f"{operation} failed with {type(error).__name__}"
    return f"{message}: {error}" if str(error) else message
