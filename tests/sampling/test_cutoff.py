"""`find_cutoff` describes exactly the tokens that have a finite processed logprob."""

import math

import pytest
import torch

from compile_tests.kernel_runner import run_kernels
from hotloop import ops
from hotloop.ops.registry import REGISTRY
from hotloop.ops.sampling.cutoff import find_cutoff
from hotloop.ops.sampling.sample_inputs import create_sample_arguments


def run_reference(name, *args):
    return REGISTRY[name].run_reference(*args)


@pytest.mark.parametrize("run_op", [run_reference, run_kernels])
def test_cutoff_is_the_last_token_with_a_finite_logprob(run_op, device):
    torch.manual_seed(0)
    logits, temperature, _, _, *filters = create_sample_arguments(device, 8, vocab_size=4200)
    logits = (logits * 4).round() / 4  # many ties
    logits[:, ::3] = -math.inf
    logits[5, 4100] = math.nan
    logits[6, 7] = math.inf
    logits[7] = -math.inf
    token_ids, cutoff_logits = run_op("find_cutoff", logits, temperature, *filters)
    assert token_ids[5:].tolist() == [-1] * 3 and cutoff_logits[5:].isnan().all()
    assert torch.equal(cutoff_logits[:5], logits[range(5), token_ids[:5]].float())

    def compute_logprobs(tokens):
        settings = [setting[:5] for setting in (temperature, *filters)]
        return ops.token_logprobs(logits[:5], tokens, *settings).logprobs[:, 0]

    order = logits[:5].argsort(dim=1, descending=True, stable=True)
    cutoff_indices = (order == token_ids[:5, None]).nonzero()[:, 1]
    assert compute_logprobs(token_ids[:5]).isfinite().all()
    assert compute_logprobs(order[range(5), cutoff_indices + 1]).isneginf().all()


def test_settings_may_be_numbers():
    token_ids, logits = find_cutoff(torch.tensor([[1.0, 3.0, 1.0, 1.0]]), 0.5, top_k=3)
    assert (token_ids.tolist(), logits.tolist()) == ([2], [1.0])
