"""Prompt logprobs, samples, token masks and cutoffs through CUDA graphs, with a tiny model."""

import dataclasses
import json
from array import array

import pytest

from benchmarks.workloads import get_model_config
from hotloop import LLM, SamplingParams, Stream
from hotloop.engine.request import Request
from tests.engine.helpers import create_greedy_params, create_params, create_prompts, get_token_ids
from tests.engine.synchronous_engine import CyclicGrammar

pytestmark = pytest.mark.gpu

# The chunks have captured and uncaptured sizes.
PROMPTS = create_prompts(150, 37, 2, 20)
TOLERANCE = 0.05  # nats, between fp16 kernels with different reduction orders


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    config = get_model_config("qwen3-0.6b") | dict(num_hidden_layers=2, vocab_size=5000)
    config |= dict(bos_token_id=0, eos_token_id=1)
    (directory / "config.json").write_text(json.dumps(config))
    with LLM(
        directory,
        random_weights=True,
        dtype="float16",
        max_model_len=256,
        kv_cache_tokens=2048,
        max_batch_size=4,
        max_step_tokens=64,
        graph_mode="full",
        capture_sizes=[4, 32],
        prefix_caching=False,
    ) as llm:
        yield llm


def test_prompt_logprobs_match_those_of_decoding(llm):
    generated = llm.generate(PROMPTS, create_params(0, logprobs=2))
    for completion in generated:
        replay_count = llm.stats().graph_replays
        prompt = completion.prompt_token_ids + completion.token_ids
        (scored,) = llm.generate([prompt], create_params(0, 1, prompt_logprobs=2))
        assert len(scored.prompt_logprobs) == len(prompt)
        assert scored.prompt_logprobs[-12:] == pytest.approx(completion.logprobs, abs=TOLERANCE)
        assert all(len(top) == 2 for top in scored.prompt_top_logprobs[1:])
    assert llm.stats().graph_replays > replay_count


def test_samples_share_one_prefill(llm):
    hit_count = llm.stats().prefix_hit_tokens
    params = create_params(7, n=6, logprobs=0, prompt_logprobs=0)
    samples = llm.generate([PROMPTS[0]], params)
    assert llm.stats().prefix_hit_tokens - hit_count >= 5 * 128
    assert len(set(map(tuple, get_token_ids(samples)))) == 6
    for sample in samples:
        prompt = PROMPTS[0] + sample.token_ids
        (scored,) = llm.generate([prompt], create_params(0, 1, prompt_logprobs=0))
        expected = pytest.approx(scored.prompt_logprobs, abs=TOLERANCE)
        assert sample.prompt_logprobs + sample.logprobs == expected


def test_grammars_mix_with_other_requests(llm):
    params = create_params(0, logprobs=0, repetition_penalty=1.2)
    grammars = [CyclicGrammar(9), None, CyclicGrammar(5)]
    requests = [
        Request(array("i", prompt), params, len(prompt) + 12, (), grammar=grammar)
        for prompt, grammar in zip(PROMPTS, grammars, strict=False)
    ]
    llm._batcher.enqueue(requests)
    first, plain, last = (Stream(request, llm._batcher.cancel).result(60) for request in requests)
    CyclicGrammar(9).assert_matches(first.token_ids)
    CyclicGrammar(5).assert_matches(last.token_ids)
    assert (first.finish_reason, plain.finish_reason) == ("stop", "length")
    (scored,) = llm.generate([PROMPTS[0] + first.token_ids], create_params(0, 1, prompt_logprobs=0))
    assert first.logprobs == pytest.approx(scored.prompt_logprobs[-9:], abs=TOLERANCE)


def test_min_tokens_masks_stop_tokens(llm):
    params = SamplingParams(seed=0, ignore_eos=True, stop_token_ids=[31], logit_bias={31: 100})
    params_list = [dataclasses.replace(params, min_tokens=count) for count in (0, 3, 9, 1)]
    outputs = get_token_ids(llm.generate(PROMPTS, params_list))
    assert [output.index(31) for output in outputs] == [0, 3, 9, 1]


@pytest.mark.parametrize("count", [20, 30])
def test_cutoff_is_the_last_kept_token(llm, count):
    settings = [dict(top_k=5), dict(top_k=15, top_p=0.6), dict(top_k=20, min_p=0.5)]
    params = [create_params(0, logprobs=count, logprobs_mode="processed", **s) for s in settings]
    *completions, raw = llm.generate(PROMPTS, [*params, create_greedy_params(logprobs=0)])
    assert raw.cutoff_token_ids is None
    for completion in completions:
        assert completion.cutoff_token_ids == [list(top)[-1] for top in completion.top_logprobs]
