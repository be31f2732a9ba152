"""Ops under CUDA graph trees."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees

from compile_tests.compare import assert_matches
from compile_tests.op_arguments import (
    OpModule,
    compute_eager_results,
    create_arguments,
    get_mutated_arguments,
    get_tensors,
)
from hotloop.ops.plan import Plan

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_compiler")]


def test_replay_sees_inputs_changed_after_capture(op, device, monkeypatch):
    args = create_arguments(op, device)
    for cache in get_tensors(get_mutated_arguments(op, args)):
        torch._dynamo.mark_static_address(cache)
    compiled = torch.compile(OpModule(op.name, args), mode="reduce-overhead", fullgraph=True)
    python_calls = []

    def count_call(*args, run=Plan.run):
        python_calls[-1] += 1
        return run(*args)

    for step in range(5):
        values = get_tensors(create_arguments(op, device, seed=step))
        for tensor, value in zip(get_tensors(args), values, strict=True):
            tensor.copy_(value)
        expected = compute_eager_results(op, args)
        torch.compiler.cudagraph_mark_step_begin()
        python_calls.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(Plan, "run", count_call)
            out = compiled(*get_tensors(args))
        assert_matches(get_tensors((out, get_mutated_arguments(op, args))), expected, exact=True)

    assert python_calls == [1, 1, 0, 0, 0], "expected a warm-up, a capture and three replays"
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert list(cudagraph_trees.get_manager(device.index, create_if_none_exists=False).get_roots())
