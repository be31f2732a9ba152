"""Reference-counted allocation of a pool's pages."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable


class OutOfPages(RuntimeError):
    """An allocation needs more pages than are free. No page was allocated."""


class PageAllocator:
    """Allocates page indices and counts the references to each. Thread-safe.

    A page that `keep` marks as cached retains its contents after its last release. It then counts
    as free, but is evicted only when the free list is empty, least recently released first. Until
    then, `retain` can reference it again.
    """

    def __init__(self, pages: int) -> None:
        if pages < 1:
            raise ValueError(f"pages must be at least 1, got {pages}")
        self.total_pages = pages
        # `allocate` calls this with the cached pages that it evicts, before they are overwritten.
        self.on_evict: Callable[[list[int]], None] | None = None
        self._reference_counts = [0] * pages
        self._free_list = list(reversed(range(pages)))
        self._cached_pages: set[int] = set()
        self._evictable_pages: OrderedDict[int, None] = OrderedDict()  # cached and unreferenced
        self._lock = threading.RLock()

    @property
    def free_pages(self) -> int:
        """The number of unreferenced pages, cached ones included."""
        # No lock: a forked child may have inherited it in the locked state.
        return len(self._free_list) + len(self._evictable_pages)

    def references(self, page: int) -> int:
        """Return the reference count of `page`."""
        if not 0 <= page < self.total_pages:
            raise IndexError(f"page must be in [0, {self.total_pages}), got {page}")
        return self._reference_counts[page]

    def is_shared(self, page: int) -> bool:
        """Return whether `page` is cached or has several references, so it must not be written."""
        return self.references(page) > 1 or page in self._cached_pages

    def allocate(self, count: int) -> list[int]:
        """Return `count` pages with one reference each, or raise `OutOfPages`."""
        if count < 0:
            raise ValueError(f"count must not be negative, got {count}")
        with self._lock:
            if count > self.free_pages:
                raise OutOfPages(f"cannot allocate {count} KV pages: free_pages={self.free_pages}")
            if count > len(self._free_list):
                self._evict_pages(count - len(self._free_list))
            pages = [self._free_list.pop() for _ in range(count)]
            for page in pages:
                self._reference_counts[page] = 1
            return pages

    def retain(self, pages: Iterable[int]) -> None:
        """Add a reference to each page, which must be referenced or cached."""
        with self._lock:
            for page in self._check_allocated(pages):
                self._reference_counts[page] += 1
                self._evictable_pages.pop(page, None)

    def release(self, pages: Iterable[int]) -> None:
        """Remove a reference from each page. Cached pages are later evicted in this order."""
        with self._lock:
            release_counts = Counter(pages)
            for page, count in release_counts.items():
                if self.references(page) < count:
                    raise ValueError(
                        f"cannot release {count} references to page {page}:"
                        f" its reference count is {self.references(page)}"
                    )
            for page, count in release_counts.items():
                self._reference_counts[page] -= count
                if self._reference_counts[page]:
                    continue
                if page in self._cached_pages:
                    self._evictable_pages[page] = None
                else:
                    self._free_list.append(page)

    def keep(self, pages: Iterable[int]) -> None:
        """Mark referenced pages as cached."""
        with self._lock:
            self._cached_pages.update(self._check_allocated(pages))

    def forget(self, pages: Iterable[int]) -> None:
        """Unmark cached pages, without calling `on_evict`."""
        with self._lock:
            for page in pages:
                self._cached_pages.discard(page)
                if page in self._evictable_pages:
                    del self._evictable_pages[page]
                    self._free_list.append(page)

    def _evict_pages(self, count: int) -> None:
        pages = [self._evictable_pages.popitem(last=False)[0] for _ in range(count)]
        self._cached_pages.difference_update(pages)
        try:
            if self.on_evict:
                self.on_evict(pages)
        finally:
            self._free_list += reversed(pages)

    def _check_allocated(self, pages: Iterable[int]) -> list[int]:
        pages = list(pages)
        for page in pages:
            if not self.references(page) and page not in self._cached_pages:
                raise ValueError(f"page {page} is neither referenced nor cached")
        return pages
