"""The host tier: eviction, and the order of its transfers among other work."""

import random

import pytest
import torch

from hotloop.cache import HostTier, KVPool


def create_pool(device, dtype=torch.float32, latent=False):
    return KVPool(2, 8, 4, 2, 8, dtype, device, latent)


def list_caches(pool):
    return [cache for cache in (*pool.k, *pool.v) if cache is not None]


def fill_page(pool, page, value):
    for cache in list_caches(pool):
        cache[page].fill_(value)


def page_equals(pool, page, value):
    return all((cache[page] == value).all() for cache in list_caches(pool))


def delay_stream(device):
    """Queue tens of milliseconds of work, so that what follows is queued before any of it runs."""
    if device.type == "cuda":
        torch.cuda._sleep(50_000_000)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_round_trip(device, dtype, latent):
    pool = create_pool(device, dtype, latent)
    originals = [cache.copy_(torch.randn(cache.shape)).float() for cache in list_caches(pool)]
    tier = HostTier(pool, 3)
    tier.offload("abc", [5, 0, 2])
    tier.restore("ca", [0, 7])
    for cache, original in zip(list_caches(pool), originals, strict=True):
        assert torch.equal(cache.float(), original[[2, 1, 2, 3, 4, 5, 6, 5]])
    assert torch.equal(tier.read("b")[0, :, 1].float(), originals[1][0].cpu())


def test_least_recently_used_is_evicted(device):
    tier = HostTier(create_pool(device), 3)

    def list_stored_keys():
        return "".join(key for key in "abcdefghi" if key in tier)

    tier.offload("abc", [0, 1, 2])
    tier.restore("a", [3])
    tier.offload("d", [0])
    assert list_stored_keys() == "acd"
    tier.offload("e", [0], protect="c")
    assert list_stored_keys() == "cde"
    tier.offload("fghi", [0, 1, 2, 3], protect="d")
    assert list_stored_keys() == "dhi"
    tier.clear()
    assert len(tier) == 0


def test_offload_waits_for_the_write_and_frees_the_page_immediately(device):
    tier = HostTier(pool := create_pool(device), 2)
    tier.offload("w", [0])
    delay_stream(device)
    fill_page(pool, 3, 7)
    tier.offload("a", [3])
    fill_page(pool, 3, 8)
    assert (tier.read("a") == 7).all()


def test_restore_follows_an_earlier_write(device):
    tier = HostTier(pool := create_pool(device), 2)
    fill_page(pool, 0, 2)
    tier.offload("a", [0])
    tier.restore("a", [1])
    delay_stream(device)
    fill_page(pool, 3, 1)
    tier.restore("a", [3])
    assert page_equals(pool, 3, 2)


@pytest.mark.parametrize("staging_bytes", [1, 5 << 10, 1 << 20])
def test_transfers_back_to_back(device, staging_bytes):
    """Random copies through 1, 5 or 6 staging pages, all queued before the first one runs."""
    tier = HostTier(pool := create_pool(device), 6, staging_bytes)
    device_values = [0] * 8
    host_values = {}
    rng = random.Random(0)
    tier.offload("w", [0])
    tier.restore("w", [0])
    delay_stream(device)
    for step in range(1, 40):
        pages = rng.sample(range(8), rng.randint(1, 4))
        if step % 3:
            for page in pages:
                device_values[page] = 10 * step + page
                fill_page(pool, page, device_values[page])
            keys = rng.sample(range(9), len(pages))
            tier.offload(keys, pages)
            host_values |= {key: device_values[page] for key, page in zip(keys, pages, strict=True)}
        else:
            keys = rng.choices([key for key in host_values if key in tier], k=len(pages))
            tier.restore(keys, pages)
            for key, page in zip(keys, pages, strict=True):
                device_values[page] = host_values[key]
    assert all(page_equals(pool, page, value) for page, value in enumerate(device_values))
    assert all((tier.read(key) == host_values[key]).all() for key in host_values if key in tier)


def test_invalid_calls_change_nothing(device):
    tier = HostTier(pool := create_pool(device), 1)
    fill_page(pool, 0, 1)
    tier.offload("a", [0])
    with pytest.raises(IndexError, match="pages"):
        tier.offload("b", [8])
    with pytest.raises(ValueError, match="2 keys for 1 pages"):
        tier.offload("bc", [0])
    with pytest.raises(KeyError):
        tier.restore("ab", [1, 2])
    assert "a" in tier and page_equals(pool, 1, 0)
    tier.close()
    with pytest.raises(RuntimeError, match="closed"):
        tier.offload("a", [0])


@pytest.mark.gpu
def test_transfers_do_not_block_the_host(device):
    tier = HostTier(create_pool(device), 4, staging_bytes=1)
    for _ in range(2):  # the first pass compiles the kernels and fills torch's pinned cache
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        after_sleep = torch.cuda.current_stream().record_event()
        tier.offload("ab", [0, 1])
        tier.restore("ab", [2, 3])
    assert not after_sleep.query()
