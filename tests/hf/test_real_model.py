"""`hotloop.hf.generate` with a real checkpoint, on a CPU in fp32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StopStringCriteria

import hotloop

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Hi", "The three primary colours are", "def fibonacci(n):\n    if n < 2:\n"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL_NAME, padding_side="left")


@pytest.fixture(scope="module")
def generate_text(tokenizer):
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)

    def generate(prompts, custom_generate=hotloop.hf.generate, **options):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        sequences = model.generate(
            **inputs, custom_generate=custom_generate, max_new_tokens=16, **options
        )
        return tokenizer.batch_decode(sequences, skip_special_tokens=True)

    return generate


def test_greedy_batch_equals_transformers(generate_text):
    assert generate_text(PROMPTS) == generate_text(PROMPTS, custom_generate=None)


def test_seeded_row_is_the_same_alone_and_in_a_batch(generate_text):
    options = dict(do_sample=True, temperature=0.9, top_p=0.95)
    batch_texts = generate_text(PROMPTS, seeds=[5, 6, 7], **options)
    assert generate_text(PROMPTS[1:2], seeds=[6], **options) == batch_texts[1:2]
    assert generate_text(PROMPTS[1:2], seeds=[7], **options) != batch_texts[1:2]


def test_fp8_cache_and_stop_strings(generate_text, tokenizer):
    criterion = StopStringCriteria(tokenizer, ["."])
    (text,) = generate_text(
        ["The capital of France is"], kv_cache_dtype="fp8", stopping_criteria=[criterion]
    )
    assert text == "The capital of France is Paris."
