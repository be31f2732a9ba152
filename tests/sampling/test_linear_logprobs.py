"""`linear_logprobs` equals `token_logprobs` on fp32 logits, within a bounded workspace."""

import sys

import pytest
import torch

from compile_tests.compare import assert_matches
from compile_tests.offline import GPUS
from compile_tests.op_arguments import get_tensors
from hotloop import ops
from hotloop.ops.launch import Call
from hotloop.ops.registry import REGISTRY
from hotloop.ops.sampling.sample_inputs import create_linear_logprobs_inputs

OP_MODULE = sys.modules[ops.linear_logprobs.__module__]
MAX_WORKSPACE_BYTES = 640 << 20


def test_row_blocks_keep_ties_and_invalid_rows(run_op, monkeypatch):
    monkeypatch.setattr(OP_MODULE, "_MAX_BLOCK_ROWS", 2)
    monkeypatch.setattr(OP_MODULE, "_BLOCK_ROW_MULTIPLE", 2)
    monkeypatch.setattr(OP_MODULE, "_MAX_REFERENCE_BLOCK_LOGITS", 2 * 144)
    hidden, weight, tokens, _ = create_linear_logprobs_inputs("cpu", rows=7, vocab_size=144)
    hidden[1] = 0  # all logits tie
    hidden[2, 5] = torch.nan
    tokens[4] = -100
    tokens[5] = 144
    logits = hidden.float() @ weight.float().T
    expected = ops.token_logprobs(logits, tokens, 1.0, num_logprobs=3, mode="raw")

    actual = ops.Logprobs(*run_op("linear_logprobs", hidden, weight, tokens.int(), 3))

    assert_matches(actual, expected)
    assert actual.token_ids[1, 1:].tolist() == [0, 1, 2]
    assert (actual.ranks == -1).nonzero()[:, 0].tolist() == [2, 4, 5]


@pytest.mark.parametrize("vocab_size", [100, 32768, 151936, 1 << 20])
def test_launcher_workspace_is_bounded(vocab_size):
    op = REGISTRY["linear_logprobs"]
    args = op.inputs("meta", rows=20479, vocab_size=vocab_size, hidden_size=1024)
    out = op.fake(*args)
    storages = set()
    for command in op.launch(GPUS[90], out, *args):
        operands = command.args if isinstance(command, Call) else command.keywords
        storages |= {tensor.untyped_storage() for tensor in get_tensors(operands)}
    storages -= {tensor.untyped_storage() for tensor in get_tensors((args, out))}
    assert 0 < sum(storage.nbytes() for storage in storages) < MAX_WORKSPACE_BYTES


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(weight=torch.ones(0, 4)), "weight must have 1 to 1048576 rows"),
        (dict(weight=torch.ones(5, 3)), r"weight must have shape \[V, 4\]"),
        (dict(tokens=torch.tensor([0])), r"tokens must have shape \[2\]"),
        (dict(num_logprobs=6), "num_logprobs must be from 0 to the vocabulary size 5"),
    ],
)
def test_invalid_argument_is_named(changes, message):
    arguments = dict(hidden=torch.ones(2, 4), weight=torch.ones(5, 4), tokens=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match=message):
        ops.linear_logprobs(**arguments | changes)


@pytest.mark.gpu
def test_full_size_head_matches_token_logprobs_in_bounded_memory(device):
    # Three full blocks, and a remainder that takes the Triton GEMM and splits each row's scan.
    hidden, weight, tokens, _ = create_linear_logprobs_inputs(
        device, rows=3 * 768 + 5, vocab_size=151936, hidden_size=1024
    )
    logits = ops.linear(hidden, weight, None, torch.float32)
    expected = ops.token_logprobs(logits, tokens, 1.0, num_logprobs=1, mode="raw")
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()

    actual = ops.linear_logprobs(hidden, weight, tokens, 1)

    assert torch.cuda.max_memory_allocated() - allocated_bytes < MAX_WORKSPACE_BYTES
    assert_matches(actual, expected)
