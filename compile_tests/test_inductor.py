"""Ops under Inductor and torch.export."""

import io
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from compile_tests.compare import assert_matches
from compile_tests.op_arguments import (
    OpModule,
    clone_arguments,
    compute_eager_results,
    create_arguments,
    find_batch_dimensions,
    get_mutated_arguments,
    get_tensors,
)
from hotloop import ops

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# A graph of our ops alone needs no generated kernel and no copy.
COPY_PATTERN = re.compile(r"(cpp|triton)\w*_fused|\.copy_\(|aten\.(clone|copy)")


def assert_matches_eager(module, op, args):
    expected = compute_eager_results(op, args)
    out = module(*get_tensors(args))
    assert not any(tensor.requires_grad for tensor in get_tensors(out))
    assert_matches(get_tensors((out, get_mutated_arguments(op, args))), expected, exact=True)


def test_one_graph_without_copies_serves_every_batch_size(op, device):
    args = create_arguments(op, device, rows=2)
    for tensor, dims in zip(get_tensors(args), find_batch_dimensions(op, device), strict=True):
        torch._dynamo.mark_dynamic(tensor, dims)
    compiled = torch.compile(OpModule(op.name, args), fullgraph=True)
    _, (code,) = run_and_get_code(assert_matches_eager, compiled, op, args)
    assert f"hotloop.{op.name}" in code
    assert not COPY_PATTERN.search(code), code
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in 3, 16, 37:
            assert_matches_eager(compiled, op, create_arguments(op, device, rows=rows))


def test_export_is_saved_and_loaded(op, device):
    args = create_arguments(op, device, rows=5)
    dynamic = [
        dict.fromkeys(d, torch.export.Dim.DYNAMIC) for d in find_batch_dimensions(op, device)
    ]
    program = torch.export.export(
        OpModule(op.name, args), tuple(get_tensors(args)), dynamic_shapes=(tuple(dynamic),)
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file)
    assert op.overload in [node.target for node in loaded.graph.nodes]
    assert_matches_eager(loaded.module(), op, create_arguments(op, device, rows=11))


def test_clone_passed_beside_its_original_stays_a_copy(device):
    def step(k, v, cache, slots):
        k_cache = cache.clone()
        ops.write_kv(k, v, k_cache, cache, slots)
        return k_cache

    k, v = torch.randn(2, 2, 1, 8, device=device)
    args = (
        k.clone(),
        v.clone(),
        torch.randn(4, 1, 8, device=device),
        torch.tensor([3, 1]).to(device),
    )
    eager_args = clone_arguments(args)
    compiled = torch.compile(step, fullgraph=True)
    assert_matches((compiled(*args), args), (step(*eager_args), eager_args), exact=True)
