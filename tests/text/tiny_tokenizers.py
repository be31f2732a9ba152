"""Small tokenizers of each family, and a tiny checkpoint for the text and CLI tests."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    ByT5Tokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<turn>"]
VOCAB_SIZE = 320  # larger than each tokenizer, like a padded LM head
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}"
    "{{ raise_exception('no tools: ' + message.content) }}"
    "{% endif %}"
    "<turn>{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<turn>{{ speaker | default('assistant') }}:{% endif %}"
)


def wrap_backend(backend):
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<unk>")


def create_byte_level_tokenizer():
    """GPT-2 style. Some of its tokens end one character and start the next."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate(SPECIAL_TOKENS + alphabet)}
    merges = [("Ġ", "a"), ("a", "b")]
    for first, second in " 潮", "a🙂", "潮潮", "🙂潮", "éa", "🙂 ":
        ((first_bytes, _),) = backend.pre_tokenizer.pre_tokenize_str(first)
        ((second_bytes, _),) = backend.pre_tokenizer.pre_tokenize_str(second)
        merges.append((first_bytes[-1], second_bytes[0]))
    for left, right in merges:
        vocab[left + right] = len(vocab)
    backend.model = models.BPE(vocab, merges)
    backend.decoder = decoders.ByteLevel()
    return wrap_backend(backend)


def create_byte_fallback_tokenizer():
    """Llama 2 style: Metaspace with byte fallback, and a decoder that strips the first space."""
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁", "▁")]
    tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé"]
    tokens += [left + right for left, right in merges]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    return tokenizer


def create_metaspace_tokenizer():
    """Metaspace without byte fallback. Its decoder strips the spaces of the first token."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=20, special_tokens=SPECIAL_TOKENS, show_progress=False)
    backend.train_from_iterator(["a ab b é 潮 🙂 \ufffd\n"], trainer)
    return wrap_backend(backend)


TOKENIZER_FACTORIES = {
    "byte_level": create_byte_level_tokenizer,
    "byte_fallback": create_byte_fallback_tokenizer,
    "metaspace": create_metaspace_tokenizer,
    "python": lambda: ByT5Tokenizer(extra_ids=0),  # not implemented by the tokenizers library
}


@functools.cache
def get_tokenizer(family):
    return TOKENIZER_FACTORIES[family]()


def save_checkpoint(directory, family, chat_template=CHAT_TEMPLATE):
    """Save a random Llama whose config names `<s>` as EOS, while its tokenizer names `</s>`."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.2,
        eos_token_id=1,
    )
    LlamaForCausalLM(config).save_pretrained(directory)
    tokenizer = TOKENIZER_FACTORIES[family]()
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(directory)
    return directory
