"""`hotloop check`."""

import argparse
import random

import hotloop
from hotloop.cli.arguments import create_sampling_params, get_llm_options
from hotloop.cli.input_file import read_records

_PROMPT_LENGTHS = 1, 5, 17, 130, 600


def run_check(options: argparse.Namespace) -> int:
    params = create_sampling_params(options)
    prompts = []
    for record in read_records(options.prompts, options.input, options.input_format, params):
        if record.prompt is None:
            raise ValueError(f'{record.location}: check needs a valid record with a "prompt"')
        prompts.append(record.prompt)
    try:
        hotloop.testing.compare_logprobs(
            options.model,
            prompts or _create_random_prompts(options),
            max_tokens=options.max_tokens,
            **get_llm_options(options),
        )
    except AssertionError as error:
        print(f"FAILED: {error}")
        return 1
    print("PASSED")
    return 0


def _create_random_prompts(options: argparse.Namespace) -> list[list[int]]:
    """Return short and long prompts of seeded random token ids, which need no tokenizer."""
    llm_options = get_llm_options(options)
    config = hotloop.models.Checkpoint(options.model, llm_options.get("revision")).config
    max_length = config.max_positions
    for name in "max_model_len", "kv_cache_tokens":
        max_length = min(max_length, llm_options.get(name, max_length))
    max_prompt_length = max(max_length - options.max_tokens, 1)
    rng = random.Random(0)
    return [
        rng.choices(range(config.vocab_size), k=min(length, max_prompt_length))
        for length in _PROMPT_LENGTHS
    ]
