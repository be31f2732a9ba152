"""Paged KV storage: a page allocator, a pool of per-layer caches, and a tier in host memory."""

from hotloop.cache.allocator import OutOfPages, PageAllocator
from hotloop.cache.host import HostTier
from hotloop.cache.pool import KVPool, SequenceCache

__all__ = ["HostTier", "KVPool", "OutOfPages", "PageAllocator", "SequenceCache"]
