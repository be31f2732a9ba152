"""The recipe of docs/gemm.md: a format that is defined only here runs in every GEMM kernel."""

import json
import types
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from compile_tests.compare import assert_matches
from compile_tests.kernel_runner import INTERPRETER_GPU
from hotloop.ops.experts.grouped_gemm import launch_expert_gemm
from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.config import GemmConfig, GemmProblem, Regime
from hotloop.ops.gemm.dispatch import launch_gemm
from hotloop.ops.gemm.heuristics import select_gemm_config
from hotloop.ops.gemm.weight_formats import INT8, WeightFormat
from hotloop.ops.launch import get_device_properties
from hotloop.ops.registry import REGISTRY

GROUP_SIZE = tl.constexpr(32)  # weights per scale
N = 74
K = 352  # not a multiple of any `block_k`
DTYPE = torch.float16


@triton.jit
def decode_int4(
    stored, weight_scales, channels, k_start, layout: tl.constexpr, dtype: tl.constexpr
):
    values = tl.interleave(stored & 15, stored >> 4).to(tl.float32) - 8
    groups = k_start // GROUP_SIZE + tl.arange(0, values.shape[1] // GROUP_SIZE)[None, :]
    pointers = weight_scales[0] + channels * (layout.k // GROUP_SIZE) + groups
    scales = tl.load(pointers, groups < layout.k // GROUP_SIZE, 0.0)
    grouped = values.reshape(values.shape[0], values.shape[1] // GROUP_SIZE, GROUP_SIZE)
    return (grouped * scales[:, :, None]).reshape(values.shape).to(dtype)


@triton.jit
def decode_int8(
    stored, weight_scales, channels, k_start, layout: tl.constexpr, dtype: tl.constexpr
):
    return stored.to(dtype)


def create_int4_weight(device, *shape):
    """Return the arguments for 4-bit weights with group scales, and the dequantized weight."""
    values = torch.randint(16, (*shape, K), dtype=torch.uint8, device=device)
    scales = torch.rand(*shape, K // GROUP_SIZE.value, device=device) / 50
    stored = values[..., 0::2] | values[..., 1::2] << 4
    weight = (values.float() - 8) * scales.repeat_interleave(GROUP_SIZE.value, -1)
    weight_format = WeightFormat("test_int4", decode_int4, pack_factor=2)
    return FusedLinearArgs([stored], weight_format, (scales,)), weight


def create_int8_weight(device, *shape):
    """Weight-only int8 with channel scales. They are powers of two, so `DTYPE` is exact."""
    stored = torch.randint(-128, 128, (*shape, K), dtype=torch.int8, device=device)
    scales = 2.0 ** torch.randint(-12, -9, shape, device=device)
    weight_format = WeightFormat("test_int8", decode_int8, has_channel_scales=True)
    return FusedLinearArgs([stored], weight_format, (scales,)), stored * scales[..., None]


@pytest.fixture(params=[create_int4_weight, create_int8_weight], ids=["int4", "int8"])
def create_weight(request):
    return request.param


@pytest.fixture
def gpu(device):
    return get_device_properties(device) if device.type == "cuda" else INTERPRETER_GPU


def run_launches(launches, gpu):
    for launch in launches:
        launch.kernel[launch.grid](**launch.get_keywords(gpu))


@pytest.mark.parametrize(
    ("rows", "regime"),
    [(2, Regime.GEMV), (5, Regime.REGISTER_RESIDENT), (19, Regime.PIPELINED)],
    ids=["gemv", "register_resident", "pipelined"],
)
def test_dense_kernels(device, gpu, create_weight, rows, regime):
    args, weight = create_weight(device, N)
    x = torch.randn(rows, K, dtype=DTYPE, device=device)
    norm_weight = torch.randn(K, dtype=DTYPE, device=device)
    bias = torch.randn(N, dtype=DTYPE, device=device)
    residual = torch.randn(rows, N // 2, dtype=DTYPE, device=device)
    args = args._replace(
        norm_weight=norm_weight, eps=1e-5, biases=(bias,), gated=True, residual=residual
    )
    if regime is Regime.REGISTER_RESIDENT:  # selected only for float weights
        config = GemmConfig(regime, block_m=8, block_n=48, num_warps=8, gate_up_interleave=8)
    else:
        config = select_gemm_config(gpu, args.create_problem(x))
        assert config.regime is regime

    actual = torch.full_like(residual, torch.nan)
    with mock.patch("hotloop.ops.gemm.dispatch.select_gemm_config", return_value=config):
        run_launches(launch_gemm(gpu, actual, x, args), gpu)

    expected = REGISTRY["fused_linear"].run_reference(
        x, [weight.to(DTYPE)], [bias], None, norm_weight, 1e-5, True, residual
    )
    assert_matches(actual, expected)


@pytest.mark.parametrize("rows", [2, 7, 40], ids=["gemv", "grouped", "grouped_after_sort"])
def test_expert_kernels(device, gpu, create_weight, rows):
    args, weight = create_weight(device, 3, N)
    x = torch.randn(rows, K, dtype=DTYPE, device=device)
    ids = torch.randint(3, (rows, 2), dtype=torch.int32, device=device)
    ids[1, 0] = -1

    actual = x.new_full((rows, 2, N), torch.nan)
    run_launches(launch_expert_gemm(gpu, actual, x, ids, args), gpu)

    assert_matches(actual, REGISTRY["expert_linear"].run_reference(x, ids, weight.to(DTYPE)))


def test_triton_cache_key_includes_the_decoder_source():
    def compute_cache_key(source_function):
        decoder = triton.JITFunction(source_function)
        kernel = types.SimpleNamespace(__name__="kernel", arg_names=["FORMAT"], cache_key="")
        constexprs = {"FORMAT": WeightFormat("test", decoder)}
        with mock.patch.object(triton.JITFunction, "__repr__", return_value="decoder"):
            return ASTSource(kernel, {"FORMAT": "constexpr"}, constexprs).hash()

    assert compute_cache_key(decode_int8.fn) == compute_cache_key(decode_int8.fn)
    assert compute_cache_key(decode_int8.fn) != compute_cache_key(decode_int4.fn)


def test_constexprs_are_json_serializable_for_jit_hooks():
    config = select_gemm_config(INTERPRETER_GPU, GemmProblem(8, 64, 64, INT8, operand_size=1))
    weight_format, (regime, *_) = json.loads(json.dumps([INT8, config]))
    assert (weight_format, regime) == ("int8", "pipelined")
