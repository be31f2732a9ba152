"""The accepted forms of a prompt, and errors for the others."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from hotloop import SamplingParams

GREEDY = SamplingParams(temperature=0, seed=0, max_tokens=4, ignore_eos=True)
TEXTS = ["a b ab é", "b"]


class Table:
    """Iterates over its column names, like a DataFrame."""

    def keys(self):
        return ["prompt"]

    def __iter__(self):
        return iter(self.keys())


def test_mapping_prompts_equal_text_prompts(llm):
    text = TEXTS[0]
    token_ids = llm.tokenizer.encode(text)
    (expected,) = llm.generate(text, GREEDY)
    for prompt in (
        {"prompt": text, "answer": 4},
        {"prompt": token_ids},
        {"prompt_token_ids": token_ids, "prompt": "ignored"},
        {"input_ids": np.array(token_ids)},
        llm.tokenizer(text),
        llm.tokenizer(text, return_tensors="pt"),
    ):
        assert llm.generate(prompt, GREEDY) == [expected]
        assert llm.generate([prompt, text], GREEDY) == [expected, replace(expected, prompt_index=1)]
        assert llm.submit(prompt, GREEDY).result() == expected
    assert llm.generate(np.array(text), GREEDY) == [expected]


@pytest.mark.parametrize("return_tensors", [None, "pt", "np"])
@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_attention_mask_removes_padding(llm, padding_side, return_tensors):
    tokenizer = copy.deepcopy(llm.tokenizer)
    tokenizer.pad_token = "<unk>"
    batch = tokenizer(TEXTS, padding=True, padding_side=padding_side, return_tensors=return_tensors)
    assert llm.generate(batch, [GREEDY, GREEDY]) == llm.generate(TEXTS, GREEDY)


@pytest.mark.parametrize(
    ("prompts", "error_type", "message"),
    [
        ({}, TypeError, "needs the key prompt"),
        ({"text": "a"}, TypeError, r"but has \['text'\]"),
        ([{"role": "user", "content": "a"}], TypeError, r"prompts\[0\].*chat\(\)"),
        ({"prompt": "a", "multi_modal_data": {}}, TypeError, "multi_modal_data"),
        ({"prompt": "a", "max_tokens": 1}, TypeError, "max_tokens"),
        ({"prompt_token_ids": "a"}, TypeError, "prompt_token_ids must contain token ids"),
        ({"input_ids": 5}, TypeError, "input_ids"),
        ({"input_ids": []}, ValueError, "empty"),
        ({"input_ids": [5], "attention_mask": [0]}, ValueError, "empty"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, ValueError, "attention_mask has length 1"),
        ({"input_ids": [[5], [6]], "attention_mask": [1]}, ValueError, "attention_mask has 1 rows"),
        ({"input_ids": [5], "attention_mask": [2]}, ValueError, "0 and 1"),
        ([{"input_ids": [[5], [6]]}], ValueError, "batch of 2"),
        ({5, 6}, TypeError, "ordered"),
        (bytearray(b"ab"), TypeError, "not bytearray"),
        pytest.param(memoryview(b"ab"), TypeError, "not memoryview", id="memoryview"),
        (torch.tensor([True, False]), TypeError, "not bool"),
        (Table(), TypeError, "not Table"),
        (None, TypeError, "prompts must be"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_invalid_prompts_are_rejected(llm, prompts, error_type, message):
    with pytest.raises(error_type, match=message):
        llm.generate(prompts, GREEDY)


@pytest.mark.parametrize(
    "name", ["temperature", "seed", "stop_token_ids", "ignore_eos", "logit_bias", "logprobs_mode"]
)
def test_errors_do_not_repeat_a_large_value(name):
    for value in "a" * 10**6, 10**5000, {1: -(10**400)}, [["a" * 10**6] * 10**3]:
        if name == "stop_token_ids" and isinstance(value, dict):
            value = [value]
        with pytest.raises((TypeError, ValueError), match=name) as error:
            SamplingParams(**{name: value})
        assert len(str(error.value)) < 600
