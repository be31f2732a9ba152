"""The paged KV cache of one `generate` call, and the attention function that uses it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from hotloop import ops
from hotloop.compat.torch_internals import maybe_mark_dynamic
from hotloop.hf.fp8_cache import FP8_DTYPE, compute_head_scales

ATTENTION_IMPLEMENTATION = "hotloop"
PAGE_SIZE = 16


class AttentionMetadata(NamedTuple):
    """One forward pass's arguments for `ops.write_kv` and `ops.paged_attention`."""

    slots: Tensor
    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None


def build_block_table(
    row_count: int, token_capacity: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the block table, and the slot of each row's tokens as [B, capacity].

    Pages are assigned to rows round-robin, so a larger table keeps all existing assignments.
    """
    # Dynamo would specialize on a size of 1.
    pages_per_row = max(math.ceil(token_capacity / PAGE_SIZE), 2)
    pages = torch.arange(pages_per_row * row_count, device=device).view(-1, row_count).T
    slot_table = pages[:, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)
    block_table = pages.int().contiguous()
    maybe_mark_dynamic(block_table, 1)
    return block_table, slot_table.flatten(1)


@dataclass
class LayerCache:
    """One layer's KV pages. The prompt determines their shape, dtype and FP8 scales."""

    saturated_count: Tensor | None  # None unless the cache is FP8
    layer_index: int | None = None  # None until the layer has run
    k_cache: Any = None
    v_cache: Any = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    def allocate(self, layer_index: int, key: Tensor, value: Tensor, page_count: int) -> None:
        """Create the pages for a prompt's `key` and `value`, each [B, H, T, D]."""
        self.layer_index = layer_index
        dtype = value.dtype if self.saturated_count is None else FP8_DTYPE
        _, head_count, _, head_dim = key.shape
        self.k_cache = key.new_empty(0, PAGE_SIZE, head_count, head_dim, dtype=dtype)
        self.v_cache = torch.empty_like(self.k_cache)
        self.grow(page_count)
        if self.saturated_count is not None:
            self.k_scale = compute_head_scales(key)
            self.v_scale = compute_head_scales(value)

    def grow(self, page_count: int) -> None:
        self.k_cache = _grow_pages(self.k_cache, page_count)
        self.v_cache = _grow_pages(self.v_cache, page_count)

    def pop_states(self, slots: Tensor, mask: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Free the pages, and return the keys and values at `slots` [B, T] as [B, H, T, D].

        Positions where `mask` [B, T] is False are zero.
        """
        states = []
        for pages, scale in (self.k_cache, self.k_scale), (self.v_cache, self.v_scale):
            rows = pages.flatten(0, 1).to(dtype)[slots].masked_fill_(~mask[:, :, None, None], 0)
            if scale is not None:
                rows *= scale[:, None]
            states.append(rows.transpose(1, 2))
        self.k_cache = self.v_cache = None
        return states


def _grow_pages(pages: Tensor, page_count: int) -> Tensor:
    new_pages = pages.new_empty(page_count, *pages.shape[1:])
    new_pages[: len(pages)] = pages
    maybe_mark_dynamic(new_pages, 0)
    return new_pages


def compute_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layer_cache: LayerCache,
    attention_metadata: AttentionMetadata,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface. The inputs have no padding, and so no mask."""
    cache, metadata = layer_cache, attention_metadata
    if cache.k_cache is None:
        cache.allocate(module.layer_idx, key, value, metadata.block_table.numel())
    q, k, v = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    ops.write_kv(
        k,
        v,
        cache.k_cache,
        cache.v_cache,
        metadata.slots,
        k_scale=cache.k_scale,
        v_scale=cache.v_scale,
        saturated=cache.saturated_count,
    )
    output = ops.paged_attention(
        q.to(v.dtype),  # under autocast, RoPE promotes the queries to fp32
        cache.k_cache,
        cache.v_cache,
        metadata.block_table,
        metadata.seq_lens,
        metadata.query_starts,
        scale=scaling,
        k_scale=cache.k_scale,
        v_scale=cache.v_scale,
        window=sliding_window,
    )
    return output.unflatten(0, (query.shape[0], query.shape[2])), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, compute_attention)
