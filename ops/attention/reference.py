"""Attention over a paged cache in plain PyTorch, in fp32. Unused slots may hold any value."""

from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hotloop.ops.attention.arguments import AttentionArgs

_QUERY_CHUNK_SIZE = 256  # bounds the mask, so that memory is linear in the context length
_MAX_DECODE_GROUP_TOKENS = 2048  # of the sequences that are decoded in one call, with padding


class _Sequence(NamedTuple):
    """A sequence whose rows `row_start` to `row_stop` of `q` each attend to at least one token."""

    row_start: int
    row_stop: int
    seq_index: int
    seq_len: int


def _list_sequences(args: AttentionArgs) -> list[_Sequence]:
    row_count, max_seq_len = len(args.q), args.max_seq_len
    starts = range(row_count + 1) if args.query_starts is None else args.query_starts.tolist()
    if any(start > stop for start, stop in pairwise([0, *starts, row_count])):
        raise IndexError(f"query_starts must not decrease, and must lie in [0, {row_count}]")
    sequences = []
    for seq_index, seq_len in enumerate(args.seq_lens.tolist()):
        start, stop = starts[seq_index], starts[seq_index + 1]
        if seq_len > 0 and stop > start:
            if seq_len > max_seq_len:
                raise IndexError(
                    f"seq_lens[{seq_index}] is {seq_len}, "
                    f"but block_table covers {max_seq_len} tokens"
                )
            sequences.append(_Sequence(max(start, stop - seq_len), stop, seq_index, seq_len))
    return sequences


def _gather_pages(
    cache: Tensor, pages: Tensor, scale: Tensor | None, padding_slots: Tensor | None
) -> Tensor:
    """Return a dequantized copy of `pages`, [pages, page_size, H, D], with zeros as padding."""
    try:
        values = cache.index_select(0, pages).float().contiguous()
    except (IndexError, RuntimeError) as error:
        if ((pages >= 0) & (pages < len(cache))).all():
            raise
        raise IndexError(f"block_table has a page index outside [0, {len(cache)})") from error
    if padding_slots is not None:  # the attention mask would not stop a NaN
        values.flatten(0, 1).index_fill_(0, padding_slots, 0)
    return values if scale is None else values.mul_(scale.reshape(-1, 1))


def _gather_kv(
    args: AttentionArgs,
    pages: Tensor,
    sequence_count: int,
    token_offset: int,
    token_count: int,
    padding_slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return K and V as [sequence_count, H, token_count, D], from `token_offset` in the pages."""

    def gather_tokens(cache: Tensor, scale: Tensor | None) -> Tensor:
        values = _gather_pages(cache, pages, scale, padding_slots)
        _, _, head_count, head_size = values.shape
        token_stride = head_count * head_size
        return values.as_strided(
            (sequence_count, head_count, token_count, head_size),
            (values.numel() // sequence_count, head_size, token_stride, 1),
            token_offset * token_stride,
        )

    k = gather_tokens(args.k_cache, args.k_scale)
    return k, k if args.v_cache is None else gather_tokens(args.v_cache, args.v_scale)


def _attend_one_query(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None = None
) -> Tensor:
    """Attend with one query per sequence. The heads of a group become the rows of one matmul."""
    sequence_count, kv_head_count, _, head_size = k.shape
    grouped_q = q.reshape(sequence_count, kv_head_count, -1, head_size)
    out = scaled_dot_product_attention(grouped_q, k, v, mask, scale=scale)
    if not out.any(-1).all():  # PyTorch gives zeros for some rows that have no finite score
        scores = grouped_q @ k.mT * (1.0 if scale is None else scale)
        if mask is not None:
            scores.masked_fill_(~mask, -torch.inf)
        out.masked_fill_(~scores.amax(-1, keepdim=True).isfinite(), torch.nan)
    return out.reshape(q.shape)


def _attend_causally(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """Attend with `q` [T, Hq, D] as the last T tokens of `k` and `v` [1, H, tokens, D]."""
    query_count, token_count = len(q), k.shape[2]
    if query_count == 1:
        return _attend_one_query(q, k, v, scale)
    context_len = token_count - query_count
    window = window or token_count
    positions = torch.arange(token_count, device=q.device)
    out = torch.empty_like(q)
    for chunk_start in range(0, query_count, _QUERY_CHUNK_SIZE):
        rows = slice(chunk_start, chunk_start + _QUERY_CHUNK_SIZE)
        first_position = context_len + chunk_start
        tokens = slice(max(first_position - window + 1, 0), first_position + _QUERY_CHUNK_SIZE)
        distances = positions[first_position : tokens.stop, None] - positions[tokens]
        out[rows] = scaled_dot_product_attention(
            q[None, rows].transpose(1, 2),
            k[:, :, tokens],
            v[:, :, tokens],
            (distances >= 0) & (distances < window),
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)
    # The mask does not stop a non-finite key or value, and a row of zeros may stand for NaN (see
    # `_attend_one_query`). Such rows are recomputed from their visible tokens alone.
    magnitudes = out.abs().sum(2)
    is_final = (magnitudes.isfinite() & (magnitudes > 0)).all(1)
    for row in (~is_final).nonzero().flatten().tolist():
        visible_stop = context_len + row + 1
        tokens = slice(max(visible_stop - window, 0), visible_stop)
        out[row] = _attend_one_query(q[row], k[:, :, tokens], v[:, :, tokens], scale)
    return out


def _attend_sequence(args: AttentionArgs, sequence: _Sequence) -> Tensor:
    q = args.q[sequence.row_start : sequence.row_stop]
    kv_start = max(sequence.seq_len - len(q) - args.window + 1, 0) if args.window else 0
    first_entry, token_offset = divmod(kv_start, args.page_size)
    entry_stop = -(-sequence.seq_len // args.page_size)
    pages = args.block_table[sequence.seq_index, first_entry:entry_stop]
    k, v = _gather_kv(args, pages, 1, token_offset, sequence.seq_len - kv_start)
    return _attend_causally(q.float(), k, v, args.scale, args.window)


def _group_by_length(sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
    """Yield groups of sequences with similar lengths, each in the order of the batch."""
    remaining = sorted(sequences, key=attrgetter("seq_len"))
    while remaining:
        group_size = _MAX_DECODE_GROUP_TOKENS // remaining[-1].seq_len
        yield sorted(remaining[-group_size:])
        del remaining[-group_size:]


def _decode_group(
    args: AttentionArgs, q: Tensor, group: list[_Sequence], block_table: list[list[int]]
) -> Tensor:
    """Attend with one query for each sequence of `group`, padded to the longest of them."""
    page_size = args.page_size
    seq_lens = [sequence.seq_len for sequence in group]
    token_count = max(seq_lens)
    pages_per_sequence = -(-token_count // page_size)
    pages = []
    for sequence in group:
        used_pages = block_table[sequence.seq_index][: -(-sequence.seq_len // page_size)]
        pages += used_pages + used_pages[:1] * (pages_per_sequence - len(used_pages))
    mask = padding_slots = None
    if min(seq_lens) < token_count:
        token_count = pages_per_sequence * page_size
        visible_stops = args.seq_lens.new_tensor(seq_lens).view(-1, 1, 1, 1)
        mask = torch.arange(token_count, device=q.device) < visible_stops
        padding_slots = (~mask).flatten().nonzero().flatten()
    page_indices = args.block_table.new_tensor(pages)
    k, v = _gather_kv(args, page_indices, len(group), 0, token_count, padding_slots)
    return _attend_one_query(q.float(), k, v, args.scale, mask).to(q.dtype)


def compute_reference_attention(args: AttentionArgs) -> Tensor:
    """Return a tensor of `q`'s shape. For a latent cache, the whole key serves as the value."""
    q = args.q
    max_grouped_len = min(args.window or _MAX_DECODE_GROUP_TOKENS, _MAX_DECODE_GROUP_TOKENS)
    short_decodes, other_sequences = [], []
    for sequence in _list_sequences(args):
        if sequence.row_stop - sequence.row_start == 1 and sequence.seq_len <= max_grouped_len:
            short_decodes.append(sequence)
        else:
            other_sequences.append(sequence)
    groups = list(_group_by_length(short_decodes))
    longest_len = max((sequence.seq_len for sequence in short_decodes), default=0)
    block_table = args.block_table.narrow(1, 0, -(-longest_len // args.page_size)).tolist()
    if len(groups) == 1 and len(short_decodes) == len(q):
        return _decode_group(args, q, groups[0], block_table)

    out = q.new_zeros(q.shape)
    for group in groups:
        rows = torch.tensor([sequence.row_start for sequence in group], device=q.device)
        out.index_copy_(0, rows, _decode_group(args, q.index_select(0, rows), group, block_table))
    for sequence in other_sequences:
        out[sequence.row_start : sequence.row_stop] = _attend_sequence(args, sequence)
    return out
