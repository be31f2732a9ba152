"""The backend, and the fusion of graphs written in plain PyTorch."""

import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from expecttest import assert_expected_inline
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

from compile_tests.compare import assert_matches
from hotloop import passes
from hotloop.compat.inductor_internals import CUSTOM_PASS_OPTION


def make_inputs(dtype=torch.bfloat16, device="cpu", batch_shape=(2, 3)):
    """Return activations, a vector for a norm weight or a bias, and three weight matrices."""
    shapes = (*batch_shape, 32), (32,), (32, 32), (32, 32), (32, 32)
    return [torch.randn(shape, dtype=dtype, device=device) / 4 for shape in shapes]


def rms_norm(x, weight, dim=-1):
    """RMSNorm in gpt-fast's order of operations."""
    x_fp32 = x.float()
    normalized = x_fp32 * torch.rsqrt(torch.mean(x_fp32 * x_fp32, dim, keepdim=True) + 1e-5)
    return normalized.type_as(x) * weight


def run_mlp(x, norm_weight, gate_weight, up_weight, down_weight):
    y = rms_norm(x, norm_weight)
    return x + F.linear(F.silu(F.linear(y, gate_weight)) * F.linear(y, up_weight), down_weight)


def test_mlp_snapshot(run_fusion_pass):
    graph_text, _ = run_fusion_pass(run_mlp, *make_inputs(), plain_torch=True)
    assert_expected_inline(
        graph_text,
        """\
t0 = fused_linear(in0, [in1, in2], None, None, in3, 1e-05, True, None, False)
t1 = fused_linear(t0, [in4], None, None, None, 0.0, False, in0, True)""",
    )


@pytest.mark.parametrize("dtype, batch_shape", [(torch.float32, (1, 1)), (torch.float16, (5,))])
def test_mlp_in_other_dtypes_and_ranks(run_fusion_pass, dtype, batch_shape):
    args = make_inputs(dtype, batch_shape=batch_shape)
    graph_text, output = run_fusion_pass(run_mlp, *args, plain_torch=True)
    assert re.findall(r"= (\w+)\(", graph_text) == ["fused_linear"] * 2
    assert_matches(output, run_mlp(*args))


def run_decomposed_gemv(x, weight):
    """Inductor decomposes a GEMV like this on a GPU in mode "max-autotune"."""
    return (x.float().unsqueeze(2) * weight.T.float().unsqueeze(0)).sum(1).to(x.dtype)


def run_merged_gate_up(x, weight, swapped=False):
    gate, up = F.linear(x, weight).chunk(2, -1)
    if swapped:
        gate, up = up, gate
    return up * F.silu(gate)


def run_and_return_gate(x, gate_weight, up_weight):
    gate = F.linear(x, gate_weight)
    return F.silu(gate) * F.linear(x, up_weight), gate


# Each case has a function of `make_inputs()`, and the exact counts of the layers to fuse.
CASES = {
    "merged_gate_up": (
        lambda x, vector, w1, w2, _: run_merged_gate_up(x, w1),
        dict(linear=1, silu_and_mul=1),
    ),
    "swapped_gate_up": (
        lambda x, vector, w1, w2, _: run_merged_gate_up(x, w1, swapped=True),
        dict(linear=1),
    ),
    "gate_returned": (lambda x, vector, w1, w2, _: run_and_return_gate(x, w1, w2), dict(linear=2)),
    "broadcast_up": (
        lambda x, vector, w1, w2, _: F.silu(F.linear(x, w1)) * F.linear(x, w2[:1]),
        dict(linear=2),
    ),
    "gelu": (
        lambda x, vector, w1, w2, _: F.gelu(F.linear(x, w1)) * F.linear(x, w2),
        dict(linear=2),
    ),
    "bias": (
        lambda x, vector, w1, w2, _: F.linear(rms_norm(x, vector), w1, vector),
        dict(linear=1, rms_norm=1),
    ),
    "decomposed_gemv": (
        lambda x, vector, w1, w2, _: run_decomposed_gemv(rms_norm(x[0], vector), w1),
        dict(linear=1, rms_norm=1),
    ),
    "norm_over_other_dim": (
        lambda x, vector, w1, w2, _: F.linear(rms_norm(x, vector, dim=1), w1),
        dict(linear=1),
    ),
    "norm_weight_per_row": (
        lambda x, vector, w1, w2, _: F.linear(rms_norm(x, w2[:3]), w1),
        dict(linear=1),
    ),
    "scalar_norm_weight": (
        lambda x, vector, w1, w2, _: F.linear(rms_norm(x, 2.0), w1),
        dict(linear=1),
    ),
    "weight_not_transposed": (lambda x, vector, w1, w2, _: x @ w1, {}),
    "scaled_gemm": (lambda x, vector, w1, w2, _: torch.addmm(vector, x[0], w1.T, alpha=2), {}),
    "bias_per_row": (lambda x, vector, w1, w2, _: torch.addmm(w2[:3], x[0], w1.T), {}),
    "many_rows": (lambda x, vector, w1, w2, _: F.linear(x.repeat(100, 1, 1), w1), {}),
    "float64": (lambda x, vector, w1, w2, _: F.linear(x.double(), w1.double()).float(), {}),
}


@pytest.mark.parametrize("function, expected", CASES.values(), ids=CASES)
def test_only_equivalent_patterns_are_fused(run_fusion_pass, function, expected):
    args = make_inputs()
    with passes.report() as fused_counts:
        _, output = run_fusion_pass(function, *args, plain_torch=True)
    assert fused_counts == expected
    assert_matches(output, function(*args))


@pytest.mark.parametrize("model_name", ["Llama", "Qwen3"])
def test_transformers_decode_step(run_fusion_pass, model_name):
    sizes = dict(hidden_size=32, intermediate_size=48, head_dim=16, vocab_size=64)
    config = getattr(transformers, f"{model_name}Config")(
        num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)

    def run_step(token_ids):
        return model(token_ids, use_cache=False).logits

    token_ids = torch.tensor([[3], [5]])
    with passes.report() as fused_counts:
        _, logits = run_fusion_pass(run_step, token_ids, plain_torch=True)
    assert fused_counts == dict(linear=8, rms_norm=3, silu_and_mul=1, residual=2)
    assert_matches(logits, run_step(token_ids))


def test_entry_point_loads_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["hotloop"]
    assert EntryPoint("hotloop", target, "torch_dynamo_backends").load() is passes.backend


class CountingPass(CustomGraphPass):
    call_count = 0

    def __call__(self, graph):
        CountingPass.call_count += 1

    def uuid(self):
        return None


@torch.no_grad()
def test_backend_takes_options_and_any_batch_size(device):
    torch.compiler.reset()
    initial_config = torch._inductor.config.get_config_copy()
    initial_call_count = CountingPass.call_count
    compiled = torch.compile(
        run_mlp, backend=passes.backend, options={CUSTOM_PASS_OPTION: CountingPass()}
    )
    for row_count, stance in (2, "default"), (5, "fail_on_recompile"), (300, "fail_on_recompile"):
        args = make_inputs(device=device, batch_shape=(row_count, 1))
        torch._dynamo.mark_dynamic(args[0], 0)
        with torch.compiler.set_stance(stance):
            assert_matches(compiled(*args), run_mlp(*args))
    assert CountingPass.call_count == initial_call_count + 1
    assert torch._inductor.config.get_config_copy() == initial_config


@torch.no_grad()
def test_report_counts_a_cached_graph(device):
    args = make_inputs(device=device)
    for _ in range(2):
        torch.compiler.reset()
        initial_hit_count = counters["inductor"]["fxgraph_cache_hit"]
        with passes.report() as fused_counts:
            compiled = torch.compile(run_mlp, backend=passes.backend, mode="reduce-overhead")
            assert_matches(compiled(*args), run_mlp(*args))
        assert fused_counts == dict(linear=3, rms_norm=1, silu_and_mul=1, residual=1)
    assert counters["inductor"]["fxgraph_cache_hit"] == initial_hit_count + 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "compile_options",
    [dict(backend=passes.backend), dict(options=passes.options(plain_torch=True))],
)
@torch.no_grad()
def test_layers_are_fused_where_inductor_would_pad_the_gemms(device, compile_options):
    torch.compiler.reset()
    args = make_inputs(device=device)
    with torch._inductor.config.patch(force_shape_pad=True), passes.report() as fused_counts:
        assert_matches(torch.compile(run_mlp, **compile_options)(*args), run_mlp(*args))
    assert fused_counts == dict(linear=3, rms_norm=1, silu_and_mul=1, residual=1)


def test_graph_that_requires_grad_is_not_fused(device):
    torch.compiler.reset()
    x, _, weight, *_ = make_inputs(device=device)
    weight.requires_grad_()
    with passes.report() as fused_counts:
        output = torch.compile(lambda x: F.linear(x, weight), backend=passes.backend)(x)
        gradient = torch.autograd.grad(output, weight, x)
    assert not fused_counts
    assert_matches(gradient, torch.autograd.grad(F.linear(x, weight), weight, x))
