"""Contracts of the logits processors. Each returns new fp32 logits."""

import torch
from torch import Tensor

from hotloop.fake_impls.checks import FLOATS, INDICES, check
from hotloop.fake_impls.sampling import check_rows


def apply_penalties(
    logits: Tensor,
    history: Tensor,
    prompt_lens: Tensor,
    history_lens: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> Tensor:
    """Penalize the tokens in `history` [B, L]: a row's prompt, then its output."""
    check_rows("logits", logits, prompt_lens=prompt_lens, history_lens=history_lens)
    check_rows("logits", logits, repetition=repetition, presence=presence, frequency=frequency)
    check("history", history, (logits.shape[0], "L"), INDICES, logits.device)
    return logits.new_empty(logits.shape, dtype=torch.float32)


def apply_logit_bias(logits: Tensor, token_ids: Tensor, biases: Tensor) -> Tensor:
    """Add `biases` [B, N] at `token_ids` [B, N]. An id outside the vocabulary is padding."""
    check_rows("logits", logits)
    check("token_ids", token_ids, (logits.shape[0], "N"), INDICES, logits.device)
    check("biases", biases, token_ids.shape, FLOATS, logits.device)
    return logits.new_empty(logits.shape, dtype=torch.float32)


def apply_token_bitmask(logits: Tensor, bitmask: Tensor) -> Tensor:
    """Keep token `t` if bit `t % 32` of `bitmask[row, t // 32]` is set, else set it to -inf.

    This is the int32 layout of xgrammar and llguidance. Tokens past the mask's end are masked.
    """
    check_rows("logits", logits)
    check("bitmask", bitmask, (logits.shape[0], "words"), (torch.int32,), logits.device)
    return logits.new_empty(logits.shape, dtype=torch.float32)
