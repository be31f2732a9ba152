"""SmolLM2's real weights, on the CPU in fp32."""

import torch
import transformers

from hotloop import LLM
from hotloop.cli import DEFAULT_MODEL
from hotloop.testing import compare_logprobs
from tests.engine.helpers import create_greedy_params, get_token_ids

PROMPTS = [
    "Once",
    "The capital of France is",
    "def fibonacci(n):\n    '''Return the n-th Fibonacci number, counting from zero.'''\n",
]
OPTIONS = dict(device="cpu", dtype="float32", kv_cache_tokens=512)


def test_greedy_tokens_match_transformers():
    with LLM(DEFAULT_MODEL, **OPTIONS) as llm:
        completions = llm.generate(PROMPTS, create_greedy_params(32))
        tokenizer = llm.tokenizer
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="left")
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=32)[:, -32:]
    assert get_token_ids(completions) == expected.tolist()
    expected_texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert [completion.text for completion in completions] == expected_texts


def test_graph_mode_matches_eager():
    options = OPTIONS | dict(capture_sizes=[4, 8, 32, 64], max_batch_size=4, max_step_tokens=64)
    prompts = [*PROMPTS[:2], PROMPTS[2] * 4]
    comparison = compare_logprobs(DEFAULT_MODEL, prompts, max_tokens=6, **options)
    assert max(comparison.prefill, comparison.decode) < 1e-3 and comparison.tokens == 18
