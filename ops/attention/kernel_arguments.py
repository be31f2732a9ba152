"""Groups of runtime arguments that the attention kernels pass to their helpers."""

from typing import Any, NamedTuple

# Parameters that vary with the batch, and so must not cause a recompilation.
METADATA_POINTERS = ["block_table", "seq_lens", "query_starts"]
METADATA_SIZES = ["block_table_stride", "q_row_count", "max_seq_len", "page_count"]
SPLIT_LIMITS = ["min_splits", "max_splits"]


class PagedCache(NamedTuple):
    k: Any
    v: Any
    k_scale: Any
    v_scale: Any
    page_count: Any


class BatchMetadata(NamedTuple):
    block_table: Any
    seq_lens: Any
    query_starts: Any
    block_table_stride: Any
    q_row_count: Any
    max_seq_len: Any  # the tokens that a row of `block_table` covers


class SplitWorkspace(NamedTuple):
    partial_out: Any  # [batch_size, max_splits, query heads, value_size]
    partial_lse: Any  # [batch_size, max_splits, query heads], the log-sum-exp in base 2
    min_splits: Any
    max_splits: Any
