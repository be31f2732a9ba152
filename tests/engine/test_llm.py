"""`LLM` on the CPU in fp32, against transformers and against requests that run alone."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hotloop import SamplingParams
from tests.engine.helpers import (
    assert_greedy_tokens_match,
    compute_reference_logits,
    create_greedy_params,
    create_params,
    create_prompts,
    get_token_ids,
)


def test_chunked_prefill_beside_decodes_matches_transformers(create_llm, reference):
    llm = create_llm(max_batch_size=3, max_step_tokens=16, page_size=4)
    assert_greedy_tokens_match(llm, reference, create_prompts(1, 50, 7, 33, 16), max_tokens=12)


@pytest.mark.parametrize("count", [4, 20, 21, 257])
def test_logprobs_and_ranks(llm, reference, count):
    (prompt,) = create_prompts(9)
    params = [
        create_params(1, logprobs=count),
        create_params(1, top_k=3, temperature=0.5, logprobs=count, logprobs_mode="processed"),
        create_params(1),
        create_params(1, logprobs=0),
    ]
    raw, processed, plain, sampled_only = llm.generate([prompt] * 4, params)
    assert plain.logprobs is None and plain.token_ids == raw.token_ids
    assert sampled_only.top_logprobs == [{}] * 12
    assert sampled_only.logprobs == pytest.approx(raw.logprobs, abs=1e-4)
    expected = compute_reference_logits(reference, prompt, raw.token_ids).log_softmax(1)
    for index, (row, token) in enumerate(zip(expected, raw.token_ids, strict=True)):
        top_ids, top_logprobs = zip(*raw.top_logprobs[index].items(), strict=True)
        assert raw.logprobs[index] == pytest.approx(row[token].item(), abs=1e-4)
        assert top_logprobs == pytest.approx(row.topk(count).values.tolist(), abs=1e-4)
        assert top_logprobs == pytest.approx(row[list(top_ids)].tolist(), abs=1e-4)
        assert raw.ranks[index] == (row > row[token]).sum()
    logits = compute_reference_logits(reference, prompt, processed.token_ids)
    expected = (logits / 0.5).topk(3).values.log_softmax(1)
    actual = torch.tensor([list(row.values()) for row in processed.top_logprobs])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_penalties_and_bias(llm, reference):
    prompt, plain_prompt = create_prompts(9, 5)
    settings = dict(repetition_penalty=1.3, presence_penalty=-1.5, frequency_penalty=0.7)
    params = create_greedy_params(24, logit_bias={7: 3.0}, logprobs=0, **settings)
    penalized, plain = llm.generate([prompt, plain_prompt], [params, create_greedy_params()])
    output = penalized.token_ids
    for index, row in enumerate(compute_reference_logits(reference, prompt, output)):
        assert abs(penalized.logprobs[index] - row.log_softmax(0)[output[index]]) < 1e-4
        seen = list({*prompt, *output[:index]})
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.3, row[seen] * 1.3)
        counts = torch.tensor(output[:index], dtype=torch.int64).bincount(minlength=257)
        row -= 0.7 * counts - 1.5 * (counts > 0)
        row[7] += 3
        assert output[index] == row.argmax()
    assert len(set(output)) < len(output)
    # These reuse the penalized request's row, and must not see its state.
    assert llm.generate(plain_prompt, create_greedy_params())[0].token_ids == plain.token_ids
    assert llm.generate(prompt, params)[0].token_ids == output


@pytest.mark.parametrize("count", [3, 30])
def test_raw_and_processed_logprobs_share_a_step_with_processors(llm, reference, count):
    (prompt,) = create_prompts(9)
    params = [
        create_greedy_params(1, logit_bias={7: 9.0}, logprobs=count, logprobs_mode=mode)
        for mode in ("raw", "processed")
    ]
    raw_logits = compute_reference_logits(reference, prompt, [7])[0]
    processed_logits = raw_logits + 9 * (torch.arange(257) == 7)
    completions = llm.generate([prompt] * 2, params)
    for completion, logits in zip(completions, (raw_logits, processed_logits), strict=True):
        values, token_ids = logits.log_softmax(0).topk(count)
        expected = dict(zip(token_ids.tolist(), values.tolist(), strict=True))
        assert completion.token_ids == [7]
        assert completion.top_logprobs == [pytest.approx(expected, abs=1e-4)]


def test_unseeded_request_reports_its_seed(llm):
    first, second = llm.generate(["a", "a"], create_params(None))
    assert first.token_ids != second.token_ids
    assert llm.generate("a", create_params(first.seed)) == [first]


def test_eos_stop_token_ids_and_max_model_len(create_llm):
    llm = create_llm(max_model_len=20)
    force_eos = SamplingParams(logit_bias={256: 100.0}, max_tokens=3)
    (stopped,) = llm.generate("a", force_eos)
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([256], "", "stop")
    ignore_eos = dataclasses.replace(force_eos, ignore_eos=True)
    assert get_token_ids(llm.generate("a", ignore_eos)) == [[256] * 3]
    truncated, empty = llm.generate(create_prompts(15, 20), create_params(0, 100))
    assert (len(truncated.token_ids), truncated.finish_reason) == (5, "length")
    assert (empty.token_ids, empty.finish_reason) == ([], "length")
    params = create_params(0, stop_token_ids=[truncated.token_ids[2]])
    (stopped,) = llm.generate(create_prompts(15), params)
    assert (stopped.token_ids, stopped.finish_reason) == (truncated.token_ids[:3], "stop")


def test_streamed_text_and_stop_strings(llm):
    bias = dict.fromkeys(llm.tokenizer.encode("abé"), 8.0)  # é takes two tokens
    stream = llm.submit("x", create_params(3, 100, logit_bias=bias))
    text_deltas = [event.text for event in stream]
    text = stream.result().text
    assert "".join(text_deltas) == text == llm.tokenizer.decode(stream.result().token_ids)
    index = text.index("é", 5)
    stop = text[index - 1 : index + 2]
    stream = llm.submit("x", create_params(3, 100, logit_bias=bias, stop=["never", stop]))
    assert "".join(event.text for event in stream) == text.partition(stop)[0]
    assert stream.result().text == text.partition(stop)[0]
    assert stream.result().finish_reason == "stop"


def test_chat_applies_the_template(llm):
    conversation = [{"role": "user", "content": "hi"}]
    params = create_params(0)
    assert llm.chat([conversation], params) == llm.generate("user: hi\nassistant:", params)
    with pytest.raises(ValueError, match="role"):
        llm.chat([[{"text": "hi"}]])


def test_threads_and_asyncio_get_the_same_tokens(llm):
    prompts = create_prompts(*range(1, 9))
    all_params = [create_params(seed) for seed in range(8)]
    expected = get_token_ids(llm.generate(prompts, all_params))

    def read_tokens(prompt, params):
        return [event.token_id for event in llm.submit(prompt, params) if not event.done]

    async def read_tokens_async(prompt, params):
        return [event.token_id async for event in llm.submit(prompt, params) if not event.done]

    async def read_all_async():
        return await asyncio.gather(*map(read_tokens_async, prompts, all_params))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read_tokens, prompts, all_params)) == expected
    assert asyncio.run(read_all_async()) == expected


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_prefix_caching(create_llm, prefix_caching):
    llm = create_llm(prefix_caching=prefix_caching, page_size=4)
    prefix, suffix = create_prompts(16, 5)
    prompts = [prefix, prefix + suffix, suffix + prefix, prefix[:7] + suffix]
    expected = get_token_ids(create_llm(prefix_caching=False).generate(prompts, create_params(0)))
    for hit_count in 16 + 4, 20 + 12 + 20 + 20 + 8:
        assert get_token_ids(llm.generate(prompts, create_params(0))) == expected
        assert llm.stats().prefix_hit_tokens == (hit_count if prefix_caching else 0)


def test_evicted_pages_are_restored_from_the_host_tier(create_llm):
    llm = create_llm(page_size=4, kv_cache_tokens=48, host_cache_tokens=256)
    first, second = create_prompts(33, 40)
    expected = llm.generate(first, create_params(0, 8))
    llm.generate(second, create_params(0, 8))  # uses every page
    assert llm.generate(first, create_params(0, 8)) == expected
    assert llm.stats().prefix_hit_tokens == 32


@pytest.mark.parametrize("host_cache_tokens", [0, 64])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preemption_around_a_page_boundary(create_llm, llm, prefix_caching, host_cache_tokens):
    small_llm = create_llm(
        page_size=4,
        kv_cache_tokens=24,
        host_cache_tokens=host_cache_tokens,
        prefix_caching=prefix_caching,
    )
    params = [create_params(seed, 16, frequency_penalty=0.5) for seed in (0, 1)]
    for length in 3, 4, 5, 6:
        prompts = create_prompts(8, length)
        preemption_count = small_llm.stats().preemptions
        assert small_llm.generate(prompts, params) == llm.generate(prompts, params)
        assert small_llm.stats().preemptions > preemption_count


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1, 257], {}, "257, outside the vocabulary"),
        ([-1], {}, "-1, outside the vocabulary"),
        ([2**70], {}, "vocabulary"),
        ([1.5], {}, "token ids"),
        (b"ab", {}, "not bytes"),
        ("\ud800", {}, "Unicode"),
        ("a" * 129, {}, "129 tokens, and max_model_len is 128"),
        ("a" * 10**7, {}, "characters, too many"),
        ("a", dict(stop_token_ids=[300]), "stop_token_ids"),
        ("a", dict(logit_bias={300: 1}), "logit_bias"),
        ("a", dict(logprobs=258), "logprobs"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_invalid_prompt_is_rejected_and_starts_no_request(llm, prompt, settings, message):
    with pytest.raises((TypeError, ValueError), match=rf"prompts\[1\].*{message}"):
        llm.generate(["valid", prompt], [create_greedy_params(), SamplingParams(**settings)])
    assert llm.stats().steps == 0


def test_prompts_may_be_arrays_and_tensors(llm):
    expected = llm.generate([[1, 2, 3]], create_greedy_params())
    for prompts in np.array([[1, 2, 3]]), torch.tensor([[1, 2, 3]]), torch.tensor([1, 2, 3]):
        assert llm.generate(prompts, create_greedy_params()) == expected
    assert llm.generate([]) == []
