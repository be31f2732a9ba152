"""Penalties, logit bias and the token bitmask, against literal expected values."""

import math

import pytest
import torch

from compile_tests.compare import assert_matches
from hotloop import ops
from hotloop.ops.registry import REGISTRY


def test_penalties(run_op):
    logits = torch.tensor([[4.0, -4, 4, 4, 4, 4]] * 2).bfloat16()
    # Tokens 0 and 1 are the prompt; the output is 2, 2, 1 and padding; 5 lies past the length.
    history = torch.tensor([[0, 1, 2, 2, 1, -1, 99, 5]] * 2)
    lengths = torch.tensor([2, 2]), torch.tensor([7, 7])
    penalties = torch.tensor([[2.0, 1], [0.5, 0], [0.25, 0]])
    out = run_op("apply_penalties", logits, history, *lengths, *penalties)
    assert out.tolist() == [[2, -8.75, 1, 4, 4, 4], [4, -4, 4, 4, 4, 4]]


def test_negative_history_length_is_empty(run_op):
    logits = torch.ones(1, 4)
    history_lens = torch.tensor([2 - 2**32])  # 2 if truncated to int32
    penalties = torch.full((3, 1), 2.0)
    args = logits, torch.tensor([[0, 1]]), torch.tensor([0]), history_lens, *penalties
    assert torch.equal(run_op("apply_penalties", *args), logits)


def test_logit_bias(run_op):
    ids = torch.tensor([[2, -1, 0, 0], [3, 1, -1, -1]])
    biases = torch.tensor([[1.5, math.nan, 1, 2], [9, -math.inf, 9, 9]])
    out = run_op("apply_logit_bias", torch.ones(2, 3), ids, biases)
    assert out.tolist() == [[4, 1, 2.5], [1, -math.inf, 1]]


def test_token_bitmask(run_op):
    bitmask = torch.tensor([[0b101, -(2**31)], [0, 1]], dtype=torch.int32)
    out = run_op("apply_token_bitmask", torch.ones(2, 70), bitmask)
    assert (out == 1).nonzero().tolist() == [[0, 0], [0, 2], [0, 63], [1, 32]]
    assert out.isneginf().sum() == 136


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("row_count", "vocab_size"), [(1, 151936), (33, 50257), (64, 32000), (17, 151936)]
)
@pytest.mark.parametrize("name", ["apply_temperature", "apply_logit_bias", "apply_token_bitmask"])
def test_large_inputs_use_larger_blocks(device, name, row_count, vocab_size):
    op = REGISTRY[name]
    args = op.inputs(device, row_count, vocab_size=vocab_size)
    assert_matches(getattr(ops, name)(*args), op.run_reference(*args), exact=True)
