"""Prompt logprobs, several samples per prompt, token masks and kept KV pages."""

import dataclasses
from array import array
from unittest import mock

import numpy as np
import pytest
import torch

from hotloop import SamplingParams, Sequence, Stream
from hotloop.engine.executor import WeightUpdate
from hotloop.engine.request import Request
from tests.engine.helpers import compute_reference_logits, create_params, create_prompts
from tests.engine.synchronous_engine import CyclicGrammar, SynchronousEngine

PROMPT, OTHER_PROMPT = create_prompts(18, 7, vocab_size=96)


def submit_samples(engine, sample_count, max_tokens=6, use_prefix_cache=False, **settings):
    params = SamplingParams(n=sample_count, max_tokens=max_tokens, **settings)
    requests = []
    for index in range(sample_count):
        first_sample = requests[0] if requests else None
        tokens = array("i", PROMPT)
        requests.append(
            Request(
                tokens, params, len(PROMPT) + max_tokens, (), seed=index, first_sample=first_sample
            )
        )
        requests[-1].use_prefix_cache = use_prefix_cache
    engine.core.add_requests(requests)
    return [Stream(request, engine.core.cancel_request) for request in requests]


def generate_alone(prompt=PROMPT, max_tokens=6, **settings):
    engine = SynchronousEngine()
    stream = engine.submit(prompt, max_tokens, **settings)
    engine.run_to_completion()
    return stream.result(0)


def assert_samples_match(streams, first_seed=0, **settings):
    for seed, stream in enumerate(streams, first_seed):
        actual = stream.result(0)
        expected = generate_alone(seed=seed, **settings)
        assert (actual.token_ids, actual.prompt_ranks) == (
            expected.token_ids,
            expected.prompt_ranks,
        )
        assert actual.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-4)


def assert_prompt_logprobs_match(completion, reference, top_count):
    prompt = torch.tensor(completion.prompt_token_ids)
    logprobs = reference(prompt[None]).logits[0, :-1].log_softmax(1)
    expected = logprobs.gather(1, prompt[1:, None])
    assert completion.prompt_logprobs == pytest.approx([None, *expected[:, 0].tolist()], abs=1e-4)
    assert completion.prompt_ranks == [None, *(logprobs > expected).sum(1).tolist()]
    assert completion.prompt_top_logprobs[0] is None
    for actual, row in zip(completion.prompt_top_logprobs[1:], logprobs, strict=True):
        values, token_ids = row.topk(top_count)
        expected_top = dict(zip(token_ids.tolist(), values.tolist(), strict=True))
        assert actual == pytest.approx(expected_top, abs=1e-4)


def test_prompt_logprobs_match_transformers(create_llm, reference):
    llm = create_llm(max_batch_size=4, max_step_tokens=13, kv_cache_tokens=128, page_size=16)
    prompts = create_prompts(47, 1, 2, 30, 31, 33)
    top_counts = [3, 1, 0, 2, 25, 0]
    params = [create_params(0, 24, prompt_logprobs=count) for count in top_counts]
    llm.generate(prompts[0], create_params(0, 1))  # fills the prefix cache
    for completion, count in zip(llm.generate(prompts, params), top_counts, strict=True):
        assert_prompt_logprobs_match(completion, reference, count)
    assert llm.stats().preemptions


def test_prompt_of_max_model_len_is_scored(create_llm, reference):
    llm = create_llm(max_model_len=32)
    for completion in llm.generate(create_prompts(32), create_params(0, prompt_logprobs=1, n=2)):
        assert (completion.token_ids, completion.finish_reason) == ([], "length")
        assert_prompt_logprobs_match(completion, reference, 1)


@pytest.mark.parametrize("step_count", [1, 2])
def test_prompt_logprobs_survive_preemption_during_prefill(step_count):
    engine = SynchronousEngine(max_step_tokens=7)
    stream = engine.submit(PROMPT, 6, prompt_logprobs=1)
    engine.run_steps(step_count)
    engine.scheduler.preempt_request(engine.scheduler.partial_prefill)
    engine.run_to_completion()
    assert_samples_match([stream], prompt_logprobs=1)


def test_weight_update_during_prefill_rescores_the_whole_prompt():
    engine = SynchronousEngine(max_step_tokens=7)
    interrupted = engine.submit(PROMPT, 1, prompt_logprobs=0)
    engine.run_steps(1)
    engine.core.begin_weight_update()
    engine.model.load_weights({"model.norm.weight": torch.ones(engine.model.config.hidden_size)})
    engine.core.end_weight_update(WeightUpdate(True, False, None))
    engine.run_to_completion()
    later = engine.submit(PROMPT, 1, prompt_logprobs=0)
    engine.run_to_completion()
    assert interrupted.result(0).prompt_logprobs == pytest.approx(later.result(0).prompt_logprobs)


def test_prompt_logprobs_error_ends_only_the_samples_of_its_prompt():
    engine = SynchronousEngine(page_count=32)
    healthy = engine.submit(OTHER_PROMPT, 6)
    failing = submit_samples(engine, 2, prompt_logprobs=5)
    with mock.patch.object(engine.model, "compute_logprobs", side_effect=MemoryError):
        engine.run_to_completion()
    for stream in failing:
        assert stream.result(0).error == "computing prompt_logprobs=5 failed with MemoryError"
        assert stream.result(0).prompt_logprobs is None
    assert healthy.result(0).token_ids == generate_alone(OTHER_PROMPT).token_ids


@pytest.mark.parametrize("use_prefix_cache", [False, True])
@pytest.mark.parametrize("prompt_logprobs", [None, 1])
def test_samples_share_one_prefill(use_prefix_cache, prompt_logprobs):
    engine = SynchronousEngine(page_count=16)  # and a batch of 4
    streams = submit_samples(engine, 6, 6, use_prefix_cache, prompt_logprobs=prompt_logprobs)
    engine.run_to_completion()
    assert engine.core.get_stats().prefix_hit_tokens == 5 * 16
    assert len({tuple(stream.result(0).token_ids) for stream in streams}) > 1
    assert_samples_match(streams, prompt_logprobs=prompt_logprobs)
    assert any(map(engine.pool.allocator.is_shared, range(16))) == use_prefix_cache


@pytest.mark.parametrize("settings", [dict(n=2), dict(prompt_logprobs=0), dict(regex="a")])
def test_registered_sequence_rejects_params_by_name(settings):
    with pytest.raises(ValueError, match=f"params.{next(iter(settings))} needs hotloop.LLM"):
        Sequence(0, None, [1], 2, 3, params=SamplingParams(**settings))


def test_samples_survive_preemption():
    engine = SynchronousEngine(page_count=10)
    streams = submit_samples(engine, 4, max_tokens=12)
    engine.run_to_completion()
    assert engine.core.get_stats().preemptions
    assert_samples_match(streams, max_tokens=12)


@pytest.mark.parametrize("step_count", [0, 1, 2, 3])
def test_samples_survive_the_cancellation_of_the_first(step_count):
    engine = SynchronousEngine(page_count=16, max_step_tokens=7)
    first, *others = submit_samples(engine, 3, prompt_logprobs=0)
    engine.run_steps(step_count)
    first.cancel()
    engine.run_to_completion()
    assert first.result(0).finish_reason == "cancelled"
    assert_samples_match(others, first_seed=1, prompt_logprobs=0)


def test_waiting_sample_scores_the_prompt_after_a_failed_step():
    engine = SynchronousEngine(max_step_tokens=7)
    first, second = submit_samples(engine, 2, prompt_logprobs=0)
    engine.run_steps(1)
    with mock.patch.object(engine.core.executor, "launch_step", side_effect=OSError):
        engine.run_steps(1)
    engine.run_to_completion()
    assert first.result(0).finish_reason == "error"
    assert_samples_match([second], first_seed=1, prompt_logprobs=0)


def test_grammars_mix_with_other_requests_under_preemption():
    engine = SynchronousEngine(page_count=9)
    plain = engine.submit(OTHER_PROMPT, 12)
    streams = [
        engine.submit(OTHER_PROMPT[:length], 20, grammar=CyclicGrammar(length + 8), seed=length)
        for length in (3, 4, 5)
    ]
    engine.run_to_completion()
    assert engine.core.get_stats().preemptions
    assert plain.result(0).token_ids == generate_alone(OTHER_PROMPT, 12).token_ids
    for token_count, stream in enumerate(streams, 11):
        assert stream.result(0).finish_reason == "stop"
        CyclicGrammar(token_count).assert_matches(stream.result(0).token_ids)


@pytest.mark.parametrize("method", ["fill_bitmask", "accept_token"])
def test_grammar_error_ends_only_its_request(method):
    engine = SynchronousEngine()
    grammar = CyclicGrammar(5)
    failing = engine.submit(PROMPT[:3], 6, grammar=grammar)
    healthy = engine.submit(OTHER_PROMPT, 6, grammar=CyclicGrammar(5))
    with mock.patch.object(grammar, method, side_effect=ValueError("too many states")):
        engine.run_to_completion()
    assert "ValueError: too many states" in failing.result(0).error
    CyclicGrammar(5).assert_matches(healthy.result(0).token_ids)


def test_grammar_takes_precedence_over_min_tokens():
    class StopOnlyGrammar(CyclicGrammar):
        def fill_bitmask(self, row):
            row[:] = np.array([1 << 7, 0, 0])

    completion = generate_alone(grammar=StopOnlyGrammar(5), stop_ids=[7], min_tokens=3)
    assert (completion.token_ids, completion.finish_reason) == ([7], "stop")


@pytest.mark.parametrize("count", [2, 30])
def test_min_tokens_masks_stop_tokens_and_raw_logprobs_stay_raw(llm, reference, count):
    raw_params = SamplingParams(
        seed=0, min_tokens=4, stop_token_ids=[31], logit_bias={31: 50, 256: 30}, logprobs=count
    )
    processed_params = dataclasses.replace(raw_params, min_tokens=2, logprobs_mode="processed")
    raw, processed = llm.generate([PROMPT] * 2, [raw_params, processed_params])
    assert (len(raw.token_ids), len(processed.token_ids), raw.stop_reason) == (5, 3, 31)
    for completion, masked_count in (raw, 0), (processed, 2):
        logits = compute_reference_logits(reference, PROMPT, completion.token_ids).detach()
        if masked_count:
            logits[:, [31, 256]] += torch.tensor([50, 30])
            logits[:masked_count, [31, 256]] = -torch.inf
        expected = logits.log_softmax(1).gather(1, torch.tensor(completion.token_ids)[:, None])
        assert completion.logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_events_have_logprobs_and_completions_name_their_stop_string(llm):
    text = llm.generate([PROMPT], create_params(0, logit_bias={64: 50}))[0].text
    stream = llm.submit(PROMPT, create_params(0, logit_bias={64: 50}, logprobs=1, stop=text[:3]))
    assert [event.logprob for event in stream] == [*stream.result().logprobs, None]
    assert (len(stream.result().logprobs), stream.result().stop_reason) == (3, text[:3])


def test_pages_kept_through_a_weight_update_never_enter_the_prefix_cache():
    engine = SynchronousEngine(page_count=16)
    stream = engine.submit(PROMPT, 6)
    engine.run_steps(3)
    engine.core.begin_weight_update()
    engine.core.end_weight_update(WeightUpdate(True, False, None, keep_kv_cache=True))
    engine.run_to_completion()
    engine.submit(PROMPT, 1)
    engine.run_to_completion()
    stats = engine.core.get_stats()
    assert (stats.preemptions, stats.prefix_hit_tokens) == (0, 0)
    assert_samples_match([stream])


@pytest.mark.parametrize("count", [20, 30])
def test_cutoffs_rebuild_the_kept_tokens(llm, reference, count):
    settings = [dict(top_k=5), dict(top_p=0.05), dict(min_p=0.9), dict(top_k=9, logit_bias={3: 2})]
    params = [
        create_params(0, temperature=0.7, logprobs=count, logprobs_mode="processed", **setting)
        for setting in settings
    ]
    *completions, raw = llm.generate([PROMPT] * 5, [*params, create_params(0, logprobs=count)])
    assert (raw.cutoff_logits, raw.cutoff_token_ids) == (None, None)
    for completion, setting in zip(completions, settings, strict=True):
        logits = compute_reference_logits(reference, PROMPT, completion.token_ids).detach()
        logits[:, 3] += setting.get("logit_bias", {}).get(3, 0)
        cutoffs = logits.gather(1, torch.tensor(completion.cutoff_token_ids)[:, None])
        assert completion.cutoff_logits == pytest.approx(cutoffs[:, 0].tolist(), abs=1e-4)
        logprobs = (logits.where(logits >= cutoffs, -torch.inf) / 0.7).log_softmax(1)
        expected = logprobs.gather(1, torch.tensor(completion.token_ids)[:, None])
        assert completion.logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
