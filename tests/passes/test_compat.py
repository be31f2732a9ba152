"""These tests fail if a private API that `hotloop.compat.inductor_internals` uses changes.

test_backend.py covers `compile_with_inductor`, the counters and `CUSTOM_PASS_OPTION`, and the
snapshots in test_fusion.py cover `AUTO_FUNCTIONALIZED` and `get_fake_mode`.
"""

import inspect

import pytest
import torch
from torch._inductor import cudagraph_trees, graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hotloop import passes
from hotloop.compat import inductor_internals

aten = torch.ops.aten


def test_argument_defaults_are_in_schema_order():
    defaults = inductor_internals.get_argument_defaults(aten.add.Tensor)
    assert list(defaults.items()) == [("self", None), ("other", None), ("alpha", 1)]


def test_size_hint_adds_no_guard():
    traced = make_fx(lambda x: x + 1, tracing_mode="symbolic")(torch.ones(7))
    (placeholder,) = traced.graph.find_nodes(op="placeholder")
    size = placeholder.meta["val"].shape[0]
    assert isinstance(size, torch.SymInt)
    assert inductor_internals.get_size_hint(size) == 7
    assert not size.node.shape_env.guards
    assert inductor_internals.get_size_hint(3) == 3
    assert inductor_internals.get_size_hint(ShapeEnv().create_unbacked_symint()) is None


def test_pattern_match_has_nodes_and_captures():
    x, neg, exp, _ = make_fx(lambda x: x.neg().exp())(torch.ones(1)).graph.nodes
    capture = inductor_internals.KeywordArg("x")
    pattern = inductor_internals.CallFunction(
        aten.exp.default, inductor_internals.CallFunction(aten.neg.default, capture)
    )
    match = inductor_internals.match_pattern(pattern, exp)
    assert match.kwargs == {"x": x}
    assert set(match.nodes) == {neg, exp}
    assert inductor_internals.match_pattern(pattern, neg) is None
    assert (
        inductor_internals.match_pattern(
            inductor_internals.CallFunction(aten.exp.default, pattern), exp
        )
        is None
    )


@pytest.mark.parametrize("requires_grad", [False, True])
def test_example_outputs_carry_requires_grad(requires_grad):
    outputs = []

    def record_outputs(module, example_inputs):
        outputs.extend(inductor_internals.get_example_outputs(module))
        return module

    x = torch.ones(2, requires_grad=requires_grad)
    torch.compile(lambda x: x * 2, backend=record_outputs)(x)
    assert [output.requires_grad for output in outputs] == [requires_grad]


def test_inductor_lowering_reads_the_exact_strides_metadata():
    node = torch.fx.Graph().placeholder("x")
    inductor_internals.require_exact_input_strides(node, (), {})
    (key,) = node.meta
    assert f'"{key}"' in inspect.getsource(graph.GraphLowering.call_function)


def test_global_custom_pass_and_mode_options():
    with torch._inductor.config.patch({inductor_internals.CUSTOM_PASS_OPTION: print}):
        assert inductor_internals.get_global_custom_pass() is print
    assert inductor_internals.list_mode_options("reduce-overhead")["triton.cudagraphs"]


def test_compiler_reset_frees_the_backends_cuda_graphs(monkeypatch):
    torch.compiler.reset()
    torch.compile(lambda: None, backend=passes.backend)()
    reset_calls = []
    monkeypatch.setattr(cudagraph_trees, "reset_cudagraph_trees", lambda: reset_calls.append(1))
    torch.compiler.reset()
    assert reset_calls
