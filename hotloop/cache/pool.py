"""The paged KV caches of all layers, and one sequence's pages."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from hotloop.cache.allocator import PageAllocator
from hotloop.compat.torch_internals import mark_static
from hotloop.fake_impls.kv_cache_layouts import CACHE_DTYPES, FLOAT8
from hotloop.memory import check_fits


def map_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return a CPU tensor of zeros, whose memory the OS commits only when it is first written."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    storage = torch.frombuffer(memory, dtype=dtype).untyped_storage()
    # Not `view`: the compiler treats a mutated view differently from a tensor that is its own base.
    strides = torch.empty(shape, device="meta").stride()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def _create_static_zeros(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if device.type == "cpu":
        tensor = map_zeros(shape, dtype)
    else:
        tensor = torch.zeros(shape, dtype=dtype, device=device)
    mark_static(tensor)
    return tensor


class KVPool:
    """A [pages, page_size, heads, head_size] cache per layer for K, and for V unless `latent`.

    Each tensor is a separate allocation and is marked static, so compiled code writes it in place
    and CUDA graph trees do not copy it. Modify the tensors only in place.
    """

    @torch.inference_mode(False)  # inference tensors cannot be written outside inference mode
    def __init__(
        self,
        layers: int,
        pages: int,
        page_size: int,
        heads: int,
        head_size: int,
        dtype: torch.dtype,
        device: torch.device | str,
        latent: bool = False,
    ) -> None:
        sizes = dict(layers=layers, page_size=page_size, heads=heads, head_size=head_size)
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1, got {size}")
        if dtype not in CACHE_DTYPES:
            raise TypeError(f"dtype must be one of {CACHE_DTYPES}, got {dtype}")
        self.layers = layers
        self.pages = pages
        self.page_size = page_size
        self.heads = heads
        self.head_size = head_size
        self.dtype = dtype
        self.latent = latent
        self.page_bytes = math.prod(sizes.values()) * (1 if latent else 2) * dtype.itemsize
        check_fits("the KV pool", pages * self.page_bytes, device, "lower pages or kv_cache_tokens")
        self.allocator = PageAllocator(pages)
        self.saturated = torch.zeros((), dtype=torch.int64, device=device)
        mark_static(self.saturated)
        self.device = self.saturated.device

        def create_cache() -> Tensor:
            return _create_static_zeros((pages, page_size, heads, head_size), dtype, self.device)

        def create_scale() -> Tensor | None:
            if dtype not in FLOAT8:
                return None
            return _create_static_zeros((heads,), torch.float32, self.device).fill_(1)

        self.k = [create_cache() for _ in range(layers)]
        self.v = [None if latent else create_cache() for _ in range(layers)]
        self.k_scales = [create_scale() for _ in range(layers)]
        self.v_scales = [None if latent else create_scale() for _ in range(layers)]

    def new_sequence(self, prefix: Sequence[int] = ()) -> "SequenceCache":
        """Create a sequence that starts with the full pages `prefix`, and references each."""
        return SequenceCache(self, prefix)

    def copy_page(self, source: int, target: int) -> None:
        for cache in (*self.k, *self.v):
            if cache is not None:
                cache[target] = cache[source]


class SequenceCache:
    """The slots of one sequence: `len()` committed tokens, then `reserved` appended ones.

    `pages` is its row of the block table.
    """

    def __init__(self, pool: KVPool, prefix: Sequence[int] = ()) -> None:
        pool.allocator.retain(prefix)
        self.pool = pool
        self.pages = list(prefix)
        self.reserved = 0
        self._length = len(prefix) * pool.page_size

    def __len__(self) -> int:
        return self._length

    def append(self, count: int = 1) -> list[int]:
        """Reserve the next `count` slots and return them. `OutOfPages` changes nothing."""
        if count < 0:
            raise ValueError(f"count must not be negative, got {count}")
        pages = self.pages
        page_size = self.pool.page_size
        allocator = self.pool.allocator
        start = self._length + self.reserved
        end = start + count
        new_page_count = -(-end // page_size) - len(pages)
        # After a truncation, the last page may be both partial and shared: copy on write.
        needs_copy = count > 0 and start % page_size != 0 and allocator.is_shared(pages[-1])
        if needs_copy:
            new_page_count += 1
        new_pages = allocator.allocate(new_page_count)
        if needs_copy:
            self.pool.copy_page(pages[-1], new_pages[0])
            allocator.release([pages.pop()])
        pages += new_pages
        self.reserved += count
        return [
            pages[position // page_size] * page_size + position % page_size
            for position in range(start, end)
        ]

    def commit(self, count: int | None = None) -> None:
        """Add the first `count` reserved slots to the length: all of them by default."""
        count = self.reserved if count is None else count
        if not 0 <= count <= self.reserved:
            raise ValueError(f"count must be in [0, reserved={self.reserved}], got {count}")
        self._length += count
        self.reserved -= count

    def truncate(self, length: int) -> None:
        """Keep at most `length` committed tokens, drop all reserved slots, and release pages."""
        if length < 0:
            raise ValueError(f"length must not be negative, got {length}")
        self._length = min(self._length, length)
        self.reserved = 0
        page_count = -(-self._length // self.pool.page_size)
        # Last page first, so that a cached prefix is evicted from its end.
        self.pool.allocator.release(reversed(self.pages[page_count:]))
        del self.pages[page_count:]

    def free(self) -> None:
        """Release every page. The sequence is then empty, and a second call does nothing."""
        self.truncate(0)
