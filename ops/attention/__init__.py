"""Attention over a paged KV cache."""

from hotloop.ops.attention.mla import mla_attention
from hotloop.ops.attention.mla_write_kv import mla_write_kv
from hotloop.ops.attention.paged import paged_attention

__all__ = ["mla_attention", "mla_write_kv", "paged_attention"]
