"""Time SmolLM2-135M-Instruct on the CPU: `LLM` and `hotloop.hf.generate` beside transformers.

    python -m benchmarks.cpu_runtime {transformers,LLM,hf.generate} [--dtype float32]

Each prompt has 128 tokens, and gets 32 more, greedily. Results are the best of five runs. Each
implementation needs its own process, because OpenMP slows down once a second thread has used it.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

import hotloop
from benchmarks.workloads import create_random_prompts
from hotloop.cli import DEFAULT_MODEL
from hotloop.measure.timing import measure_wall_us

PROMPT_LEN = 128
OUTPUT_LEN = 32


def create_generate_function(
    name: str, dtype: str, graph_mode: str
) -> Callable[[list[list[int]], int, int], Any]:
    if name == "LLM":
        options: dict[str, Any] = dict(dtype=dtype, graph_mode=graph_mode, prefix_caching=False)
        llm = hotloop.LLM(DEFAULT_MODEL, device="cpu", **options)
        create_greedy_params = functools.partial(
            hotloop.SamplingParams, temperature=0, ignore_eos=True
        )
        return lambda prompts, token_count, _: llm.generate(
            prompts, create_greedy_params(max_tokens=token_count)
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)
    generate_options = dict(custom_generate=hotloop.hf.generate) if name == "hf.generate" else {}

    def generate(prompts: list[list[int]], token_count: int, _: int) -> None:
        input_ids = torch.tensor(prompts)
        attention_mask = torch.ones_like(input_ids)
        model.generate(
            input_ids,
            attention_mask=attention_mask,
            max_new_tokens=token_count,
            eos_token_id=None,
            **generate_options,
        )

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("implementation", choices=["transformers", "LLM", "hf.generate"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--graph-mode", default="auto")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    args = parser.parse_args()
    generate_tokens = create_generate_function(args.implementation, args.dtype, args.graph_mode)
    for batch_size in args.batches:
        prompts = create_random_prompts(batch_size, PROMPT_LEN)
        calls = (
            functools.partial(generate_tokens, prompts, token_count)
            for token_count in (1, OUTPUT_LEN)
        )
        first_token_ms, total_ms = (
            min(measure_wall_us(call, 1) for _ in range(5)) / 1e3 for call in calls
        )
        step_ms = (total_ms - first_token_ms) / (OUTPUT_LEN - 1)
        print(f"batch {batch_size}: first token {first_token_ms:,.0f} ms, step {step_ms:.1f} ms")


if __name__ == "__main__":
    main()
