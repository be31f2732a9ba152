"""Writes to a KV cache, and copies of its pages."""

from hotloop.ops.kv_cache.page_copy import gather_pages, scatter_pages
from hotloop.ops.kv_cache.write import fused_fp8_set_kv_buffer, write_kv

__all__ = ["fused_fp8_set_kv_buffer", "gather_pages", "scatter_pages", "write_kv"]
