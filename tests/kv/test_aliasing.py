"""An op whose input is a view of a tensor that it writes reads that input before any write."""

import pytest
import torch

from hotloop import ops

HEAD_COUNT, HEAD_SIZE = 8, 128


@pytest.fixture(
    params=[("cpu", 8), pytest.param(("cuda", 16384), marks=pytest.mark.gpu)], ids=["cpu", "cuda"]
)
def slots(request):
    """Slots 1 to T. On a GPU there are enough for several waves of programs, which would race."""
    device, token_count = request.param
    return torch.arange(1, token_count + 1, device=device)


def create_tensor(slots, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=slots.device)


def create_cache(slots, head_count=HEAD_COUNT):
    return create_tensor(slots, len(slots) + 1, head_count, HEAD_SIZE)


def create_identity_rotation(slots, rotary_size):
    """Return `positions` and `cos_sin` that rotate by an angle of 0."""
    cos_sin = torch.tensor([[1.0, 0.0]], device=slots.device).repeat_interleave(rotary_size // 2, 1)
    return torch.zeros_like(slots), cos_sin


def shift_by_one_slot(cache):
    return torch.cat([cache[:1], cache[:-1]])


@pytest.mark.parametrize("is_swapped", [False, True], ids=["same_cache", "other_cache"])
def test_write_kv_from_views_of_the_caches(slots, is_swapped):
    k_cache, v_cache = create_cache(slots), create_cache(slots)
    k, v = (v_cache[:-1], k_cache[:-1]) if is_swapped else (k_cache[:-1], v_cache[:-1])
    ops.write_kv(k.clone(), v.clone(), k_cache.clone(), v_cache.clone(), slots)  # the same layouts
    expected_k, expected_v = k.clone(), v.clone()
    ops.write_kv(k, v, k_cache, v_cache, slots)
    assert torch.equal(k_cache[1:], expected_k)
    assert torch.equal(v_cache[1:], expected_v)


def test_rope_write_kv_from_views_of_the_caches(slots):
    k_cache, v_cache = create_cache(slots), create_cache(slots)
    expected_q = v_cache[:-1].clone()
    expected_k, expected_v = shift_by_one_slot(k_cache), shift_by_one_slot(v_cache)
    positions, cos_sin = create_identity_rotation(slots, HEAD_SIZE)
    q = ops.rope_write_kv(
        v_cache[:-1], k_cache[:-1], v_cache[:-1], positions, cos_sin, k_cache, v_cache, slots
    )
    assert torch.equal(q, expected_q)
    assert torch.equal(k_cache, expected_k)
    assert torch.equal(v_cache, expected_v)


def test_mla_write_kv_from_a_view_of_the_cache(slots):
    latent_size, rotary_size, nope_size = 96, 32, 16
    cache = create_cache(slots, head_count=1)
    expected = cache.clone()
    q = create_tensor(slots, len(slots), 1, nope_size + rotary_size)
    weights = create_tensor(slots, 1, latent_size, nope_size), create_tensor(slots, latent_size)
    rotation = create_identity_rotation(slots, rotary_size)
    ops.mla_write_kv(q, cache[:-1, 0].clone(), *weights, *rotation, expected, slots)
    ops.mla_write_kv(q, cache[:-1, 0], *weights, *rotation, cache, slots)
    assert torch.equal(cache, expected)


def test_scatter_pages_from_a_view_of_the_cache(slots):
    cache = create_cache(slots)
    expected = shift_by_one_slot(cache)
    ops.scatter_pages([cache], None, slots, cache[:-1, None, None], None)
    assert torch.equal(cache, expected)


def test_gather_pages_into_a_view_of_the_cache(slots):
    cache = create_cache(slots)
    expected = shift_by_one_slot(cache)
    ops.gather_pages([cache], None, slots - 1, cache[1:, None, None], None)
    assert torch.equal(cache, expected)
