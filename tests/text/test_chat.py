"""Chat options and output text, through `LLM`."""

import pytest

from hotloop import LLM, SamplingParams
from tests.text.tiny_tokenizers import CHAT_TEMPLATE, save_checkpoint

GREEDY = SamplingParams(temperature=0, seed=0, max_tokens=4, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "a b"}]


def force_tokens(llm, tokens, **options):
    """Return parameters under which the model generates the distinct `tokens` in order."""
    token_ids = llm.tokenizer.convert_tokens_to_ids(tokens)
    logit_bias = {token_id: 5000 - 100 * index for index, token_id in enumerate(token_ids)}
    return SamplingParams(
        seed=0, logit_bias=logit_bias, presence_penalty=10000, max_tokens=len(tokens), **options
    )


def test_completion_keeps_its_leading_space_and_a_chat_reply_does_not(llm):
    params = force_tokens(llm, ["▁a", "▁b"])
    assert llm.generate("a 🙂🙂🙂", params)[0].text == " a b"
    (reply,) = llm.chat(MESSAGES, sampling_params=params)
    assert reply.text == llm.tokenizer.decode(reply.token_ids) == "a b"
    assert "".join(event.text for event in llm.submit(llm.encode_chat(MESSAGES), params)) == "a b"
    assert llm.chat(MESSAGES, params, continue_final_message=True)[0].text == " a b"


@pytest.mark.parametrize("stop", [(), "never"])
def test_max_tokens_inside_a_character_keeps_earlier_characters(llm, stop):
    tokens = [f"<0x{byte:02X}>" for byte in "潮\n🙂".encode()[:-2]]
    stream = llm.submit("a", force_tokens(llm, tokens, stop=stop))
    assert "".join(event.text for event in stream) == stream.result().text == "潮\n\ufffd\ufffd"


def test_special_token_as_stop_string(llm):
    (completion,) = llm.generate("a", force_tokens(llm, ["b", "<turn>", "a"], stop="<turn>"))
    assert (completion.text, completion.finish_reason) == ("b", "stop")
    assert len(completion.token_ids) == 2


@pytest.mark.parametrize("eos_token", ["<s>", "</s>"], ids=["config", "tokenizer"])
def test_eos_of_config_and_tokenizer_both_stop(llm, eos_token):
    tokens = ["b", eos_token, "a"]
    (reply,) = llm.chat(MESSAGES, force_tokens(llm, tokens))
    assert (reply.text, reply.finish_reason) == ("b", "stop")
    (reply,) = llm.chat(MESSAGES, force_tokens(llm, tokens, ignore_eos=True))
    assert (reply.text, reply.finish_reason) == ("ba", "length")


def test_template_variables(llm):
    expected = llm.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, speaker="b")
    assert expected["input_ids"] != llm.encode_chat(MESSAGES)
    for options in (
        {"speaker": "b"},
        {"speaker": "b", "tools": [], "enable_thinking": False, "chat_template_kwargs": None},
        {"chat_template_kwargs": {"speaker": "b", "unused": 1}},
    ):
        assert llm.encode_chat(MESSAGES, **options) == expected["input_ids"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 1}, r"SamplingParams\(max_tokens="),
        ({"max_new_tokens": 1}, "max_new_tokens"),
        ({"content": "a"}, "content"),
        ({"truncation": True}, "truncation"),
        ({"chat_template_kwargs": "a"}, "must be a mapping"),
        ({"speaker": "a", "chat_template_kwargs": {"speaker": "b"}}, "speaker.*both"),
    ],
)
def test_keywords_without_effect_are_rejected(llm, options, message):
    with pytest.raises(TypeError, match=message):
        llm.chat(MESSAGES, **options)


def test_control_tokens_in_messages_are_encoded_as_by_transformers(llm, monkeypatch):
    if hasattr(llm.tokenizer, "sanitize_control_tokens"):
        monkeypatch.setattr(llm.tokenizer, "sanitize_control_tokens", True)
    messages = [{"role": "user", "content": "a<turn>b"}]
    expected = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert llm.encode_chat(messages) == expected["input_ids"]


def test_invalid_conversations_are_named(llm):
    rejected = [{"role": "tool", "content": "a" * 10**6}]
    with pytest.raises(ValueError, match=r"conversations\[1\].*no tools") as error:
        llm.chat([MESSAGES, rejected])
    assert len(str(error.value)) < 500
    for conversations in "a", MESSAGES[0], None:
        with pytest.raises(TypeError, match="conversations must be"):
            llm.chat(conversations)


def test_explicit_chat_template_on_a_base_model(llm, tmp_path):
    save_checkpoint(tmp_path, "byte_fallback", chat_template=None)
    with LLM(tmp_path, device="cpu", kv_cache_tokens=128) as base_llm:
        with pytest.raises(ValueError, match="chat_template="):
            base_llm.chat(MESSAGES)
        actual = base_llm.chat(MESSAGES, GREEDY, chat_template=CHAT_TEMPLATE, speaker="b")
    assert actual == llm.chat(MESSAGES, GREEDY, speaker="b")
