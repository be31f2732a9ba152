"""Caches that are views of a pool, under Inductor: eager's bytes with no copy, or an error."""

import contextlib

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees
from torch._inductor.utils import run_and_get_code

from compile_tests.test_inductor import COPY_PATTERN
from hotloop import ops

E4M3 = torch.float8_e4m3fn

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def pass_pool(pool, layer):
    return (pool,)


def pass_k_and_v(pool, layer):
    return pool[layer].unbind()


def use_as_given(*caches):
    return caches


# The pool's dtype, what is passed to the compiled function, and the caches that it takes from that.
VIEWS = {
    "inside": (E4M3, pass_pool, lambda pool: (pool[3, 0], pool[3, 1])),
    "outside": (E4M3, pass_k_and_v, use_as_given),
    "outside, then inside": (E4M3, lambda pool, layer: (pool[layer],), lambda kv: kv.unbind()),
    "outside, then flattened": (
        E4M3,
        pass_k_and_v,
        lambda *kv: [cache.flatten(0, 1) for cache in kv],
    ),
    "outside, strided": (
        E4M3,
        lambda pool, layer: (pool[layer, :, 1:].flatten(1, 2),),
        lambda k: (k, None),
    ),
    "interleaved inside": (E4M3, pass_pool, lambda pool: pool[3].view(-1, 2, 4, 2, 8).unbind(1)),
    "interleaved, own identities": (
        E4M3,
        lambda pool, layer: [*map(torch.from_dlpack, pool[layer].view(-1, 2, 4, 2, 8).unbind(1))],
        use_as_given,
    ),
    "bytes outside": (
        torch.uint8,
        lambda pool, layer: pass_k_and_v(pool.view(E4M3), layer),
        use_as_given,
    ),
    "bytes inside": (torch.uint8, pass_k_and_v, lambda *kv: [cache.view(E4M3) for cache in kv]),
    "layer of bytes inside": (torch.uint8, pass_pool, lambda pool: pool[3].view(E4M3).unbind()),
}


def assert_correct_and_in_place(
    step, select_inputs, dtype, device, dynamic=None, allow_copies=False
):
    """`step(k, v, slots, *outside(pool, layer))`, for two layers and then for a larger pool."""
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    for pages, layer in (3, 3), (3, 1), (5, 2):
        shape = 5, 2, pages, 4, 2, 8 * dtype.itemsize
        initial_bytes = torch.randint(60, 70, shape, dtype=torch.uint8, device=device)
        pool, expected = initial_bytes.clone().view(dtype), initial_bytes.clone().view(dtype)
        k, v = (torch.randn(2, 2, 8, device=device) for _ in "kv")
        args = k, v, torch.tensor([7, 2], device=device)
        out, code = run_and_get_code(compiled, *args, *select_inputs(pool, layer))
        torch.testing.assert_close(
            out, step(*args, *select_inputs(expected, layer)), rtol=0, atol=0
        )
        assert not torch.equal(expected.view(torch.uint8), initial_bytes)
        assert torch.equal(pool.view(torch.uint8), expected.view(torch.uint8))
        assert code or layer != 3
        assert allow_copies or not COPY_PATTERN.search("\n".join(code)), code


def create_write_step(select_caches, write=ops.write_kv):
    def step(k, v, slots, *inputs):
        k_cache, v_cache = select_caches(*inputs)
        write(k, None if v_cache is None else v, k_cache, v_cache, slots)

    return step


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("view", VIEWS)
def test_write_kv(device, view, dynamic):
    dtype, select_inputs, select_caches = VIEWS[view]
    write = torch.ops.hotloop.write_kv if dynamic else ops.write_kv
    assert_correct_and_in_place(
        create_write_step(select_caches, write), select_inputs, dtype, device, dynamic
    )


@pytest.mark.parametrize("view", ["outside", "layer of bytes inside"])
def test_inference_mode(device, view):
    dtype, select_inputs, select_caches = VIEWS[view]
    with torch.inference_mode():
        assert_correct_and_in_place(create_write_step(select_caches), select_inputs, dtype, device)


def test_whole_pool_and_layer(device):
    def step(k, v, slots, pool):
        ops.write_kv(k, v, pool, None, slots, layer=3)

    assert_correct_and_in_place(step, pass_pool, E4M3, device)


@pytest.mark.parametrize("view", ["inside", "outside", "layer of bytes inside"])
def test_fused_write_then_attention(device, view):
    dtype, select_inputs, select_caches = VIEWS[view]
    cos_sin = torch.randn(8, 8, device=device)
    table = torch.tensor([[0, 1], [1, 0]], dtype=torch.int32, device=device)
    lengths = torch.tensor([8, 7], dtype=torch.int32, device=device)

    def step(k, v, slots, *inputs):
        caches = select_caches(*inputs)
        q = torch.ops.hotloop.rope_write_kv(k, k, v, slots, cos_sin, *caches, slots)
        return ops.paged_attention(q, *caches, table, lengths)

    assert_correct_and_in_place(step, select_inputs, dtype, device)


def create_difference_step(select_caches):
    def step(k, v, slots, *inputs):
        before = inputs[-1].clone()
        create_write_step(select_caches)(k, v, slots, *inputs)
        return inputs[-1] - before

    return step


@pytest.mark.parametrize("view", ["inside", "interleaved, own identities"])
def test_old_contents_outlive_the_write(device, view):
    _, select_inputs, select_caches = VIEWS[view]
    assert_correct_and_in_place(
        create_difference_step(select_caches),
        select_inputs,
        torch.float32,
        device,
        allow_copies=True,
    )


@pytest.mark.parametrize("view", ["outside", "outside, then inside", "outside, strided"])
def test_old_contents_of_an_offset_input_are_rejected(device, view):
    _, select_inputs, select_caches = VIEWS[view]
    with pytest.raises(Exception, match=r"earlier contents .* torch\.from_dlpack"):
        assert_correct_and_in_place(
            create_difference_step(select_caches), select_inputs, torch.float32, device
        )


def test_between_torch_ops_on_the_same_memory(device):
    _, select_inputs, select_caches = VIEWS["outside, then inside"]

    def step(k, v, slots, layer):
        layer.copy_(layer.flip(-1))
        create_write_step(select_caches)(k, v, slots, layer)
        layer[1, 0].neg_()
        create_write_step(select_caches)(v, k, slots + 1, layer)

    assert_correct_and_in_place(step, select_inputs, torch.float32, device, allow_copies=True)


@pytest.mark.parametrize("dynamic", [None, True])
def test_views_of_one_storage_are_written_twice_between_reads(device, dynamic):
    def step(k, v, slots, k_cache, v_cache):
        k, v = k.abs(), v.abs()  # above the pool's initial values
        maxima = [v_cache.amax(0)]
        for shift in 0, 1:
            ops.write_kv(k + shift, v + shift, k_cache, v_cache, slots)
            maxima += v_cache.amax(0), k_cache.amax(0)
        return maxima

    assert_correct_and_in_place(
        step, pass_k_and_v, torch.float32, device, dynamic, allow_copies=True
    )


def test_views_of_one_storage_are_written_twice_without_a_copy(device):
    def step(k, v, slots, k_cache, v_cache):
        ops.write_kv(k, v, k_cache, v_cache, slots)
        ops.write_kv(k[:1], v[:1], v_cache, k_cache, slots[:1])

    assert_correct_and_in_place(step, pass_k_and_v, E4M3, device)


def test_a_copy_written_after_its_original_stays_distinct(device):
    def step(k, v, slots, pool):
        copy = pool.clone()
        ops.write_kv(k, v, pool, None, slots, layer=1)
        ops.write_kv(v, k, *copy[1], slots)
        return copy

    assert_correct_and_in_place(step, pass_pool, torch.float32, device, allow_copies=True)


def test_export_is_functionalized(device):
    class LaunchCommand(torch.nn.Module):
        def forward(self, k, slots, pool):
            ops.write_kv(k, -k, *pool[1].view(E4M3), slots)

    pool = torch.zeros(2, 2, 4, 1, 8, dtype=torch.uint8, device=device)
    k, slots = torch.randn(1, 8, device=device), torch.tensor([2], device=device)
    program = torch.export.export(LaunchCommand(), (k, slots, pool.clone())).run_decompositions()
    LaunchCommand()(k, slots, expected := pool.clone())
    program.module()(k, slots, pool)
    assert pool.any() and torch.equal(pool, expected)


@pytest.mark.parametrize("view_location", ["inside", "outside"])
def test_lists_of_layers(device, view_location):
    pages = torch.zeros(2, 1, 4, 2, 2, 8, device=device).to(E4M3)

    def select_layers(pool, layer):
        return list(pool[layer : layer + 2, 0]), list(pool[layer : layer + 2, 1])

    def step(k, v, slots, *inputs):
        k_layers, v_layers = select_layers(*inputs, 2) if view_location == "inside" else inputs
        ops.gather_pages(k_layers, v_layers, slots[1:], pages[0], pages[1])
        ops.scatter_pages(v_layers, k_layers, slots[:1], pages[0], pages[1])

    assert_correct_and_in_place(
        step, pass_pool if view_location == "inside" else select_layers, E4M3, device
    )


@pytest.mark.parametrize(
    ("dynamic", "mode"),
    [(None, contextlib.nullcontext), (True, contextlib.nullcontext), (None, torch.inference_mode)],
)
def test_interleaved_inputs_are_rejected(device, dynamic, mode):
    compiled = torch.compile(torch.ops.hotloop.write_kv, fullgraph=True, dynamic=dynamic)
    with mode():
        pool, k = torch.zeros(3, 2, 4, 2, 8, device=device), torch.ones(1, 2, 8, device=device)
        with pytest.raises(Exception, match=r"writes k_cache, .* torch\.from_dlpack"):
            compiled(k, k, *pool.unbind(1), torch.tensor([5], device=device))
    assert not pool.any()


def test_reinterpreted_temporary_is_rejected(device):
    def step(k, slots):
        pool = torch.zeros(2, 4, 2, 8, dtype=torch.uint8, device=device)
        ops.write_kv(k, None, pool[1].view(E4M3), None, slots)
        return pool

    args = torch.ones(1, 2, 8, device=device), torch.tensor([1], device=device)
    with pytest.raises(Exception, match=r"writes k_cache, .* final dtype"):
        torch.compile(step, fullgraph=True)(*args)


@pytest.mark.gpu
@pytest.mark.parametrize("view", ["outside", "layer of bytes inside"])
def test_graph_trees_write_static_views(device, view):
    dtype, select_inputs, select_caches = VIEWS[view]
    pool, expected = (torch.zeros(5, 2, 3, 4, 2, 8, device=device).to(dtype) for _ in range(2))
    inputs = select_inputs(pool, 3)
    for tensor in inputs:
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(
        create_write_step(select_caches), mode="reduce-overhead", fullgraph=True
    )
    for slot in range(5):
        args = *(torch.randn(1, 2, 8, device=device) for _ in "kv"), torch.tensor([slot]).to(device)
        compiled(*args, *inputs)
        create_write_step(select_caches)(*args, *select_inputs(expected, 3))
    assert torch.equal(pool.view(torch.uint8), expected.view(torch.uint8))
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert list(cudagraph_trees.get_manager(device.index, create_if_none_exists=False).get_roots())
