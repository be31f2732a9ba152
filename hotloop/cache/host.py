"""The host tier: KV pages offloaded to pinned host memory."""

import contextlib
import itertools
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from hotloop import ops
from hotloop.cache.pool import KVPool, map_zeros
from hotloop.cuda_graph import get_private_stream
from hotloop.memory import check_fits

Key = Hashable


class HostTier:
    """Stores up to `pages` pages of `pool` by key, and evicts the least recently used.

    `offload` and `restore` are ordered on the current stream and never wait for the device: a page
    may be freed or overwritten right after `offload`, and read right after `restore`. Only a fast
    copy between the pool and a device ring buffer of `staging_bytes` runs on the current stream.
    The copy engines transfer the staged pages on a side stream. Not thread-safe.
    """

    def __init__(self, pool: KVPool, pages: int, staging_bytes: int = 256 << 20) -> None:
        if pages < 1:
            raise ValueError(f"pages must be at least 1, got {pages}")
        check_fits(
            "the host tier", pages * pool.page_bytes, "cpu", "lower pages or host_cache_tokens"
        )
        self.pool = pool
        self.capacity = pages
        # Called with the arguments of every `copy_pages`, so that other ranks can repeat the copy.
        self.on_copy: Callable[[list[int], list[int], bool], None] | None = None
        self._host_page_indices: OrderedDict[Key, int] = OrderedDict()  # least recently used first
        self._free_host_pages = list(reversed(range(pages)))
        self._v_caches = None if pool.latent else [v for v in pool.v if v is not None]

        cache_count = 1 if pool.latent else 2
        page_shape = cache_count, pool.page_size, pool.layers, pool.heads, pool.head_size
        staging_count = max(min(staging_bytes // pool.page_bytes, pages), 1)
        with torch.inference_mode(False):
            # Not `pin_memory`, which rounds up to a power of two and never frees the memory.
            self._host_pages = map_zeros((pages, *page_shape), pool.dtype)
            self.staging_pages = torch.empty(
                staging_count, *page_shape, dtype=pool.dtype, device=pool.device
            )
        self._staging_head = 0
        # For each staging page, the event that follows its last use.
        self._staging_events: list[torch.cuda.Event | None] = [None] * staging_count
        self._copy_stream: torch.cuda.Stream | None = None
        if pool.device.type == "cuda":
            self._copy_stream = get_private_stream(pool.device, "host_tier")
            # Queued kernels may still use the staging memory as another, freed tensor.
            allocated = torch.cuda.current_stream(pool.device).record_event()
            self._staging_events = [allocated] * staging_count
            with torch.cuda.device(pool.device):
                address, byte_count = self._host_pages.data_ptr(), self._host_pages.nbytes
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, byte_count, 0))
        self._finalizer = weakref.finalize(
            self,
            _release_memory,
            self._host_pages,
            self.staging_pages,
            self._copy_stream,
            os.getpid(),
        )
        self._finalizer.atexit = False

    def __len__(self) -> int:
        return len(self._host_page_indices)

    def __contains__(self, key: Key) -> bool:
        return key in self._host_page_indices

    def offload(
        self, keys: Sequence[Key], pages: Sequence[int], protect: Collection[Key] = ()
    ) -> None:
        """Store each of the pool's `pages` under its key. Keys in `protect` are not evicted.

        If the capacity is too small for all pages, the last ones are stored.
        """
        self._check_arguments(keys, pages)
        page_by_key = dict(zip(keys, pages, strict=True))
        self.discard(page_by_key)
        protected_keys = {key for key in protect if key in self}
        dropped_count = max(len(page_by_key) + len(protected_keys) - self.capacity, 0)
        stored_keys = list(page_by_key)[dropped_count:]
        evictable_keys = (key for key in self._host_page_indices if key not in protected_keys)
        eviction_count = max(len(stored_keys) - len(self._free_host_pages), 0)
        self.discard(list(itertools.islice(evictable_keys, eviction_count)))
        host_indices = sorted(self._free_host_pages.pop() for _ in stored_keys)
        try:
            self.copy_pages(host_indices, [page_by_key[key] for key in stored_keys], to_host=True)
        except BaseException:
            self._free_host_pages += host_indices
            raise
        self._host_page_indices.update(zip(stored_keys, host_indices, strict=True))

    def restore(self, keys: Sequence[Key], pages: Sequence[int]) -> None:
        """Copy each key's contents into its page of the pool, and mark the key as recently used."""
        self._check_arguments(keys, pages)
        if len(set(pages)) != len(pages):
            raise ValueError("pages must not contain duplicates")
        copies = sorted(
            (self._host_page_indices[key], page) for key, page in zip(keys, pages, strict=True)
        )
        host_indices = [host_index for host_index, _ in copies]
        self.copy_pages(host_indices, [page for _, page in copies], to_host=False)
        for key in keys:
            self._host_page_indices.move_to_end(key)

    def read(self, key: Key) -> Tensor:
        """Wait for transfers, then return a page: [2 (1 if latent), page_size, layers, H, D]."""
        self.synchronize()
        return self._host_pages[self._host_page_indices[key]].clone()

    def discard(self, keys: Iterable[Key]) -> None:
        """Remove any of `keys` that are stored."""
        host_indices = [self._host_page_indices.pop(key) for key in keys if key in self]
        self._free_host_pages += reversed(host_indices)

    def clear(self) -> None:
        self.discard(list(self._host_page_indices))

    def synchronize(self) -> None:
        """Block until all queued transfers have completed."""
        if self._copy_stream is not None:
            self._copy_stream.synchronize()

    def close(self) -> None:
        """Wait for transfers and free the memory. Garbage collection does the same."""
        self.clear()
        self._finalizer()
        self._host_pages = self.staging_pages = torch.empty(0)

    def copy_pages(self, host_indices: list[int], pages: list[int], to_host: bool) -> None:
        """Queue copies between host pages and the pool's `pages`, without updating any key."""
        if self.on_copy:
            self.on_copy(host_indices, pages, to_host)
        pool = self.pool
        copy_stream = self._copy_stream
        compute_stream = None if copy_stream is None else torch.cuda.current_stream(pool.device)
        first_slots = torch.tensor(
            [page * pool.page_size for page in pages],
            device="cpu",
            pin_memory=copy_stream is not None,
        ).to(pool.device, non_blocking=True)

        def copy_on_device(staged: Tensor, chunk: slice) -> None:
            v_pages = None if pool.latent else staged[:, 1]
            copy_op = ops.gather_pages if to_host else ops.scatter_pages
            copy_op(pool.k, self._v_caches, first_slots[chunk], staged[:, 0], v_pages)

        def transfer_pages(staged: Tensor, chunk: slice) -> None:
            with torch.cuda.stream(copy_stream) if copy_stream else contextlib.nullcontext():
                for offset, host_index, count in _find_consecutive_runs(host_indices[chunk]):
                    staging_pages = staged[offset : offset + count]
                    host_pages = self._host_pages[host_index : host_index + count]
                    if to_host:
                        host_pages.copy_(staging_pages, non_blocking=True)
                    else:
                        staging_pages.copy_(host_pages, non_blocking=True)

        stages = [(copy_on_device, compute_stream), (transfer_pages, copy_stream)]
        if not to_host:
            stages.reverse()
        staging_count = len(self.staging_pages)
        # A quarter of the ring buffer at a time, so that one chunk fills while another drains.
        max_chunk_size = max(staging_count // 4, 1)
        start = 0
        while start < len(pages):
            count = min(len(pages) - start, staging_count - self._staging_head, max_chunk_size)
            staging_range = slice(self._staging_head, self._staging_head + count)
            for run_stage, stream in stages:
                for event in set(self._staging_events[staging_range]):
                    if stream is not None and event is not None:
                        stream.wait_event(event)
                run_stage(self.staging_pages[staging_range], slice(start, start + count))
                if stream is not None:
                    self._staging_events[staging_range] = [stream.record_event()] * count
            start += count
            self._staging_head = staging_range.stop % staging_count

    def _check_arguments(self, keys: Sequence[Key], pages: Sequence[int]) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("the host tier is closed")
        if len(keys) != len(pages):
            raise ValueError(f"got {len(keys)} keys for {len(pages)} pages")
        if not all(0 <= page < self.pool.pages for page in pages):
            raise IndexError(f"pages must be in [0, {self.pool.pages})")


def _find_consecutive_runs(indices: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yield the offset in `indices`, the first value and the length of each consecutive run."""
    for _, group in itertools.groupby(enumerate(indices), lambda item: item[1] - item[0]):
        run = list(group)
        offset, first_index = run[0]
        yield offset, first_index, len(run)


def _release_memory(
    host_pages: Tensor, staging_pages: Tensor, copy_stream: torch.cuda.Stream | None, pid: int
) -> None:
    """Wait for transfers and unpin `host_pages`. Both tensors stay allocated until this returns."""
    if copy_stream is not None and os.getpid() == pid:  # a forked child cannot use CUDA
        copy_stream.synchronize()
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(host_pages.data_ptr()))
