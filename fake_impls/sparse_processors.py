"""Contracts of the in-place logits processors, whose per-request state stays on the device.

The state has S rows. Row s is a list of `entry_counts[s]` entries with distinct token ids, stored
across [S, L] tables. Row b of `logits` uses state row `state_indices[b]`. An index outside [0, S)
leaves that row of `logits` unchanged, and no two rows may share a valid index.
"""

import torch
from torch import Tensor

from hotloop.fake_impls.checks import FLOATS, INDICES, check, check_dense_rows

# An entry's `occurrences` is `PROMPT_FLAG` if its token is in the prompt, plus `OUTPUT_INCREMENT`
# for each time that it is in the output.
PROMPT_FLAG = 1
OUTPUT_INCREMENT = 2


def _check_table(name: str, table: Tensor, token_ids: Tensor, dtype: torch.dtype) -> None:
    check(name, table, token_ids.shape, (dtype,), token_ids.device)
    check_dense_rows(name, table)


def swap_sparse_logits(
    logits: Tensor,
    state_indices: Tensor,
    entry_counts: Tensor,
    token_ids: Tensor,
    saved_logits: Tensor,
) -> None:
    """Exchange each entry's `saved_logits` value with its token's value in `logits`, fp32 [B, V].

    After `apply_sparse_processors`, one call restores the raw logits, and another the processed.
    """
    check("logits", logits, ("B", "V"), (torch.float32,))
    check_dense_rows("logits", logits)
    check("state_indices", state_indices, (logits.shape[0],), INDICES, logits.device)
    check("token_ids", token_ids, ("S", "L"), (torch.int32,), logits.device)
    check_dense_rows("token_ids", token_ids)
    check("entry_counts", entry_counts, (token_ids.shape[0],), (torch.int32,), logits.device)
    _check_table("saved_logits", saved_logits, token_ids, torch.float32)


def apply_sparse_processors(
    logits: Tensor,
    state_indices: Tensor,
    entry_counts: Tensor,
    token_ids: Tensor,
    saved_logits: Tensor,
    occurrences: Tensor,
    biases: Tensor,
    new_tokens: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> None:
    """Penalize and then bias, in place, the listed tokens of `logits`, fp32 [B, V].

    First, `new_tokens[b]` is counted as one more output token, in a new entry if it has none and
    the list is not full. An id outside the vocabulary is skipped. Each entry's logit is then stored
    in `saved_logits`, and changed as by `apply_penalties` and `apply_logit_bias`. `occurrences` is
    `2 * occurrences_in_output + occurs_in_prompt`.
    """
    swap_sparse_logits(logits, state_indices, entry_counts, token_ids, saved_logits)
    _check_table("occurrences", occurrences, token_ids, torch.int32)
    _check_table("biases", biases, token_ids, torch.float32)
    check("new_tokens", new_tokens, (logits.shape[0],), INDICES, logits.device)
    for name, tensor in dict(repetition=repetition, presence=presence, frequency=frequency).items():
        check(name, tensor, (logits.shape[0],), FLOATS, logits.device)
