"""gather_pages and scatter_pages against element-by-element copies."""

import pytest
import torch

from hotloop import ops


def create_random_bits(*shape, dtype, device):
    """Return a tensor of arbitrary bit patterns, including NaNs."""
    byte_shape = *shape[:-1], shape[-1] * dtype.itemsize
    byte_limit = 2 if dtype == torch.bool else 256
    return torch.randint(byte_limit, byte_shape, dtype=torch.uint8, device=device).view(dtype)


def get_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).cpu()


@pytest.mark.parametrize(
    ("dtype", "row_shape"),
    [
        (torch.bfloat16, (2, 16)),
        (torch.float8_e4m3fn, (3, 7)),
        (torch.float16, (5,)),
        (torch.bool, (2, 1, 2)),
        (torch.uint32, (1,)),
        (torch.complex128, (3,)),
    ],
)
def test_gather_then_scatter_is_exact(device, run_op, dtype, row_shape):
    """The copied pages have 4 slots and unaligned starts. The caches have a page size of 3."""
    k = list(create_random_bits(3, 6, 3, *row_shape, dtype=dtype, device=device))
    v = list(create_random_bits(6, 3, 3, 8, dtype=torch.float32, device=device).unbind(1))
    k_pages = create_random_bits(4, 4, 3, *row_shape, dtype=dtype, device=device)
    v_pages = create_random_bits(4, 4, 3, 8, dtype=torch.float32, device=device)
    unused_pages = get_bytes(k_pages[1:3]).clone()
    first_slots = torch.tensor([14, -1, 1, 7], device=device)
    page_indices = torch.tensor([0, 2, 3, -1], dtype=torch.int32, device=device)
    run_op("gather_pages", k, v, first_slots, k_pages, v_pages, page_indices)
    assert torch.equal(get_bytes(k_pages[1:3]), unused_pages)

    restored_caches = [[torch.zeros_like(cache) for cache in layers] for layers in (k, v)]
    run_op("scatter_pages", *restored_caches, first_slots, k_pages, v_pages, page_indices)
    for layers, pages, restored in zip((k, v), (k_pages, v_pages), restored_caches, strict=True):
        for layer, (cache, restored_cache) in enumerate(zip(layers, restored, strict=True)):
            slots = get_bytes(cache).flatten(0, 1)
            expected = torch.zeros_like(slots)
            for page, first_slot in (0, 14), (3, 1):
                assert torch.equal(
                    get_bytes(pages)[page, :, layer], slots[first_slot : first_slot + 4]
                )
                expected[first_slot : first_slot + 4] = slots[first_slot : first_slot + 4]
            assert torch.equal(get_bytes(restored_cache).flatten(0, 1), expected)


@pytest.mark.parametrize("layer_count", [1, 3])
@pytest.mark.parametrize("slot_shape", [(8,), (2, 4)])
def test_layers_may_be_one_stacked_tensor(device, layer_count, slot_shape):
    pool = torch.randn(layer_count, 2, *slot_shape, 2, 4, device=device)
    pages = torch.zeros(2, 1, 4, layer_count, 2, 4, device=device)
    ops.gather_pages(pool[:, 0], pool[:, 1], torch.tensor([4], device=device), *pages)
    assert torch.equal(
        pages[:, 0], pool.view(layer_count, 2, 8, 2, 4)[:, :, 4:].permute(1, 2, 0, 3, 4)
    )


def test_misaligned_tensors(device, run_op):
    layers = [torch.randn(33, device=device).half()[1:].view(4, 8) for _ in range(2)]
    pages = torch.zeros(2, 2, 2, 9, dtype=torch.float16, device=device)
    run_op("gather_pages", layers, None, torch.tensor([0, 2], device=device), pages[..., :8], None)
    assert torch.equal(pages[..., :8], torch.stack(layers, dim=1).view(2, 2, 2, 8))
    assert not pages[..., 8].any()


@pytest.mark.parametrize("copy_pages", [ops.gather_pages, ops.scatter_pages])
@pytest.mark.parametrize(
    ("first_slot", "index", "name"), [(5, 1, "first_slots"), (4, 2, "page_indices")]
)
def test_index_out_of_range_fails_before_any_write(copy_pages, first_slot, index, name):
    cache, pages = torch.zeros(8, 2), torch.ones(2, 4, 1, 2)
    with pytest.raises(IndexError, match=name):
        copy_pages(
            [cache], None, torch.tensor([0, first_slot]), pages, None, torch.tensor([0, index])
        )
    assert not cache.any() and pages.all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(k_layers=[]), "k_layers must hold the 2 layers"),
        (dict(v_layers=[torch.zeros(8, 4)] * 3), "v_layers must hold the 2 layers"),
        (dict(v_layers=None), "both be None"),
        (dict(k_layers=torch.zeros(2, 8, 5)), "k_layers must hold caches"),
        (dict(k_layers=[torch.zeros(8, 4), torch.zeros(8, 8)[:, :4]]), "same strides"),
        (dict(v_layers=torch.zeros(2, 4, 4)), "v_layers must have shape"),
        (dict(v_pages=torch.zeros(1, 2, 2, 4)), "v_pages must have shape"),
        (dict(k_pages=torch.zeros(1, 4, 2, 8)[..., ::2]), "k_pages must be contiguous"),
        (dict(k_pages=torch.zeros(4).expand(1, 4, 2, 4)), "k_pages is written"),
        (dict(first_slots=torch.tensor([0, 4])), "first_slots must have shape"),
        (dict(page_indices=torch.tensor([0, 0])), "page_indices must have shape"),
    ],
)
def test_error_names_the_invalid_argument(changes, message):
    layers, pages = torch.zeros(2, 8, 4), torch.zeros(1, 4, 2, 4)
    args = dict(k_layers=layers, v_layers=layers, k_pages=pages, v_pages=pages.clone())
    with pytest.raises(ValueError, match=message):
        ops.gather_pages(**dict(args, first_slots=torch.tensor([0])) | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "captured", "compiled"])
def test_pinned_pages(device, mode):
    source, target = (
        [torch.randn(64, 16, 1024, device=device) for _ in range(3)] for _ in range(2)
    )
    host_pages = torch.zeros(70, 16, 3, 1024, pin_memory=True)
    first_slots = torch.arange(64, device=device) * 16
    page_indices = torch.randperm(70, device=device)[:64].clone()

    def run_round_trip():
        ops.gather_pages(source, None, first_slots, host_pages, None, page_indices)
        ops.scatter_pages(target, None, first_slots, host_pages, None, page_indices)

    step = torch.compile(run_round_trip, fullgraph=True) if mode == "compiled" else run_round_trip
    step()
    if mode == "captured":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run_round_trip()
        step = graph.replay
    source[1].normal_()
    page_indices.copy_(page_indices.flip(0))
    step()
    torch.cuda.synchronize()
    assert torch.equal(host_pages[page_indices.cpu()], torch.stack(source, dim=2).cpu())
    assert torch.equal(torch.stack(target), torch.stack(source))


@pytest.mark.gpu
def test_pageable_memory_is_rejected(device):
    layers, first_slots = torch.zeros(2, 8, 4, device=device), torch.tensor([0], device=device)
    ops.gather_pages(layers, None, first_slots, torch.zeros(1, 4, 2, 4, pin_memory=True), None)
    with pytest.raises(ValueError, match="pinned"):
        ops.gather_pages(layers, None, first_slots, torch.zeros(1, 4, 2, 4), None)
