"""Properties of incremental detokenization, for each tokenizer family."""

import functools
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hotloop.engine.detokenizer import Detokenizer
from hotloop.engine.incremental_decoder import Vocabulary
from tests.text.tiny_tokenizers import VOCAB_SIZE, get_tokenizer

BYTE_FAMILIES = ["byte_level", "byte_fallback"]
FAMILIES = [*BYTE_FAMILIES, "metaspace"]
TEXTS = st.text("ab é潮🙂\n", max_size=14)
deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@functools.cache
def get_vocabulary(family):
    return Vocabulary(get_tokenizer(family))


def encode_text(family, text):
    return get_tokenizer(family).encode(text, add_special_tokens=False)


def decode_tokens(family, token_ids):
    return get_tokenizer(family).decode(token_ids, skip_special_tokens=True)


def encode_bytes(family, data):
    if family == "byte_fallback":
        return get_tokenizer(family).convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])
    # The byte-level alphabet maps printable Latin-1 to itself, and the rest to U+0100 onwards.
    unprintable = [*range(33), *range(127, 161), 173]
    tokens = [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in data]
    return get_tokenizer(family).convert_tokens_to_ids(tokens)


def detokenize(family, prompt, output, stop=()):
    """Return the text, after checking that streaming and a single call agree."""
    streaming = Detokenizer(get_vocabulary(family), prompt, stop)
    text = "".join(streaming.append_tokens([token_id]) for token_id in output)
    text += streaming.get_remaining_text()
    batched = Detokenizer(get_vocabulary(family), prompt, stop)
    assert batched.append_tokens(output) + batched.get_remaining_text() == text
    return text


def get_complete_prefixes(family, token_ids):
    """Return the complete characters of `token_ids[:count]`, for each count."""
    prefixes = [""]
    for count in range(1, len(token_ids) + 1):
        # One missing byte makes `decode` replace a whole run of byte-fallback tokens.
        text = decode_tokens(family, token_ids[:count]).rstrip("\ufffd")
        prefixes.append(max(text, prefixes[-1], key=len))
    return prefixes


@pytest.mark.parametrize("family", [*FAMILIES, "python"])
@deterministic
@given(text=TEXTS)
@example(text="潮" * 20 + " a")
@example(text="a 🙂🙂a  b")
def test_every_split_of_prompt_and_output_keeps_all_characters(family, text):
    token_ids = encode_text(family, text)
    prefixes = get_complete_prefixes(family, token_ids)
    for start in range(len(token_ids) + 1):
        detokenizer = Detokenizer(get_vocabulary(family), token_ids[:start])
        streamed = ""
        for end in range(start + 1, len(token_ids) + 1):
            streamed += detokenizer.append_tokens([token_ids[end - 1]])
            assert prefixes[start] + streamed == prefixes[end]
            batched = Detokenizer(get_vocabulary(family), token_ids[:start])
            assert batched.append_tokens(token_ids[start:end]) == streamed
            assert batched.get_remaining_text() == detokenizer.get_remaining_text()
        assert detokenizer.get_remaining_text() == ""


@pytest.mark.parametrize("family", FAMILIES)
@deterministic
@given(prompt=st.text("a \ufffd🙂", max_size=6), output=st.text("a \ufffd🙂", max_size=40))
@example(prompt="a\ufffd", output="\ufffd" * 40 + " a")
def test_literal_replacement_characters_stay_on_their_side_of_the_split(family, prompt, output):
    prompt_ids = encode_text(family, prompt)
    output_ids = encode_text(family, output)
    actual = decode_tokens(family, prompt_ids) + detokenize(family, prompt_ids, output_ids)
    assert actual == decode_tokens(family, prompt_ids + output_ids)


@pytest.mark.parametrize("family", BYTE_FAMILIES)
@deterministic
@given(st.lists(st.binary(max_size=3) | TEXTS.map(str.encode), max_size=8).map(b"".join))
@example(b"\xff" * 50 + "🙂".encode() * 3 + b"\xf0\x9f")
def test_invalid_bytes_do_not_corrupt_adjacent_characters(family, data):
    actual = detokenize(family, encode_text(family, "a"), encode_bytes(family, data))
    expected = data.decode(errors="replace")
    if family == "byte_fallback":  # one U+FFFD per invalid byte
        escaped = data.decode(errors="surrogateescape")
        expected = escaped.translate(dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd"))
    assert actual == expected


@pytest.mark.parametrize("family", BYTE_FAMILIES)
def test_incomplete_character_of_the_prompt_is_not_output(family):
    prompt = encode_bytes(family, "a🙂".encode()[:-1])
    assert detokenize(family, prompt, []) == ""
    assert detokenize(family, prompt, encode_bytes(family, b"b")) == "b"


@pytest.mark.parametrize("family", FAMILIES)
@deterministic
@given(st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=60))
def test_arbitrary_tokens_match_tokenizer_decode(family, token_ids):
    expected = decode_tokens(family, token_ids)
    actual = detokenize(family, [], token_ids)
    if family != "byte_fallback" or "\ufffd" not in expected:
        assert actual == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_space_is_kept_after_many_tokens_without_text(family):
    without_text = [3, VOCAB_SIZE - 1] * 40
    first, second = encode_text(family, "b a")
    assert detokenize(family, [first, *without_text], [*without_text, second]) == " a"


@pytest.mark.parametrize("family", FAMILIES)
@deterministic
@given(text=TEXTS, stop=st.text("ab 潮", min_size=1, max_size=3))
def test_text_ends_at_the_token_that_completes_the_stop_string(family, text, stop):
    token_ids = encode_text(family, text)
    prefixes = get_complete_prefixes(family, token_ids)
    assert detokenize(family, [], token_ids, [stop]) == prefixes[-1].partition(stop)[0]
    detokenizer = Detokenizer(get_vocabulary(family), [], [stop])
    for token_id, prefix in zip(token_ids, prefixes[1:], strict=True):
        detokenizer.append_tokens([token_id])
        assert detokenizer.stopped == (stop in prefix)


@pytest.mark.parametrize(
    ("output", "stop", "expected"),
    [
        ("a<turn>b", ["<turn>"], "a"),
        ("a\ufffd<turn>b", ["<turn>"], "a\ufffd"),
        ("a\ufffd<turn>b", ["<turn>a"], "a\ufffdb"),
        ("a<turn>b\n<turn>ab", ["\n<turn>a"], "ab"),
        ("a<turn>", ["<turn>b"], "a"),
        ("a<turn>b", ["turn", ">"], "ab"),
        ("ba<s>b", ["ab", "<turn>"], "b"),
        ("bab", ["b\n", "ab", "a"], "b"),
    ],
)
def test_stop_strings_match_special_tokens_that_the_text_omits(output, stop, expected):
    assert detokenize("byte_level", [], encode_text("byte_level", output), stop) == expected


@pytest.mark.parametrize("family", BYTE_FAMILIES)
@pytest.mark.parametrize("unit", [b"a", b"\xff", "潮".encode(), "\ufffd".encode()])
def test_cost_per_token_is_independent_of_length(family, unit):
    vocabulary = Vocabulary(get_tokenizer(family))
    vocabulary.decode = mock.Mock(wraps=vocabulary.decode)
    token_ids = encode_bytes(family, unit * 200)
    detokenizer = Detokenizer(vocabulary, token_ids, ["ab"])
    for token_id in token_ids:
        detokenizer.append_tokens([token_id])
        assert len(detokenizer._buffer) <= 1
    assert all(len(call.args[0]) < 64 for call in vocabulary.decode.call_args_list)


def run_detokenizer(family, tokens, stop=(), **options):
    """Return the text, the stop reason and the number of tokens consumed."""
    detokenizer = Detokenizer(get_vocabulary(family), [], stop, **options)
    deltas = []
    for token_id in get_tokenizer(family).convert_tokens_to_ids(tokens):
        if not detokenizer.stopped:
            deltas.append(detokenizer.append_tokens([token_id]))
    return "".join(deltas) + detokenizer.get_remaining_text(), detokenizer.stop_reason, len(deltas)


@pytest.mark.parametrize(
    ("stop", "min_tokens", "expected"),
    [
        (["ab"], 1, ("", "ab", 2)),
        (["ab"], 2, ("ab", "ab", 4)),
        (["ab"], 4, ("ababc", None, 5)),
        (["abc", "b"], 2, ("aba", "b", 4)),
        (["abab"], 3, ("", "abab", 4)),
    ],
)
def test_stop_string_must_end_after_min_tokens(stop, min_tokens, expected):
    assert run_detokenizer("byte_level", list("ababc"), stop, min_tokens=min_tokens) == expected


@pytest.mark.parametrize("family", BYTE_FAMILIES)
@pytest.mark.parametrize(
    ("stop", "expected_text"),
    [
        ([], "<s>a<turn>b<s>é"),
        (["turn"], "<s>a<turn>b<s>é"),
        (["aa", "<turn>a"], "<s>a<turn>b<s>é"),
        (["<turn>b"], "<s>a"),
        (["ab"], "<s>"),
        (["é"], "<s>a<turn>b<s>"),
    ],
)
def test_skip_special_tokens_affects_only_the_text(family, stop, expected_text):
    tokenizer = get_tokenizer(family)
    tokens = ["<s>", "a", "<turn>", "b", "<s>"]
    tokens += tokenizer.convert_ids_to_tokens(encode_bytes(family, "é".encode()))
    text, *ending = run_detokenizer(family, tokens, stop, skip_special_tokens=False)
    skipped_text, *expected_ending = run_detokenizer(family, tokens, stop)
    assert text == expected_text and ending == expected_ending
    assert skipped_text == text.replace("<s>", "").replace("<turn>", "")
