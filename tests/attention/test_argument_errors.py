"""Errors for invalid attention arguments."""

import subprocess
import sys

import pytest
import torch

from tests.attention.cases import create_case

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("field", "transform", "message"),
    [
        ("q", lambda q: q.flatten(1), "q"),
        ("q", lambda q: q[:, :3], "multiple of k_cache's 2 heads"),
        ("q", lambda q: q[..., :16], "head size"),
        ("q", lambda q: q.repeat(1, 1, 2)[..., ::2], "q"),
        ("k_cache", lambda k: k.flatten(0, 1), "k_cache|v_cache"),
        ("v_cache", lambda v: v[:1], "v_cache"),
        ("block_table", lambda table: table[:2], "block_table"),
        ("block_table", torch.Tensor.float, "block_table"),
        ("seq_lens", lambda lengths: lengths[:2], "seq_lens"),
        ("query_starts", lambda _: torch.arange(4), "query_starts"),
        ("k_scale", lambda _: torch.ones(3), "k_scale"),
        ("window", lambda _: 0, "window"),
    ],
)
def test_error_names_the_invalid_argument(field, transform, message):
    case = create_case(CPU)
    setattr(case, field, transform(getattr(case, field)))
    with pytest.raises((ValueError, TypeError), match=message):
        case.call_op()


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (dict(head_size=264), "at most 256"),
        (dict(heads=(2, 1), head_size=32, value_size=33), "value_size"),
        (dict(heads=(2, 1), head_size=200, value_size=8), "value_size"),
        (dict(heads=(2, 1), head_size=576, value_size=520), "value_size"),
    ],
)
def test_sizes_above_the_limits_are_rejected(variant, message):
    with pytest.raises(ValueError, match=message):
        create_case(CPU, **variant).call_op()


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("block_table", (0, 1), 10**6, "block_table"),
        ("block_table", (0, 1), -1, "block_table"),
        ("seq_lens", 0, 10**6, "seq_lens"),
        ("query_starts", 1, 5, "query_starts"),
        ("query_starts", 0, -1, "query_starts"),
    ],
)
def test_index_out_of_range_raises_on_the_cpu(field, index, value, message):
    case = create_case(CPU, seq_lens=(40, 3), query_counts=(2, 1))
    getattr(case, field)[index] = value
    with pytest.raises(IndexError, match=message):
        case.call_op()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("page", "seq_len", "row_stop", "message"),
    [(2, 20, 2, "block_table"), (1, 33, 2, "seq_lens"), (1, 20, 3, "query_starts")],
)
def test_index_out_of_range_fails_an_assertion_on_the_gpu(page, seq_len, row_stop, message):
    program = f"""
import torch
from hotloop import ops
torch.set_default_device("cuda")
q, cache = torch.randn(2, 1, 32).half(), torch.randn(2, 16, 1, 32).half()
metadata = torch.tensor([[0, {page}]]), torch.tensor([{seq_len}]), torch.tensor([0, {row_stop}])
ops.paged_attention(q, cache, cache, *metadata).cpu()
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode != 0
    assert f"`{message} " in process.stdout + process.stderr
