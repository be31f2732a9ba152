"""Tokenizers load from the files that people save, and errors name a damaged file."""

import codecs

import pytest
import tokenizers
import transformers

from hotloop.models import Checkpoint
from tests.models.model_helpers import create_reference_model, edit_json

TEXT = " two words\nend"
CONVERSATION = [dict(role="user", content=TEXT)]


def create_byte_level_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template="user:\n{{ messages[0].content }}"
    )


@pytest.fixture
def directory(tmp_path):
    create_reference_model("llama").config.save_pretrained(tmp_path)
    create_byte_level_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_a_checkpoint_without_a_vocabulary_has_no_tokenizer(directory):
    (directory / "tokenizer.json").unlink()
    assert Checkpoint(directory).load_tokenizer() is None


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3"])
def test_a_byte_level_tokenizer_labeled_as_llama_keeps_whitespace(directory, model_type):
    edit_json(directory / "config.json", model_type=model_type)
    edit_json(directory / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer = Checkpoint(directory).load_tokenizer()
    assert tokenizer.encode(TEXT) == create_byte_level_tokenizer().encode(TEXT)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_tokenizer_files_may_have_a_bom_and_crlf(directory, name):
    path = directory / name
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    tokenizer = Checkpoint(directory).load_tokenizer()
    assert tokenizer.apply_chat_template(CONVERSATION, tokenize=False) == f"user:\n{TEXT}"
    assert tokenizer.encode(TEXT) == create_byte_level_tokenizer().encode(TEXT)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("tokenizer.json", b'{"version": "1.0", "added'),
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b""),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b"{"),
        ("special_tokens_map.json", b"{"),
        ("chat_template.jinja", b"\xff\xfe\xfa"),
    ],
)
def test_a_damaged_tokenizer_file_is_named(directory, name, contents):
    (directory / name).write_bytes(contents)
    with pytest.raises(ValueError, match=f"{name} (is|must)"):
        Checkpoint(directory).load_tokenizer()
