"""Attention test cases with NaN in all unused memory, and their float64 oracle."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from hotloop import ops

BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
UNUSED_PAGE = 2**31 - 1


@dataclass
class AttentionCase:
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor | None  # None for a latent cache
    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    scale: float | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    window: int | None
    value_size: int

    def get_call(self):
        """Return the op's name, followed by its arguments."""
        metadata = self.block_table, self.seq_lens
        if self.v_cache is None:
            options = self.value_size, self.scale, self.query_starts, self.k_scale
            return "mla_attention", self.q, self.k_cache, *metadata, *options
        options = self.query_starts, self.scale, self.k_scale, self.v_scale, self.window
        return "paged_attention", self.q, self.k_cache, self.v_cache, *metadata, *options

    def call_op(self):
        name, *args = self.get_call()
        return getattr(ops, name)(*args)

    def _gather_tokens(self, cache, scale, seq_index, positions):
        page_size = cache.shape[1]
        pages = self.block_table[seq_index, positions // page_size]
        values = cache.double()[pages, positions % page_size]
        return values if scale is None else values * scale.reshape(-1, 1)

    def compute_expected(self):
        """Compute attention in float64, with a full matrix of scores."""
        row_count, head_count, head_size = self.q.shape
        out = self.q.new_zeros(row_count, head_count, self.value_size, dtype=torch.float64)
        starts = range(row_count + 1) if self.query_starts is None else self.query_starts.tolist()
        for seq_index, seq_len in enumerate(self.seq_lens.tolist()):
            row_stop = starts[seq_index + 1]
            query_count = min(row_stop - starts[seq_index], seq_len)
            if query_count <= 0:
                continue
            rows = slice(row_stop - query_count, row_stop)
            positions = get_visible_positions(seq_len, query_count, self.window).to(out.device)
            k = v = self._gather_tokens(self.k_cache, self.k_scale, seq_index, positions)
            if self.v_cache is not None:
                v = self._gather_tokens(self.v_cache, self.v_scale, seq_index, positions)
            q = self.q[rows].double().unflatten(1, (k.shape[1], -1))
            scores = torch.einsum("qhgd,thd->hgqt", q, k)
            scores *= head_size**-0.5 if self.scale is None else self.scale
            distances = positions[-query_count:, None] - positions
            is_masked = (distances < 0) | (distances >= (self.window or seq_len))
            probs = scores.masked_fill(is_masked, -torch.inf).softmax(-1)
            grouped_out = torch.einsum("hgqt,thd->qhgd", probs, v[..., : self.value_size])
            out[rows] = grouped_out.flatten(1, 2)
        return out


def get_visible_positions(seq_len, query_count, window):
    """Return the positions that any of a sequence's last `query_count` tokens attends to."""
    return torch.arange(max(seq_len - query_count - (window or seq_len) + 1, 0), seq_len)


def create_case(
    device,
    seq_lens=(150, 0, 33, 1),
    query_counts=None,
    heads=(4, 2),
    head_size=32,
    value_size=None,
    page_size=16,
    dtype=BF16,
    cache_dtypes=(None, None),
    scale_shape=None,
    scale=None,
    window=None,
    padding_rows=(0, 0),
):
    """With `value_size` the cache is latent. `padding_rows` precede and follow all sequences.

    Slots that no query attends to hold NaN, as do queries with no visible token. Unused entries of
    the block table are out of range.
    """
    q_head_count, kv_head_count = heads
    counts = query_counts or [1] * len(seq_lens)
    starts = list(accumulate(counts, initial=padding_rows[0]))
    q = torch.full((starts[-1] + padding_rows[1], q_head_count, head_size), torch.nan)
    page_counts = [-(-seq_len // page_size) for seq_len in seq_lens]
    block_table = torch.full((len(seq_lens), max(page_counts) + 1), UNUSED_PAGE, dtype=torch.int32)
    free_pages = torch.randperm(sum(page_counts) + 1)
    caches = torch.full((2, len(free_pages), page_size, kv_head_count, head_size), torch.nan)
    for seq_index, (seq_len, query_count) in enumerate(zip(seq_lens, counts, strict=True)):
        if query_count and seq_len:
            row_stop = starts[seq_index + 1]
            q[row_stop - min(query_count, seq_len) : row_stop].normal_()
            positions = get_visible_positions(seq_len, query_count, window)
            entries = (positions // page_size).unique()
            block_table[seq_index, entries] = free_pages[: len(entries)].int()
            free_pages = free_pages[len(entries) :]
            pages = block_table[seq_index, positions // page_size]
            values = torch.randn(2, len(positions), kv_head_count, head_size)
            caches[:, pages, positions % page_size] = values

    def create_scale():
        return None if scale_shape is None else torch.rand(scale_shape, device=device) + 0.5

    def create_indices(values):
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    k_dtype, v_dtype = cache_dtypes
    return AttentionCase(
        q=q.to(device, dtype),
        k_cache=caches[0].to(device, k_dtype or dtype),
        v_cache=None if value_size else caches[1].to(device, v_dtype or dtype),
        block_table=create_indices(block_table),
        seq_lens=create_indices(seq_lens),
        query_starts=None if query_counts is None else create_indices(starts),
        scale=0.1 if value_size and scale is None else scale,
        k_scale=create_scale(),
        v_scale=create_scale(),
        window=window,
        value_size=value_size or head_size,
    )
