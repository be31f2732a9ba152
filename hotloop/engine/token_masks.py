"""The tokens that each sequence of a step may sample, for structured output and `min_tokens`."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from hotloop.engine.request import Request
from hotloop.engine.step import TokenMasks, format_error

_WORD_BITS = 32
_ALL_TOKENS = -1


def create_token_masks(
    requests: Mapping[int, Request], sequence_count: int, vocab_size: int
) -> tuple[TokenMasks, dict[int, str]]:
    """Return the masks for the next token of `requests`, and the errors that their grammars raise.

    Both dicts are by index in the step. Sequences without a request are not masked.
    """
    bitmask = np.empty((1 + len(requests), -(-vocab_size // _WORD_BITS)), np.int32)
    bitmask[0] = _ALL_TOKENS
    row_count = 1
    mask_indices = np.zeros(sequence_count, np.int64)
    indices_by_stop_ids: dict[frozenset[int], int] = {}
    errors = {}
    for index, request in requests.items():
        row = bitmask[row_count]
        if request.grammar is not None:
            try:
                request.grammar.fill_bitmask(row)
            except Exception as error:
                errors[index] = format_error("computing the grammar's token mask", error)
                continue
            if len(request.tokens) - request.prompt_length < request.params.min_tokens:
                without_stop_tokens = _clear_bits(row.copy(), request.stop_ids)
                if without_stop_tokens.any():  # the grammar takes precedence
                    row[:] = without_stop_tokens
        elif request.stop_ids in indices_by_stop_ids:
            mask_indices[index] = indices_by_stop_ids[request.stop_ids]
            continue
        else:
            row[:] = _ALL_TOKENS
            _clear_bits(row, request.stop_ids)
            indices_by_stop_ids[request.stop_ids] = row_count
        mask_indices[index] = row_count
        row_count += 1
    return TokenMasks(bitmask[:row_count], mask_indices), errors


def _clear_bits(row: NDArray[np.int32], token_ids: Collection[int]) -> NDArray[np.int32]:
    """Mask `token_ids` in place, and return `row`. A model may have no logit for a stop token."""
    words = row.view(np.uint32)
    for token_id in token_ids:
        word_index, bit_index = divmod(token_id, _WORD_BITS)
        if word_index < len(words):
            words[word_index] &= ~np.uint32(1 << bit_index)
    return row
