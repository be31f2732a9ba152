"""The fusion of graphs written in hotloop's unfused ops."""
# ruff: noqa: E501  (snapshots)

import re
from types import SimpleNamespace

import pytest
import torch
from expecttest import assert_expected_inline
from torch._inductor.utils import run_and_get_code

from compile_tests.compare import assert_matches
from hotloop import ops, passes
from hotloop.compat.inductor_internals import CUSTOM_PASS_OPTION


def make_tensor(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device) / 4


def make_layer_state(device="cpu"):
    torch.manual_seed(1)
    shapes = dict(
        input_norm=(32,),
        qkv_weight=(64, 32),
        qkv_bias=(64,),
        q_norm=(16,),
        k_norm=(16,),
        o_weight=(32, 32),
        mlp_norm=(32,),
        gate_up_weight=(96, 32),
        down_weight=(32, 48),
    )
    weights = {name: make_tensor(*shape, device=device) for name, shape in shapes.items()}
    cos_sin = torch.randn(20, 16, device=device)
    caches = [torch.zeros(3, 4, 1, 16, dtype=torch.bfloat16, device=device) for _ in range(2)]
    return SimpleNamespace(**weights, cos_sin=cos_sin, caches=caches)


def run_layer(hidden, positions, state):
    """Run a decoder layer that uses the rotated queries in place of the attention output."""
    qkv = ops.linear(ops.rms_norm(hidden, state.input_norm), state.qkv_weight, state.qkv_bias)
    q, k, v = qkv.view(-1, 4, 16).split([2, 1, 1], 1)
    q, k = ops.rms_norm(q, state.q_norm), ops.rms_norm(k, state.k_norm)
    q, k = ops.rope(q, k, positions, state.cos_sin)
    ops.write_kv(k, v, *state.caches, positions)
    hidden = hidden + ops.linear(q.flatten(1), state.o_weight)
    gate_up = ops.linear(ops.rms_norm(hidden, state.mlp_norm), state.gate_up_weight)
    return hidden + ops.linear(ops.silu_and_mul(gate_up), state.down_weight)


def test_layer_snapshot(run_fusion_pass):
    graph_text, _ = run_fusion_pass(
        run_layer, make_tensor(5, 32), torch.arange(5), make_layer_state()
    )
    assert_expected_inline(
        graph_text,
        """\
t0 = fused_linear(in0, [in1], [in2], None, in3, 1e-06, False, None, False)
t1 = reshape(t0, [-1, 4, 16])
t2 = split_with_sizes(t1, [2, 1, 1], 1)
t3 = getitem(t2, 0)
t4 = getitem(t2, 1)
t5 = getitem(t2, 2)
t6 = auto_functionalized_v2(hotloop.rope_write_kv.default, q_weight=in4, k_weight=in5, eps=1e-06, k=t4, v=t5, slots=in6, q=t3, positions=in6, cos_sin=in7, interleaved=False)
t7 = getitem(t6, 0)
t8 = getitem(t6, 1)
t9 = getitem(t6, 2)
t10 = reshape(t7, [5, 32])
t11 = fused_linear(t10, [in8], None, None, None, 0.0, False, in0, True)
t12 = fused_linear(t11, [in9], None, None, in10, 1e-06, True, None, True)
t13 = fused_linear(t12, [in11], None, None, None, 0.0, False, t11, True)
t14 = copy_(in12, t8)
t15 = copy_(in13, t9)""",
    )


def test_inductor_runs_the_layer_in_place_for_any_token_count(device):
    initial_config = torch._inductor.config.get_config_copy()
    torch.compiler.reset()
    compiled = torch.compile(run_layer, fullgraph=True, options=passes.options())
    state, expected_state = make_layer_state(device), make_layer_state(device)
    for token_count in 5, 2, 12:
        hidden = make_tensor(token_count, 32, device=device)
        positions = torch.arange(token_count, device=device)
        torch._dynamo.mark_dynamic(hidden, 0)
        torch._dynamo.mark_dynamic(positions, 0)
        if token_count == 5:
            output, (code,) = run_and_get_code(compiled, hidden, positions, state)
        else:
            with torch.compiler.set_stance("fail_on_recompile"):
                output = compiled(hidden, positions, state)
        expected = run_layer(hidden, positions, expected_state)
        assert_matches((output, state.caches), (expected, expected_state.caches))
    op_names = re.findall(r"^ +(?:buf\d+ = )?torch.ops.hotloop.(\w+)", code, re.MULTILINE)
    assert op_names == ["fused_linear", "rope_write_kv"] + ["fused_linear"] * 3
    assert not re.search(r"(cpp|triton)\w*_fused", code)
    assert torch._inductor.config.get_config_copy() == initial_config


def test_fusion_can_be_disabled():
    assert passes.options(fuse=False) == {}


def use_add_rms_norm(x, other, weight, vector):
    y, residual = ops.add_rms_norm(ops.linear(x, weight), other, vector)
    return ops.linear(y, weight), residual


def use_separate_projections(x, other, weight, vector):
    y = ops.rms_norm(x, vector)
    return ops.linear(y, weight), ops.linear(y, other)


def use_norm_twice(x, other, weight, vector):
    y = ops.rms_norm(x, vector)
    return ops.linear(y, weight), y


def use_projection_twice(x, other, weight, vector):
    y = ops.linear(x, weight)
    return ops.silu_and_mul(y), y + other


def add_projection_to_itself(x, other, weight, vector):
    y = ops.linear(x, weight)
    return y + y


def add_two_projections(x, other, weight, vector):
    return ops.linear(x, weight) + ops.linear(other, weight) + other


def add_incompatible_residuals(x, other, weight, vector):
    y = ops.linear(x, weight) + vector
    y = ops.linear(y, weight).add(other, alpha=2)
    y = ops.linear(y, weight) + other.T.contiguous().T
    return ops.linear(y.contiguous(), weight) + 1 + ops.linear(other, weight).float()


def add_fp32_residual(x, other, weight, vector):
    return ops.linear(x, weight) + other.float()


@pytest.mark.parametrize(
    "function, fused_call_count, unfused_ops",
    [
        (use_add_rms_norm, 2, []),
        (use_separate_projections, 1, []),
        (use_norm_twice, 1, ["rms_norm"]),
        (use_projection_twice, 1, ["add", "silu_and_mul"]),
        (add_projection_to_itself, 1, ["add"]),
        (add_two_projections, 2, ["add"]),
        (add_incompatible_residuals, 5, ["add"] * 5),
        (add_fp32_residual, 1, ["add"]),
    ],
)
def test_only_safe_fusions_are_applied(run_fusion_pass, function, fused_call_count, unfused_ops):
    args = make_tensor(3, 16), make_tensor(3, 16), make_tensor(16, 16), make_tensor(16)
    graph_text, output = run_fusion_pass(function, *args)
    op_names = re.findall(r"= (\w+)\(", graph_text)
    assert op_names.count("fused_linear") == fused_call_count
    fusible_ops = "add", "rms_norm", "add_rms_norm", "silu_and_mul"
    assert sorted(name for name in op_names if name in fusible_ops) == unfused_ops
    assert_matches(output, function(*args), exact=True)


@pytest.mark.parametrize("static_weights", [False, True])
def test_weights_are_settled_only_without_a_pending_write(run_fusion_pass, static_weights):
    def run_projections(x, weight, norm_weight, mutated_weight):
        x = ops.linear(x, weight)
        x = ops.linear(x, weight)
        x = ops.linear(x, ops.rms_norm(weight, norm_weight))
        x = ops.linear(ops.rms_norm(x, norm_weight * 2), weight)
        x = ops.linear(x, mutated_weight)
        mutated_weight.mul_(2)
        return x

    args = make_tensor(3, 16), make_tensor(16, 16), make_tensor(16), make_tensor(16, 16)
    graph_text, _ = run_fusion_pass(run_projections, *args, static_weights=static_weights)
    settled = [line.endswith("True)") for line in graph_text.splitlines() if "fused_linear" in line]
    assert settled == [static_weights, True, False, False, False]


def test_cache_key_depends_on_the_options():
    def get_cache_key(**options):
        return passes.options(**options)[CUSTOM_PASS_OPTION].uuid()

    assert get_cache_key() == get_cache_key()
    keys = {get_cache_key(), get_cache_key(static_weights=True), get_cache_key(plain_torch=True)}
    assert len(keys) == 3


@pytest.mark.parametrize("case", ["keys_returned", "two_epsilons", "flat_values", "values_from_q"])
def test_rope_and_write_variants(run_fusion_pass, case):
    def run_rope_and_write(q, k, v, positions, state):
        q = ops.rms_norm(q, state.q_norm)
        k = ops.rms_norm(k, state.k_norm, 1.0 if case == "two_epsilons" else 1e-6)
        q, k = ops.rope(q, k, positions, state.cos_sin)
        if case == "flat_values":
            v = v.flatten(1)
        elif case == "values_from_q":
            v = q * 2
        ops.write_kv(k, v, *state.caches, positions)
        return (q, k) if case == "keys_returned" else q

    args = make_tensor(5, 1, 16), make_tensor(5, 1, 16), make_tensor(5, 1, 16), torch.arange(5)
    state, expected_state = make_layer_state(), make_layer_state()
    graph_text, output = run_fusion_pass(run_rope_and_write, *args, state)
    assert ("rope_write_kv" in graph_text) == (case == "two_epsilons")
    expected = run_rope_and_write(*args, expected_state)
    assert_matches((output, state.caches), (expected, expected_state.caches), exact=True)
