"""write_kv: the stored bytes, the supported layouts and the argument errors."""

import subprocess
import sys
from math import inf, nan

import pytest
import torch

from compile_tests.kernel_runner import run_kernels
from hotloop import ops
from hotloop.compat.torch_internals import assert_on_device
from hotloop.ops.kv_cache.reference_indexing import view_as_integers
from hotloop.ops.launch import DeviceProperties

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(params=["kernel", "reference"])
def write_kv(request):
    if request.param == "kernel":
        return lambda *args: run_kernels("write_kv", *args)
    return torch.ops.hotloop_reference.write_kv


def assert_same_bits(actual, expected):
    actual, expected = actual.cpu(), expected.cpu()
    is_nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), is_nan)
    assert torch.equal(view_as_integers(actual)[~is_nan], view_as_integers(expected)[~is_nan])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cache_dtype", [E4M3, E5M2, torch.bfloat16, torch.float16, torch.float32])
def test_every_16_bit_input(device, dtype, cache_dtype):
    scales = [1.0, 0.75, 1 / 3, 0.0123]
    if device.type == "cuda":
        scales += [7.0, -1.7, 1e-20, 1e20, 1e-40, 3e38, 0.0, inf, *torch.rand(116).tolist()]
    scales = torch.tensor(scales)
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    k = values.view(16, 1, -1).expand(-1, len(scales), -1)
    scaled = k.float() / scales[:, None]
    max_value = torch.finfo(cache_dtype).max if cache_dtype.itemsize == 1 else inf
    cache = torch.zeros(k.shape, dtype=cache_dtype, device=device)
    saturated = torch.zeros((), dtype=torch.int64, device=device)
    k, slots = k.to(device), torch.arange(16, device=device)
    run_kernels("write_kv", k, None, cache, None, slots, scales.to(device), None, None, saturated)
    assert_same_bits(cache, scaled.clamp(-max_value, max_value).to(cache_dtype))
    assert saturated == (scaled.abs() > max_value).sum()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can simulate sm_80")
def test_gpu_without_e4m3_stores_the_same_bytes():
    k = torch.arange(-(1 << 15), 1 << 15, 7, dtype=torch.int16).view(1, -1).view(torch.float16)
    cache = torch.zeros(1, 1, k.numel(), dtype=E4M3)
    gpu = DeviceProperties(80, 8, 163 << 10)
    run_kernels("write_kv", k, None, cache, None, torch.tensor([0]), gpu=gpu)
    assert_same_bits(cache[0], k.float().clamp(-448, 448).to(E4M3))


def test_fp8_overflow_saturates(device, write_kv):
    k = torch.tensor([[448, 465, 1e4, inf, -inf, nan]], device=device)
    cache = torch.zeros(1, 1, 6, dtype=E4M3, device=device)
    saturated = torch.tensor(10, device=device)
    write_kv(k, None, cache, None, torch.tensor([0], device=device), None, None, None, saturated)
    assert_same_bits(cache.float()[0, 0], torch.tensor([448, 448, 448, 448, -448, nan]))
    assert saturated == 14


@pytest.mark.parametrize("slots", [[3, -1], [-1, 3], [-1, -5]])
def test_padding_is_neither_written_nor_counted(device, write_kv, slots):
    slots = torch.tensor(slots, device=device)
    k = torch.where(slots[:, None] < 0, torch.tensor([nan, inf], device=device), 2.0)
    caches = torch.ones(2, 2, 4, 1, 2, device=device).to(E4M3)
    saturated = torch.tensor(0, device=device)
    write_kv(k, k, *caches, slots, None, None, None, saturated)
    expected = torch.ones(2, 2, 4, 1, 2)
    expected[:, 0, 3] = 2 if 3 in slots else 1
    assert torch.equal(caches.float().cpu(), expected)
    assert saturated == 0


SCALE_FACTORIES = {
    "float": lambda value, device: value,
    "0-d": lambda value, device: torch.tensor(value, device=device),
    "parameter": lambda value, device: torch.nn.Parameter(torch.tensor(value, device=device)),
    "one bf16": lambda value, device: torch.tensor([[value]], device=device).bfloat16(),
    "strided per head": lambda value, device: torch.tensor([value, 9] * 2, device=device)[::2],
}


@pytest.mark.parametrize("use_triton", [True, False])
@pytest.mark.parametrize("scale_kind", SCALE_FACTORIES)
def test_k_and_v_have_separate_scales(device, scale_kind, use_triton):
    k = torch.full((1, 8), 6.0, device=device, requires_grad=True)
    k_cache, v_cache = (torch.zeros(16, 2, 4, dtype=E4M3, device=device) for _ in "kv")
    scales = SCALE_FACTORIES[scale_kind](0.5, device), SCALE_FACTORIES[scale_kind](2.0, device)
    slots = torch.tensor([5], device=device)
    ops.fused_fp8_set_kv_buffer(k, k, k_cache, v_cache, slots, *scales, use_triton=use_triton)
    assert (k_cache[5].float() == 12).all() and (v_cache[5].float() == 3).all()
    assert not k_cache.requires_grad


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (1, 0, 3, 2, 4), (0, 1, 4, 3, 2)])
def test_permuted_and_strided_arguments(device, write_kv, order):
    shape = 3, 2, 4, 2, 8
    pool = torch.zeros([shape[dim] for dim in order], device=device)
    pool = pool.permute([order.index(dim) for dim in range(5)])
    _, k, v = torch.randn(3, 6, 8, device=device).split(2, dim=1)
    v = v.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    slots = torch.tensor([9, 0, 2, 0, 7, 0], device=device)[::2]
    write_kv(k, v, *pool.unbind(1), slots)
    expected = torch.zeros(shape, device=device)
    expected[slots // 4, :, slots % 4] = torch.stack([k, v], dim=1)
    assert torch.equal(pool, expected)


def test_k_and_v_may_differ_in_dtype_and_head_size(device, write_kv):
    k, v = torch.randn(2, 3, 24, device=device), torch.randn(2, 3, 1100, device=device).half()
    k_cache = torch.zeros(2, 3, 24, dtype=E4M3, device=device)
    v_cache = torch.zeros(2, 3, 1100, dtype=torch.bfloat16, device=device)
    write_kv(k, v, k_cache, v_cache, torch.tensor([1, 0], device=device))
    assert_same_bits(k_cache, k.flip(0).to(E4M3))
    assert_same_bits(v_cache, v.flip(0).bfloat16())


def test_layer_indexes_a_pool(device, write_kv):
    pool = torch.zeros(3, 2, 2, 4, 1, 8, device=device)
    k, v = torch.randn(2, 1, 8, device=device)
    write_kv(k, v, pool, None, torch.tensor([6], device=device), None, None, 2)
    assert torch.equal(pool[2, :, 1, 2], torch.stack([k, v]))
    assert pool.count_nonzero() == 16


def test_slot_out_of_range_fails_before_any_write():
    caches, k = torch.zeros(2, 4, 1, 2), torch.ones(2, 2)
    with pytest.raises(IndexError, match="slots"):
        ops.write_kv(k, k, *caches, torch.tensor([0, 4]))
    assert not caches.any()


def test_assert_on_device_reports_its_message():
    assert_on_device(torch.tensor(True), "slots is out of range")
    with pytest.raises(RuntimeError, match="slots is out of range"):
        assert_on_device(torch.tensor(False), "slots is out of range")


POOL = torch.zeros(2, 2, 1, 4, 2, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(k=torch.ones(3, 15)), "k must have shape"),
        (dict(v=torch.ones(2, 2, 8)), "v must have shape"),
        (dict(v=None), "v must be given"),
        (dict(v_cache=torch.zeros(5, 2, 8)), "v_cache must have shape"),
        (dict(k_cache=torch.zeros(4, 16)), "k_cache must have shape"),
        (dict(k_cache=torch.zeros(1, 2, 8).expand(4, 2, 8)), "k_cache is written"),
        (dict(k_scale=torch.ones(3)), "k_scale must have one element"),
        (dict(v=None, v_cache=None, v_scale=2.0), "v_scale must be None"),
        (dict(saturated=torch.zeros(2, dtype=torch.int64)), "saturated must have one"),
        (dict(k_cache=POOL, layer=0), "v_cache must be None"),
        (dict(k_cache=POOL, v_cache=None, layer=2), "layer must be in"),
        (dict(v_cache=None, layer=0), "with layer, k_cache"),
    ],
)
def test_error_names_the_invalid_argument(changes, message):
    k = torch.ones(3, 2, 8)
    k_cache, v_cache = torch.zeros(2, 4, 2, 8)
    args = dict(k=k, v=k, k_cache=k_cache, v_cache=v_cache, slots=torch.arange(3))
    with pytest.raises((ValueError, IndexError), match=message):
        ops.write_kv(**args | changes)


@pytest.mark.parametrize("function", [ops.write_kv, ops.fused_fp8_set_kv_buffer])
def test_missing_cache_is_named_with_a_float_scale(function):
    with pytest.raises((TypeError, RuntimeError), match="k_cache"):
        function(torch.ones(1, 2), None, None, None, torch.tensor([0]), 0.5)


def test_page_size_must_match_the_cache():
    k, caches = torch.ones(1, 2), torch.zeros(2, 1, 4, 1, 2)
    with pytest.raises(ValueError, match="page_size is 16"):
        ops.fused_fp8_set_kv_buffer(k, k, *caches, torch.tensor([0]))


@pytest.mark.gpu
@pytest.mark.parametrize("use_triton", [True, False])
@pytest.mark.parametrize("scale_kind", [None, *SCALE_FACTORIES])
def test_graph_replay_sees_new_values(device, scale_kind, use_triton):
    k, slots = torch.ones(2, 8, device=device), torch.tensor([0, -1], device=device)
    caches = torch.zeros(2, 16, 2, 4, device=device).to(E4M3)
    scale = None if scale_kind is None else SCALE_FACTORIES[scale_kind](0.5, device)
    args = k, k, *caches, slots, scale, scale, 16, use_triton
    ops.fused_fp8_set_kv_buffer(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.fused_fp8_set_kv_buffer(*args)
    k.fill_(6)
    slots.copy_(torch.tensor([-1, 9]))
    if isinstance(scale, torch.Tensor):
        scale.detach().fill_(2)
    graph.replay()
    assert (caches[:, 9].float() == {None: 6, "float": 12}.get(scale_kind, 3)).all()
    assert caches.float().count_nonzero() == 32


@pytest.mark.gpu
def test_offsets_above_32_bits(device):
    slots = torch.tensor([1 << 21, 1 << 22], dtype=torch.int32, device=device)
    cache = torch.zeros((1 << 22) + 1, 8, 128, dtype=E4M3, device=device)
    k = torch.randn(2, 8, 128, device=device)
    ops.write_kv(k, None, cache, None, slots)
    pages = torch.zeros(2, 1, 1, 8, 128, dtype=E4M3, device=device)
    ops.gather_pages([cache], None, slots, pages, None)
    assert_same_bits(pages.view(2, 8, 128), k.to(E4M3))
    ops.scatter_pages([cache], None, slots - 1, pages, None)
    for row, slot in zip(k, slots.tolist(), strict=True):
        assert_same_bits(cache[slot - 1 : slot + 1], row.to(E4M3).expand(2, -1, -1))
    assert not view_as_integers(cache[0]).any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        "ops.write_kv(cache[:1], None, cache, None, slots + 1)",
        "ops.scatter_pages([cache], None, slots, cache.view(2, 2, 1, 1, 8)[:1], None)",
    ],
)
def test_index_out_of_range_asserts_on_the_device(call):
    program = (
        "import torch; from hotloop import ops\n"
        "cache, slots = torch.zeros(4, 1, 8, device='cuda'), torch.tensor([3], device='cuda')\n"
        f"{call}; torch.cuda.synchronize()"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in process.stderr and "out of range" in process.stderr
