"""A request that overflows or asks for many logprobs must not affect any other."""

from unittest import mock

import pytest
import torch

from hotloop import LLM, ops
from tests.engine.helpers import create_greedy_params, create_params, create_prompts, get_token_ids

OVERFLOW_TOKEN = 255
PREFIX = list(range(100, 138))  # ends inside a page
PARAMS = create_greedy_params(3)


@pytest.fixture
def create_fp16_llm(model_directory, reference, device):
    """In these LLMs, the first layer's value for `OVERFLOW_TOKEN` exceeds the range of fp16."""
    weights = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 5] = 0
    embedding[OVERFLOW_TOKEN] = torch.eye(32)[5]
    weights["model.layers.0.input_layernorm.weight"][5] = 1
    weights["model.layers.0.self_attn.v_proj.weight"][3, 5] = 4e4

    def create(**options):
        options = dict(device=device, graph_mode="eager", kv_cache_tokens=1024) | options
        llm = LLM(model_directory, dtype="float16", **options)
        llm.load_weights(weights)
        return llm

    return create


def test_overflow_fails_only_its_own_request(create_fp16_llm):
    overflowing = [*PREFIX, OVERFLOW_TOKEN, *range(20)]
    with create_fp16_llm() as llm:
        failed, same_batch = llm.generate([overflowing, [*PREFIX, 1]], PARAMS)
        later = llm.generate([[*PREFIX, token] for token in range(100)], PARAMS)
        assert llm.stats().prefix_hit_tokens >= 32 * 100
        (repeated,) = llm.generate(overflowing, PARAMS)
    assert failed.finish_reason == repeated.finish_reason == "error" and "NaN" in failed.error
    assert {completion.finish_reason for completion in [same_batch, *later]} == {"length"}


def test_overflow_during_decode_ends_the_request(create_fp16_llm):
    with create_fp16_llm() as llm:
        (failed,) = llm.generate(PREFIX, create_greedy_params(logit_bias={OVERFLOW_TOKEN: 100}))
    assert (failed.token_ids, failed.finish_reason) == ([OVERFLOW_TOKEN], "error")


def test_overflow_does_not_spread_through_recycled_or_offloaded_pages(create_fp16_llm):
    """The overflowing prompt is chunked, so its early chunks are committed and then evicted."""
    options = dict(page_size=4, kv_cache_tokens=64, host_cache_tokens=256, max_batch_size=4)
    prompts = [list(range(1, 54)), PREFIX[:5], [*PREFIX[:9], 7], PREFIX[:11]]
    with create_fp16_llm(max_step_tokens=16, **options) as llm:
        expected = [get_token_ids(llm.generate(prompt, PARAMS)) for prompt in prompts]
    with create_fp16_llm(max_step_tokens=16, **options) as llm:
        (failed,) = llm.generate([*PREFIX[:9], OVERFLOW_TOKEN, *range(50)], PARAMS)
        assert failed.finish_reason == "error"
        assert [get_token_ids(llm.generate(prompt, PARAMS)) for prompt in prompts] == expected
        assert llm.stats().prefix_hit_tokens >= 8


def record_logprob_calls(max_count=None):
    """Patch the logprobs op. It raises MemoryError when asked for more than `max_count`."""
    original = ops.token_logprobs

    def compute_logprobs(*args):
        if max_count is not None and args[6] > max_count:
            raise MemoryError
        return original(*args)

    return mock.patch.object(ops, "token_logprobs", side_effect=compute_logprobs)


def test_large_logprobs_count_is_computed_for_its_own_row_only(llm):
    params = [create_params(0, 2, logprobs=count) for count in (1, 257, None, 30, 5, 25)]
    with record_logprob_calls() as op:
        completions = llm.generate(create_prompts(*[3] * 6), params)
    shapes = {(len(call.args[0]), call.args[6]) for call in op.call_args_list}
    assert shapes == {(6, 20), (2, 30), (1, 257)}
    counts = [each.top_logprobs and len(each.top_logprobs[1]) for each in completions]
    assert counts == [1, 257, None, 30, 5, 25]


def test_failure_in_logprobs_ends_only_its_own_request(create_llm):
    llm = create_llm(max_batch_size=4)
    prompts = create_prompts(*[3] * 6)
    params = [create_params(0, 4, logprobs=count) for count in (1, 250, None, 130, 5, None)]
    expected = get_token_ids(llm.generate(prompts, params))
    with record_logprob_calls(max_count=200):
        completions = llm.generate(prompts, params)
    assert completions[1].error == "computing logprobs=250 failed with MemoryError"
    expected[1] = []
    assert get_token_ids(completions) == expected
