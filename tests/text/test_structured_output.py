"""Structured output: the masks of each kind of constraint, and the errors at submission."""

import dataclasses
import functools
import json
import random
import re
import sys
from typing import Literal

import numpy as np
import pydantic
import pytest

from hotloop import SamplingParams
from hotloop.engine.input_processing import ChatPrompt, InputProcessor
from tests.text.tiny_tokenizers import VOCAB_SIZE, get_tokenizer

CONFIG_EOS_ID = 1
TOKENIZER_EOS_ID = 2


class Item(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=3)
    count: int = pydantic.Field(ge=-5, le=40)
    tags: list[Literal["é", "<turn>"]] = pydantic.Field(max_length=2)


def is_balanced(text):
    depth = len(text) // 2
    return text == "(" * depth + "b" + ")" * depth


CHOICES = ["", " a", "</s>", "<turn>", 'say "🙂"\n', "ab", "abab"]
# Each constraint, and a function that is true for its valid outputs.
CONSTRAINTS = {
    "json_schema": (Item, Item.model_validate_json),
    "regex": (r" [ab/]{1,3}\d+潮?", re.compile(r" [ab/]{1,3}[0-9]+潮?").fullmatch),
    "choices": (CHOICES, CHOICES.__contains__),
    "grammar": ('start: "(" start ")" | "b"', is_balanced),
}


def create_processor(tokenizer, vocab_size=VOCAB_SIZE):
    return InputProcessor(tokenizer, vocab_size, [CONFIG_EOS_ID], 128, 128, use_prefix_cache=True)


@functools.cache
def get_processor(family="byte_level"):
    return create_processor(get_tokenizer(family))


def get_allowed_ids(request, vocab_size=VOCAB_SIZE):
    row = np.full(-(-vocab_size // 32), -1, np.int32)
    request.grammar.fill_bitmask(row)
    return [index for index in range(vocab_size) if row[index // 32] >> (index % 32) & 1]


def sample_uniformly(request):
    """Return the text of a random walk through the request's masks."""
    rng = random.Random(request.seed)
    token_ids = []
    while not request.grammar.is_complete:
        token_id = rng.choice(get_allowed_ids(request))
        request.grammar.accept_token(token_id)
        if token_id in request.stop_ids:
            break
        token_ids.append(token_id)
    detokenizer = request.create_detokenizer()
    return detokenizer.append_tokens(token_ids) + detokenizer.get_remaining_text()


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@pytest.mark.parametrize("field", CONSTRAINTS)
def test_masks_allow_only_valid_outputs(family, field):
    constraint, is_valid = CONSTRAINTS[field]
    params = SamplingParams(n=60, seed=0, **{field: constraint})
    requests = get_processor(family).create_samples(ChatPrompt([5]), params)
    texts = set(map(sample_uniformly, requests))
    assert len(texts) > 2 and all(map(is_valid, texts))


@pytest.mark.parametrize("choice", CHOICES)
def test_each_choice_is_reachable(choice):
    request = get_processor().create_request("a", SamplingParams(choices=[choice]))
    assert sample_uniformly(request) == choice


def test_thousands_of_choices():
    choices = [f"label {index}" for index in range(5000)]
    request = get_processor().create_request("a", SamplingParams(choices=choices))
    assert sample_uniformly(request) in choices


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_stop_tokens_are_allowed_only_after_a_valid_output(ignore_eos):
    a_id, b_id = get_tokenizer("byte_level").convert_tokens_to_ids(["a", "b"])
    params = SamplingParams(regex="[bc]a?", stop_token_ids=[b_id, 319], ignore_eos=ignore_eos)
    stop_ids = {b_id, 319} if ignore_eos else {b_id, 319, CONFIG_EOS_ID, TOKENIZER_EOS_ID}
    request = get_processor().create_request("a", params)
    (c_id,) = get_allowed_ids(request)
    request.grammar.accept_token(c_id)
    assert set(get_allowed_ids(request)) == {a_id, *stop_ids} and not request.grammar.is_complete
    request.grammar.accept_token(a_id)
    assert set(get_allowed_ids(request)) == stop_ids and request.grammar.is_complete


@pytest.mark.parametrize("vocab_size", [200, 1001])
def test_model_vocabulary_may_differ_from_the_tokenizer(vocab_size):
    tokenizer = get_tokenizer("byte_level")
    params = SamplingParams(regex=".+")
    request = create_processor(tokenizer, vocab_size).create_request([5], params)
    all_ids = get_allowed_ids(get_processor().create_request([5], params))
    assert max(all_ids) < len(tokenizer)
    expected = [token_id for token_id in all_ids if token_id < vocab_size]
    assert get_allowed_ids(request, vocab_size) == expected


def test_rejected_token_raises_only_for_its_sample():
    first, second = get_processor().create_samples("a", SamplingParams(choices=["a"], n=2))
    with pytest.raises(ValueError, match="choices cannot continue"):
        first.grammar.accept_token(10)
    assert not first.grammar.is_complete and sample_uniformly(second) == "a"


def test_grammar_that_requires_a_stop_token_raises():
    params = SamplingParams(regex="b", stop_token_ids=get_tokenizer("byte_level").encode("b"))
    with pytest.raises(ValueError, match="regex cannot continue: only a stop token matches"):
        get_allowed_ids(get_processor().create_request("a", params))


def test_equal_constraints_compile_once(monkeypatch):
    import llguidance

    sources = []
    matcher_class = llguidance.LLMatcher

    def create_matcher(tokenizer, source, **options):
        sources.append(source)
        return matcher_class(tokenizer, source, **options)

    create_matcher.grammar_from_lark = matcher_class.grammar_from_lark
    monkeypatch.setattr(llguidance, "LLMatcher", create_matcher)
    schemas = Item, Item.model_json_schema(), {"type": "null"}
    params = [SamplingParams(json_schema=schema, n=2) for schema in schemas]
    create_processor(get_tokenizer("byte_level")).create_requests(["a"] * 3, params)
    assert len(sources) == 2


def test_schema_may_set_the_separators():
    schema = {"const": {"a": [1, 2]}, "x-guidance": {"item_separator": ",", "key_separator": ":"}}
    requests = get_processor().create_samples("a", SamplingParams(json_schema=schema, n=8))
    assert set(map(sample_uniformly, requests)) == {json.dumps(schema["const"]).replace(" ", "")}


@pytest.mark.parametrize(
    ("field", "constraint", "message"),
    [
        ("json_schema", {"type": "text"}, "Invalid type: text"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ("json_schema", {"$ref": "#/missing"}, "does not exist"),
        ("json_schema", {"x-guidance": 1}, "x-guidance"),
        ("regex", "(", "unclosed group"),
        ("regex", "a\\", "backslash"),
        ("regex", r"[^\s\S]", "no token matches"),
        ("choices", ["\ud800"], ""),
        ("grammar", "start: missing", "missing"),
        ("grammar", "", "start"),
    ],
    ids=ascii,
)
def test_invalid_constraint_is_rejected_at_submission(field, constraint, message):
    params = [SamplingParams(), SamplingParams(**{field: constraint})]
    with pytest.raises(ValueError, match=rf"(?s)prompts\[1\]: {field} .*{message}"):
        get_processor().create_requests(["a", "a"], params)


@pytest.mark.parametrize("family", [None, "python", "metaspace"])
def test_unsupported_tokenizer_is_rejected(family):
    processor = create_processor(family and get_tokenizer(family))
    with pytest.raises(ValueError, match=r"regex .*tokenizer"):
        processor.create_request([5], SamplingParams(regex="a"))


def test_finished_outputs_are_valid_in_a_mixed_batch(llm):
    params = [
        SamplingParams(n=8, seed=0, max_tokens=100, **{field: constraint})
        for field, (constraint, _) in CONSTRAINTS.items()
    ]
    unconstrained = SamplingParams(seed=0, max_tokens=8)
    conversation = [{"role": "user", "content": "a"}]
    *completions, last = llm.chat([conversation] * 5, [*params, unconstrained])
    validators = [is_valid for _, is_valid in CONSTRAINTS.values()]
    for completion in completions:
        assert completion.finish_reason == "stop"
        assert validators[completion.prompt_index](completion.text)
    assert last.token_ids == llm.chat(conversation, unconstrained)[0].token_ids

    sample = completions[5]
    (repeated,) = llm.chat(conversation, dataclasses.replace(params[0], n=1, seed=sample.seed))
    assert repeated.token_ids == sample.token_ids != completions[0].token_ids


@pytest.mark.parametrize("options", [{}, {"ignore_eos": True}, {"min_tokens": 9}], ids=str)
@pytest.mark.parametrize("choice", ["", "a b"])
def test_complete_output_finishes_the_request(llm, options, choice):
    (completion,) = llm.generate("a", SamplingParams(choices=[choice], max_tokens=20, **options))
    assert (completion.text, completion.finish_reason) == (choice, "stop")


def test_missing_llguidance_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance.hf", None)
    processor = create_processor(get_tokenizer("byte_level"))
    assert processor.create_request("a", SamplingParams()).grammar is None
    with pytest.raises(ModuleNotFoundError, match=r"choices requires .*\.\[structured\]"):
        processor.create_request("a", SamplingParams(choices=["a"]))
