"""Attention tiles fit the shared memory of every supported GPU, as Triton allocates it."""

import dataclasses

import pytest
import torch

from compile_tests.compare import assert_matches
from compile_tests.kernel_runner import INTERPRETER_GPU, run_kernels
from compile_tests.offline import GPUS
from hotloop.fake_impls.checks import FLOATS
from hotloop.fake_impls.kv_cache_layouts import CACHE_DTYPES
from hotloop.ops.registry import REGISTRY
from tests.attention.cases import BF16, E4M3, E5M2, create_case
from tests.attention.shared_memory import measure_op

FP16, FP32 = torch.float16, torch.float32
TENSOR_MEMORY_COLUMNS = 512

# The largest head of each tile size, with more query heads than a decode tile has rows.
SHAPES = {
    "128": ("paged_attention", dict(heads=(32, 1), head_size=128)),
    "256": ("paged_attention", dict(heads=(32, 1), head_size=256)),
    "129+127": ("mla_attention", dict(heads=32, value_size=129, rotary_size=127)),
    "512+64": ("mla_attention", dict(heads=32, value_size=512, rotary_size=64)),
    "448+128": ("mla_attention", dict(heads=32, value_size=448, rotary_size=128)),
    "512+128": ("mla_attention", dict(heads=32, value_size=512, rotary_size=128)),
}
# For each GPU, the combinations that are closest to its limit or are reduced the most.
COMPILED_CASES = [
    (80, "128", FP16, BF16),
    (80, "256", FP16, BF16),
    (80, "256", FP32, E4M3),
    (80, "512+128", FP32, FP32),
    (86, "128", BF16, BF16),
    (86, "128", FP16, BF16),
    (86, "256", FP32, FP32),
    (86, "512+128", FP32, E4M3),
    (89, "256", BF16, E4M3),
    (89, "129+127", BF16, BF16),
    (89, "512+128", FP16, BF16),
    (90, "256", FP32, FP16),
    (90, "512+64", BF16, BF16),
    (90, "512+64", FP16, BF16),
    (90, "448+128", FP16, FP16),
    (100, "256", BF16, E5M2),
    (100, "129+127", BF16, BF16),
    (100, "512+64", BF16, BF16),
    (100, "448+128", BF16, BF16),
    (120, "128", BF16, BF16),
    (120, "128", FP32, E4M3),
    (120, "256", BF16, FP32),
    (120, "512+128", FP32, FP32),
]


def get_tile_shapes(gpu, shape, dtype, cache_dtype):
    """Return `(block_m, block_n, num_stages)` of the prefill kernel and the decode kernel."""
    name, options = SHAPES[shape]
    op = REGISTRY[name]
    args = op.inputs(
        torch.device("meta"), rows=8, query_counts=(5,), dtype=dtype, stored=cache_dtype, **options
    )
    prefill, decode, _ = op.launch(gpu, op.fake(*args), *args)
    return [
        (keywords["config"].block_m, keywords["config"].block_n, keywords["num_stages"])
        for keywords in (prefill.keywords, decode.keywords)
    ]


@pytest.mark.parametrize(("capability", "shape", "dtype", "cache_dtype"), COMPILED_CASES, ids=str)
def test_compiled_kernels_fit(run_in_subprocess, capability, shape, dtype, cache_dtype):
    name, options = SHAPES[shape]
    options = options | dict(dtype=dtype, stored=cache_dtype)
    usage = run_in_subprocess(measure_op, capability, name, options)
    for shared_bytes, tensor_memory_columns in usage:
        assert 0 < shared_bytes <= GPUS[capability].shared_memory
        assert tensor_memory_columns <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize("shape", SHAPES)
def test_every_dtype_pair_has_a_tile_on_the_smallest_gpu(shape):
    gpu = min(GPUS.values(), key=lambda gpu: gpu.shared_memory)
    for dtype in FLOATS:
        for cache_dtype in CACHE_DTYPES:
            for block_m, block_n, _ in get_tile_shapes(gpu, shape, dtype, cache_dtype):
                assert min(block_m, block_n) >= 16


@pytest.mark.parametrize("shape", ["128", "256", "512+64"])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(BF16, BF16), (BF16, E4M3), (FP32, FP32), (FP32, E4M3)], ids=str
)
def test_tiles_are_not_reduced_on_an_h100(shape, dtype, cache_dtype):
    unlimited_gpu = dataclasses.replace(GPUS[90], shared_memory=1 << 30)
    expected = get_tile_shapes(unlimited_gpu, shape, dtype, cache_dtype)
    assert get_tile_shapes(GPUS[90], shape, dtype, cache_dtype) == expected


@pytest.mark.parametrize(
    "options", [dict(head_size=256), dict(head_size=640, value_size=512)], ids=["paged", "latent"]
)
def test_reduced_tiles_give_the_right_result(device, options):
    gpu = dataclasses.replace(INTERPRETER_GPU, shared_memory=GPUS[86].shared_memory)
    options = options | dict(heads=(3, 1), dtype=FP16, cache_dtypes=(BF16, BF16))
    case = create_case(device, seq_lens=(50, 70), query_counts=(20, 1), **options)
    assert_matches(run_kernels(*case.get_call(), gpu=gpu), case.compute_expected().to(FP16))
