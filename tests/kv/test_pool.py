"""The page allocator and the sequences that allocate from it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotloop.cache import KVPool, OutOfPages, PageAllocator

ACTIONS = st.sampled_from(["append", "append", "truncate", "fork"])


def test_page_is_free_after_its_last_release():
    allocator = PageAllocator(3)
    pages = allocator.allocate(2)
    allocator.retain(pages[:1])
    allocator.release(pages)
    assert allocator.free_pages == 2
    assert pages[0] not in allocator.allocate(2)


def test_invalid_calls_change_nothing():
    allocator = PageAllocator(3)
    first, second = allocator.allocate(2)
    with pytest.raises(OutOfPages):
        allocator.allocate(2)
    with pytest.raises(ValueError, match="cannot release 2 references"):
        allocator.release([first, second, second])
    with pytest.raises(ValueError, match="neither referenced nor cached"):
        allocator.retain([first, 2])
    with pytest.raises(IndexError):
        allocator.release([-1])
    assert [allocator.references(page) for page in range(3)] == [1, 1, 0]


def test_cached_pages_are_evicted_last_in_order_of_release():
    allocator = PageAllocator(5)
    evicted = []
    allocator.on_evict = evicted.extend
    a, b, c, d = allocator.allocate(4)
    allocator.keep([a, b, c, d])
    allocator.release([c, b, a, d])
    assert allocator.free_pages == 5
    allocator.retain([c])
    allocator.forget([d])
    assert set(allocator.allocate(3)) == {4, d, b}
    assert evicted == [b]


def test_append_reserves_commit_advances_truncate_never_grows():
    pool = KVPool(1, 3, 4, 1, 2, torch.float32, "cpu")
    cache = pool.new_sequence()
    assert cache.append(3) + cache.append(2) == [0, 1, 2, 3, 4]
    assert len(cache) == 0
    cache.commit(4)
    with pytest.raises(ValueError, match="reserved"):
        cache.commit(2)
    with pytest.raises(OutOfPages):
        cache.append(8)
    assert (len(cache), cache.reserved, pool.allocator.free_pages) == (4, 1, 1)
    cache.truncate(100)
    assert (len(cache), cache.reserved, pool.allocator.free_pages) == (4, 0, 2)
    cache.free()
    cache.free()
    assert (len(cache), pool.allocator.free_pages) == (0, 3)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(ACTIONS, st.integers(0, 3), st.integers(0, 7))))
def test_sequences_that_share_pages_never_see_each_others_writes(actions):
    pool = KVPool(1, 12, 3, 1, 1, torch.float32, "cpu", latent=True)
    values = pool.k[0].view(-1)
    sequences = [(pool.new_sequence(), [])]
    for write_id, (action, sequence_index, count) in enumerate(actions, 1):
        cache, tokens = sequences[sequence_index % len(sequences)]
        if action == "append" and pool.allocator.free_pages > 3:
            values[cache.append(count)] = write_id
            cache.commit()
            tokens += [write_id] * count
        elif action == "truncate":
            cache.truncate(count)
            del tokens[count:]
        elif action == "fork":
            full_page_count = len(cache) // 3
            sequences.append(
                (pool.new_sequence(cache.pages[:full_page_count]), tokens[: 3 * full_page_count])
            )
    for cache, tokens in sequences:
        assert pool.k[0][cache.pages].flatten()[: len(cache)].tolist() == tokens
        cache.free()
    assert pool.allocator.free_pages == 12


def test_only_an_fp8_pool_has_scales():
    fp8_pool = KVPool(2, 1, 1, 3, 1, torch.float8_e4m3fn, "cpu", latent=True)
    assert fp8_pool.k_scales[1].tolist() == [1, 1, 1]
    assert fp8_pool.v == fp8_pool.v_scales == [None, None]
    assert KVPool(2, 1, 1, 3, 1, torch.bfloat16, "cpu").k_scales == [None, None]
