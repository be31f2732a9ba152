"""`fused_linear` in each of its kernels, and at the sizes of real models."""

from unittest import mock

import pytest
import torch
from triton import cdiv

from compile_tests.compare import assert_matches
from compile_tests.kernel_runner import INTERPRETER_GPU, run_kernels
from hotloop import ops
from hotloop.ops.gemm.config import GemmConfig, Regime
from hotloop.ops.launch import get_device_properties
from hotloop.ops.registry import REGISTRY

OP = REGISTRY["fused_linear"]
FUSED_LAYERS = dict(norm=True, residual=True, bias=True, settled=True)
K = 336  # not a multiple of any `block_k`
PIPELINED = GemmConfig(
    Regime.PIPELINED,
    block_m=64,
    block_n=32,
    block_k=64,
    k_per_split=384,
    prefetch_k=64,
    prefetch_program_count=16,
    launch_dependents_early=True,
    preload_epilogue=True,
)
CONFIGS = {
    "register_resident": GemmConfig(Regime.REGISTER_RESIDENT, block_m=8, block_n=48, num_warps=8),
    "swapped_operands": PIPELINED._replace(block_m=16, block_n=48, block_k=128),
    "pipelined": PIPELINED,
    "split_k": PIPELINED._replace(k_per_split=128, split_k=cdiv(K, 128)),
    "swizzled": PIPELINED._replace(block_m=16, group_m=8, preload_epilogue=False),
    "cublas": GemmConfig(Regime.CUBLAS),
}
# The hidden size, the output sizes of Q, K and V, and the MLP's intermediate size.
MODELS = {
    "smollm2": (576, (576, 192, 192), 1536),
    "qwen3-0.6b": (1024, (2048, 1024, 1024), 3072),
    "llama-3.2-1b": (2048, (2048, 512, 512), 8192),
    "qwen3-8b": (4096, (4096, 1024, 1024), 12288),
}


def assert_matches_reference(device, rows, **variant):
    args = OP.inputs(device, rows, **variant)
    assert_matches(run_kernels(OP.name, *args), OP.run_reference(*args))


def force_config(config):
    return mock.patch("hotloop.ops.gemm.dispatch.select_gemm_config", return_value=config)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_kernel_with_partial_tiles(device, name):
    config = CONFIGS[name]
    rows = 19 + list(CONFIGS).index(name)  # a shape that has no cached plan
    with force_config(config):
        assert_matches_reference(device, rows, output_sizes=(50, 21, 35), k=K, **FUSED_LAYERS)
    if config.split_k == 1:
        with force_config(config._replace(gate_up_interleave=8 if config.block_m < 64 else 1)):
            assert_matches_reference(
                device, rows, output_sizes=(53, 53), k=K, gated=True, **FUSED_LAYERS
            )


@pytest.mark.parametrize("tiles_per_program", [1, 3])
def test_gemv_with_partial_tiles(device, tiles_per_program):
    gpu = get_device_properties(device) if device.type == "cuda" else INTERPRETER_GPU
    channels_per_wave = 2 * gpu.sm_count * 32  # two programs per SM, with tiles of 32 channels
    n = 106 + (tiles_per_program - 1) * channels_per_wave
    with mock.patch("hotloop.ops.gemm.heuristics._should_use_gemv", return_value=True):
        assert_matches_reference(device, 1, output_sizes=(n + 1,), k=K, **FUSED_LAYERS)
        assert_matches_reference(device, 1, output_sizes=(n,), k=K, gated=True, **FUSED_LAYERS)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 17, 40, 100, 200, 300])
@pytest.mark.parametrize("model", MODELS)
def test_real_sizes(device, model, rows):
    hidden_size, qkv_sizes, intermediate_size = MODELS[model]
    for projection in (
        dict(output_sizes=qkv_sizes, k=hidden_size, norm=True),
        dict(output_sizes=(2 * intermediate_size,), k=hidden_size, norm=True, gated=True),
        dict(output_sizes=(hidden_size,), k=intermediate_size, residual=True),
    ):
        assert_matches_reference(device, rows, settled=True, **projection)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 64, 200])
def test_real_router_size(device, rows):
    assert_matches_reference(
        device, rows, output_sizes=(64,), k=2048, norm=True, out_dtype=torch.float32
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("batch_shape", [(1,), (2, 3), (0,)])
def test_large_lm_head_has_fp32_precision_on_cpu(dtype, batch_shape):
    x = torch.randn(*batch_shape, 64).to(dtype)
    weight = torch.randn(20_000, 64).to(dtype)
    bias = torch.randn(20_000).to(dtype)
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double()).float()
    actual = ops.linear(x, weight, bias, torch.float32)
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)
