"""Validation of `SamplingParams`, a checkpoint's defaults, and the seeds of samples."""

import dataclasses
import math

import pytest

from hotloop import SamplingParams
from hotloop.engine.input_processing import InputProcessor
from hotloop.engine.sampling_params import MAX_SAMPLE_COUNT, create_default_sampling_params


def create_processor(seed=None):
    return InputProcessor(None, 50, [1], 64, 48, use_prefix_cache=True, seed=seed)


def get_seeds(processor, prompt_count=1, **fields):
    requests = processor.create_requests([[5]] * prompt_count, SamplingParams(**fields))
    return [request.seed for request in requests]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 0}, "n must be from 1 to 16384"),
        ({"n": MAX_SAMPLE_COUNT + 1}, "n must be from 1 to 16384"),
        ({"prompt_logprobs": True}, "prompt_logprobs must be an integer"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens=5 exceeds max_tokens=4"),
        ({"skip_special_tokens": "no"}, "skip_special_tokens must be a bool"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices are mutually exclusive"),
        ({"regex": "\ud800"}, "regex is not valid Unicode"),
        ({"choices": "yes"}, "choices must be a list of strings"),
        ({"choices": []}, "choices must contain at least one"),
        ({"json_schema": dict}, "json_schema must be a dict or a pydantic model"),
        ({"json_schema": {"maximum": math.inf}}, "json_schema is not serializable"),
        ({"grammar": b"start: /a/"}, "grammar must be a string"),
    ],
    ids=ascii,
)
def test_invalid_field_is_named(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SamplingParams(**fields)


def test_none_disables_a_filter():
    assert SamplingParams(top_k=None, top_p=None, min_p=None) == SamplingParams()


def test_positional_order():
    params = SamplingParams(0.5, 3, 0.9, 0.1, 7, 12, 2, "x", [4], True, 1.1, 1, 2, {3: 1}, "raw")
    assert (params.seed, params.max_tokens, params.logit_bias, params.n) == (7, 12, {3: 1}, 1)


def test_schema_is_copied():
    schema = {"enum": [1]}
    params = SamplingParams(json_schema=schema)
    schema["enum"].append(2)
    assert dataclasses.replace(params, seed=1).json_schema == {"enum": [1]}


def test_defaults_come_from_the_generation_config():
    config = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 9, "max_length": 5}
    expected = SamplingParams(temperature=0.6, top_k=5, max_tokens=9, n=2)
    assert create_default_sampling_params(config, {"top_k": 5, "n": 2}) == expected
    greedy_config = {**config, "do_sample": False}
    assert create_default_sampling_params(greedy_config, {}).temperature == 0
    assert create_default_sampling_params(greedy_config, {"temperature": 1}).temperature == 1
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p"):
        create_default_sampling_params({"top_p": 0}, {})
    assert create_default_sampling_params({"top_p": 0}, {"top_p": None}) == SamplingParams()


def test_samples_are_ordered_by_prompt_and_then_by_sample():
    params = [SamplingParams(n=3, max_tokens=None), SamplingParams(max_tokens=4)]
    requests = create_processor().create_requests([[5], [6, 7]], params)
    indices = [(request.prompt_index, request.sample_index) for request in requests]
    assert indices == [(0, 0), (0, 1), (0, 2), (1, 0)]
    assert [request.first_sample for request in requests] == [None, requests[0], requests[0], None]
    assert [request.max_total_tokens for request in requests] == [48, 48, 48, 6]


def test_neighboring_seeds_share_no_sample_seed():
    seeds = [get_seeds(create_processor(), n=50, seed=seed) for seed in range(-10, 10)]
    assert [sample_seeds[0] for sample_seeds in seeds] == list(range(-10, 10))
    assert len({seed for sample_seeds in seeds for seed in sample_seeds}) == 1000
    assert get_seeds(create_processor(), n=3, seed=0) == seeds[10][:3]


def test_seed_source():
    processor = create_processor(seed=1)
    seeds = get_seeds(processor, 2, n=2)
    assert get_seeds(processor, seed=9) == [9]
    seeds += get_seeds(processor, n=2)
    assert seeds == get_seeds(create_processor(seed=1), 3, n=2) and len(set(seeds)) == 6
    assert not set(seeds) & set(get_seeds(create_processor(seed=2), 3, n=2))
    assert get_seeds(create_processor()) != get_seeds(create_processor())


def test_stream_rejects_several_samples():
    with pytest.raises(ValueError, match="n=2"):
        create_processor().create_request([5], SamplingParams(n=2))


def test_prompt_logprobs_is_limited_by_the_vocabulary():
    with pytest.raises(ValueError, match="prompt_logprobs must be from 0 to 50"):
        create_processor().create_request([5], SamplingParams(prompt_logprobs=51))


def test_dataset_column_named_like_a_constraint_is_ignored():
    request = create_processor().create_request({"input_ids": [5], "choices": ["a"], "n": 3}, None)
    assert request.grammar is None and request.params.n == 1
