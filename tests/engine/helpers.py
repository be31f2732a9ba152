"""Prompts, sampling parameters and expected values that the engine's tests share."""

import random

import torch

from hotloop import SamplingParams


def get_core(llm):
    return llm._batcher._core


def create_prompts(*lengths, vocab_size=256, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


def create_params(seed, max_tokens=12, **settings):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **settings)


def create_greedy_params(max_tokens=12, **settings):
    return create_params(0, max_tokens, temperature=0, **settings)


def get_token_ids(completions):
    return [completion.token_ids for completion in completions]


def compute_reference_logits(reference, prompt, output):
    """Return the logits from which each token of `output` was sampled."""
    return reference(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]


def assert_greedy_tokens_match(llm, reference, prompts, max_tokens=8):
    outputs = get_token_ids(llm.generate(prompts, create_greedy_params(max_tokens)))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == max_tokens
        assert output == compute_reference_logits(reference, prompt, output).argmax(1).tolist()
