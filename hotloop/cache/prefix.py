"""The prefix cache: finds the pages, on the device or in the host tier, that hold a prefix."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence

from hotloop.cache.allocator import OutOfPages
from hotloop.cache.host import HostTier
from hotloop.cache.pool import KVPool


class PrefixCache:
    """An index of full pages, keyed by a hash of all tokens up to the end of the page.

    An indexed page without references counts as free. When the allocator evicts it, its contents
    are offloaded to `host_tier`, if there is one.
    """

    def __init__(self, pool: KVPool, host_tier: HostTier | None = None) -> None:
        self._allocator = pool.allocator
        self._page_size = pool.page_size
        self._host_tier = host_tier
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._protected_hashes: list[bytes] = []  # in the host tier, and about to be restored

    def extend_hashes(
        self, hashes: list[bytes], tokens: "array[int]", page_count: int, salt: bytes
    ) -> None:
        """Append to `hashes` until it covers `page_count` pages. Only equal salts can match."""
        page_size = self._page_size
        page_hash = hashes[-1] if hashes else salt
        for start in range(len(hashes) * page_size, page_count * page_size, page_size):
            page_tokens = tokens[start : start + page_size]
            page_hash = hashlib.sha256(page_hash + page_tokens.tobytes()).digest()
            hashes.append(page_hash)

    def insert_pages(self, hashes: Sequence[bytes], pages: Sequence[int]) -> None:
        """Index referenced pages. The kernels that write them may still be queued."""
        new_entries = {
            page_hash: page
            for page_hash, page in zip(hashes, pages, strict=True)
            if page_hash not in self._page_by_hash
        }
        if new_entries:
            self._page_by_hash.update(new_entries)
            self._hash_by_page.update(zip(new_entries.values(), new_entries, strict=True))
            self._allocator.keep(new_entries.values())
            self._allocator.on_evict = self._offload_evicted_pages

    def match_and_allocate(
        self, hashes: Sequence[bytes], page_count: int, reserved_count: int = 0
    ) -> tuple[list[int], int]:
        """Return `page_count` referenced pages, and how many of the first ones match `hashes`.

        Raises `OutOfPages`, and allocates nothing, unless `reserved_count` pages stay free.
        """
        allocator = self._allocator
        matches = self._match_prefix(hashes)
        device_pages = [page for page in matches if page is not None]
        host_hashes = [hashes[index] for index, page in enumerate(matches) if page is None]
        required_count = page_count - len(device_pages)
        unreferenced_count = sum(allocator.references(page) == 0 for page in device_pages)
        free_count = allocator.free_pages - unreferenced_count
        if required_count + reserved_count > free_count:
            raise OutOfPages(
                f"cannot allocate {required_count} KV pages: free_pages={free_count},"
                f" reserved_pages={reserved_count}"
            )

        allocator.retain(device_pages)
        new_pages: list[int] = []
        self._protected_hashes = host_hashes
        try:
            new_pages = allocator.allocate(required_count)
            if self._host_tier is not None and host_hashes:
                restored_pages = new_pages[: len(host_hashes)]
                self._host_tier.restore(host_hashes, restored_pages)
                self.insert_pages(host_hashes, restored_pages)
        except BaseException:
            allocator.release(device_pages + new_pages)
            raise
        finally:
            self._protected_hashes = []
        unused_pages = iter(new_pages)
        matched_pages = [next(unused_pages) if page is None else page for page in matches]
        return [*matched_pages, *unused_pages], len(matches)

    def discard_pages(self, pages: Iterable[int]) -> None:
        """Remove any of `pages` that are indexed."""
        indexed_pages = [page for page in pages if page in self._hash_by_page]
        self._remove_entries(indexed_pages)
        self._allocator.forget(indexed_pages)

    def discard_hashes(self, hashes: Sequence[bytes]) -> None:
        """Remove `hashes` from the index and from the host tier."""
        index = self._page_by_hash
        self.discard_pages([index[page_hash] for page_hash in hashes if page_hash in index])
        if self._host_tier is not None:
            self._host_tier.discard(hashes)

    def clear(self) -> None:
        self.discard_pages(self._hash_by_page)
        if self._host_tier is not None:
            self._host_tier.clear()
        if self._allocator.on_evict == self._offload_evicted_pages:
            self._allocator.on_evict = None

    def _match_prefix(self, hashes: Sequence[bytes]) -> list[int | None]:
        """Return the page of each leading hash that is cached, or None if it is on the host."""
        matches: list[int | None] = []
        for page_hash in hashes:
            page = self._page_by_hash.get(page_hash)
            if page is None and (self._host_tier is None or page_hash not in self._host_tier):
                break
            matches.append(page)
        return matches

    def _remove_entries(self, pages: list[int]) -> list[bytes]:
        hashes = [self._hash_by_page.pop(page) for page in pages]
        for page_hash in hashes:
            del self._page_by_hash[page_hash]
        return hashes

    def _offload_evicted_pages(self, pages: list[int]) -> None:
        pages = [page for page in pages if page in self._hash_by_page]
        hashes = self._remove_entries(pages)
        if self._host_tier is not None:
            self._host_tier.offload(hashes, pages, protect=self._protected_hashes)
