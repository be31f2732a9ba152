"""Time `hotloop.hf.generate` beside transformers' compiled static cache and `generate_batch`.

    python -m benchmarks.hf_generate [--batches 1 8] [--only hotloop static]

The model is Qwen3-0.6B's architecture with random weights, in bf16. Prompts have 512 tokens, and
each row samples 256 more. A step's time is (time for 256 tokens - time for 1 token) / 255, so it
includes what a call spends on capturing its graph. Times are medians after a warm-up.
"""

import argparse
import functools
import itertools
import time
from statistics import median
from typing import Any

import torch
import transformers

import hotloop
from benchmarks.workloads import MODELS, OUTPUT_LEN, PROMPT_LEN

SAMPLING = dict(do_sample=True, temperature=0.7, top_k=50, top_p=0.9)
GENERATE_OPTIONS: dict[str, dict[str, Any]] = {
    "hotloop": dict(custom_generate=hotloop.hf.generate),
    "hotloop-fp8": dict(custom_generate=hotloop.hf.generate, kv_cache_dtype="fp8"),
    "static": dict(cache_implementation="static", max_cache_len=PROMPT_LEN + OUTPUT_LEN),
}
GENERATE_BATCH_USE_CUDA_GRAPH = {"generate_batch": None, "generate_batch-graphs": True}


def make_random_model() -> Any:
    settings = MODELS["qwen3-0.6b"] | dict(eos_token_id=None)
    del settings["architectures"]
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def generate_tokens(name: str, model: Any, prompts: torch.Tensor, token_count: int) -> list[int]:
    """Run the implementation `name`, and return the number of tokens generated for each row."""
    if name in GENERATE_OPTIONS:
        options = SAMPLING | GENERATE_OPTIONS[name]
        sequences = model.generate(prompts, max_new_tokens=token_count, **options)
        return [len(row) - PROMPT_LEN for row in sequences.cpu()]
    batching_config = transformers.ContinuousBatchingConfig(
        num_blocks=64, max_batch_tokens=4096, use_cuda_graph=GENERATE_BATCH_USE_CUDA_GRAPH[name]
    )
    config = transformers.GenerationConfig(max_new_tokens=token_count, eos_token_id=-1, **SAMPLING)
    results = model.generate_batch(
        prompts.tolist(), config, batching_config, persistent_manager=True
    )
    return [len(result.generated_tokens) for result in results.values()]


def measure_seconds(
    name: str, model: Any, batch_size: int, token_count: int, repeat_count: int
) -> float:
    """Return the median time to generate `token_count` tokens for each row."""
    durations = []
    for _ in range(repeat_count):
        prompts = torch.randint(model.config.vocab_size, (batch_size, PROMPT_LEN)).to(model.device)
        start = time.perf_counter()
        output_lengths = generate_tokens(name, model, prompts, token_count)
        durations.append(time.perf_counter() - start)
        assert output_lengths == [token_count] * batch_size, output_lengths
    return median(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*GENERATE_OPTIONS, *GENERATE_BATCH_USE_CUDA_GRAPH]
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| | batch | first call, s | first token, ms | step, ms |")
    print("| --- | --- | --- | --- | --- |")
    for name, batch_size in itertools.product(options.only, options.batches):
        torch.compiler.reset()
        measure = functools.partial(measure_seconds, name, make_random_model(), batch_size)
        first_call_seconds = measure(OUTPUT_LEN, repeat_count=1)
        first_token_ms = 1e3 * measure(1, options.repeats)
        total_ms = 1e3 * measure(OUTPUT_LEN, options.repeats)
        step_ms = (total_ms - first_token_ms) / (OUTPUT_LEN - 1)
        print(
            f"| {name} | {batch_size} | {first_call_seconds:.1f} | {first_token_ms:.1f} "
            f"| {step_ms:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
