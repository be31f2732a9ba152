"""The KV pages and lengths of all running sequences."""

import itertools
import secrets
from array import array
from dataclasses import dataclass, field

import numpy as np

from hotloop.cache import HostTier, KVPool, SequenceCache
from hotloop.cache.prefix import PrefixCache
from hotloop.engine.step import IntArray


@dataclass(slots=True)
class CacheKey:
    """Identifies a sequence's pages in the prefix cache. It outlives a preemption.

    If `is_shared`, all sequences with the same `salt` can match its pages. Otherwise only it can.
    """

    tokens: "array[int]"  # the token at each position; the owner appends to it
    is_shared: bool
    salt: bytes = b""
    page_hashes: list[bytes] = field(default_factory=list)  # computed on demand


class KVCacheManager:
    """Gives each running sequence a row of `block_table`, and tracks two lengths per row.

    `allocate` advances `lengths` when a step is scheduled. `commit` advances `committed_lengths`
    once that step has written its tokens. `rollback` discards the tokens between the two.
    """

    def __init__(
        self, pool: KVPool, host_tier: HostTier | None, row_count: int, max_length: int
    ) -> None:
        self.page_size = pool.page_size
        self.block_table = np.zeros((row_count, -(-max_length // pool.page_size)), np.int32)
        self.block_table_version = 0  # incremented whenever a row gains pages
        self.lengths = np.zeros(row_count, np.int64)
        self.committed_lengths = np.zeros(row_count, np.int64)
        # Rows are reused while steps are in flight, so `commit` needs an id that is not.
        self.sequence_ids = np.full(row_count, -1, np.int64)
        self._next_sequence_id = itertools.count()
        self._allocator = pool.allocator
        self._prefix_cache = PrefixCache(pool, host_tier)
        self._free_rows = list(reversed(range(row_count)))
        self._capacities = np.zeros(row_count, np.int64)  # in tokens
        self._keys: list[CacheKey | None] = [None] * row_count
        self._matched_page_counts = [0] * row_count

    @property
    def has_free_row(self) -> bool:
        return bool(self._free_rows)

    def add_sequence(
        self, key: CacheKey, reserved_page_count: int = 0, max_cached_length: int | None = None
    ) -> int:
        """Get pages for all of `key.tokens`, and return a row whose length is the cached prefix.

        Raises `OutOfPages`, and changes nothing, unless `reserved_page_count` pages stay free.
        """
        # The last token is always computed, for its logits.
        last_page = (len(key.tokens) - 1) // self.page_size
        matchable_count = last_page
        if max_cached_length is not None:
            matchable_count = min(last_page, max_cached_length // self.page_size)
        if key.is_shared:
            self._extend_hashes(key, matchable_count)
        pages, matched_count = self._prefix_cache.match_and_allocate(
            key.page_hashes[:matchable_count], last_page + 1, reserved_page_count
        )
        return self._assign_row(key, pages, matched_count * self.page_size, matched_count)

    def adopt_sequence(self, cache: SequenceCache, key: CacheKey | None) -> int:
        """Move the pages of `cache`, and capacity for one more token, to a row and return it.

        Without a `key` the pages are never cached. `OutOfPages` changes nothing.
        """
        cache.append(1)
        self._allocator.retain(cache.pages)
        row = self._assign_row(key, cache.pages, len(cache), matched_page_count=0)
        cache.free()
        return row

    def allocate(self, rows: IntArray, token_counts: IntArray | int) -> IntArray:
        """Append slots for `token_counts` tokens to `rows`, and return each row's first position.

        `OutOfPages` changes nothing.
        """
        starts = self.lengths[rows]
        ends = starts + token_counts
        (overflowing,) = (ends > self._capacities[rows]).nonzero()
        if len(overflowing):
            self._append_pages(rows[overflowing], ends[overflowing])
        self.lengths[rows] = ends
        return starts

    def get_slots(self, rows: IntArray, positions: IntArray) -> IntArray:
        """Return the slot of each allocated position. `rows` has an entry per position."""
        page_indices, offsets = np.divmod(positions, self.page_size)
        return self.block_table[rows, page_indices] * np.int64(self.page_size) + offsets

    def share_allocated_pages(self, row: int) -> None:
        """Insert the row's full pages into the prefix cache before they are committed.

        Each layer writes all of a step's keys and values before it attends, so even a sequence
        in the same step may match them.
        """
        first_page = int(self.committed_lengths[row]) // self.page_size
        self._insert_pages(row, first_page, int(self.lengths[row]))

    def commit(self, rows: IntArray, sequence_ids: IntArray, lengths: IntArray) -> None:
        """Mark the first `lengths` tokens as written, unless a row has another sequence by now."""
        is_current = self.sequence_ids[rows] == sequence_ids
        self.committed_lengths[rows[is_current]] = lengths[is_current]

    def rollback(self, row: int) -> None:
        """Discard the row's uncommitted tokens, with their pages and prefix-cache entries."""
        length = int(self.committed_lengths[row])
        pages = self.get_pages(row)
        self._prefix_cache.discard_pages(pages[length // self.page_size :])
        page_count = -(-length // self.page_size)
        self._allocator.release(reversed(pages[page_count:]))
        self.lengths[row] = length
        self._capacities[row] = page_count * self.page_size

    def free(self, row: int, cache_pages: bool) -> None:
        """Release the row. With `cache_pages`, its committed full pages enter the prefix cache."""
        if cache_pages:
            # Matched pages are skipped: the sequence that shared them may have been rolled back.
            first_page = self._matched_page_counts[row]
            self._insert_pages(row, first_page, int(self.committed_lengths[row]))
        # Last page first, so that a cached prefix is evicted from its end.
        self._allocator.release(reversed(self.get_pages(row)))
        self.sequence_ids[row] = -1
        self._keys[row] = None
        self._free_rows.append(row)

    def get_pages(self, row: int) -> list[int]:
        return self.block_table[row, : self._capacities[row] // self.page_size].tolist()

    def discard_cached_pages(self, key: CacheKey) -> None:
        self._prefix_cache.discard_hashes(key.page_hashes)

    def disable_caching_of_rows(self) -> None:
        """Keep all pages of the current sequences, also later ones, out of the prefix cache."""
        self._keys = [None] * len(self._keys)

    def clear_prefix_cache(self) -> None:
        self._prefix_cache.clear()

    def _assign_row(
        self, key: CacheKey | None, pages: list[int], length: int, matched_page_count: int
    ) -> int:
        row = self._free_rows.pop()
        self.block_table[row, : len(pages)] = pages
        self.block_table_version += 1
        self.lengths[row] = self.committed_lengths[row] = length
        self.sequence_ids[row] = next(self._next_sequence_id)
        self._capacities[row] = len(pages) * self.page_size
        self._keys[row] = key
        self._matched_page_counts[row] = matched_page_count
        return row

    def _append_pages(self, rows: IntArray, lengths: IntArray) -> None:
        old_counts = self._capacities[rows] // self.page_size
        new_counts = -(-lengths // self.page_size)
        added_counts = new_counts - old_counts
        ends = added_counts.cumsum()
        pages = self._allocator.allocate(int(ends[-1]))
        columns = np.arange(len(pages)) + (new_counts - ends).repeat(added_counts)
        self.block_table[rows.repeat(added_counts), columns] = pages
        self.block_table_version += 1
        self._capacities[rows] = new_counts * self.page_size

    def _insert_pages(self, row: int, first_page: int, length: int) -> None:
        if (key := self._keys[row]) is None:
            return
        page_count = min(length, len(key.tokens)) // self.page_size
        self._extend_hashes(key, page_count)
        pages = self.block_table[row, first_page:page_count].tolist()
        self._prefix_cache.insert_pages(key.page_hashes[first_page:page_count], pages)

    def _extend_hashes(self, key: CacheKey, page_count: int) -> None:
        salt = key.salt if key.is_shared else secrets.token_bytes(16)
        self._prefix_cache.extend_hashes(key.page_hashes, key.tokens, page_count, salt)
