"""A model's inputs for one forward pass."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """T new tokens of B sequences, concatenated, on the model's device.

    A padding token has slot -1, and any valid id and position. A padding sequence has length 0 and
    repeats the previous entry of `query_starts`; its row of logits is undefined.
    """

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T], the slot mapping: each token's index in the KV cache
    block_table: Tensor  # [B, max_pages]
    seq_lens: Tensor  # [B], including the new tokens
    query_starts: Tensor  # [B + 1], cumulative query lengths (`cu_seqlens_q`)
    decode_only: bool = False  # T == B and row i is sequence i, so `query_starts` is not read
