"""The models and workloads by which hotloop's runtime and vLLM are both measured.

The weights are random and prompts are token ids. Prefix caching is off, and the context is capped
at 4096 tokens, or just above 8192 with --first-token.

start        seconds from before the engine's import to the first token: cold when its compile
             caches are empty, and warm on the next run.
decode       (time for 256 tokens - time for 1 token) / 255 after 512-token prompts.
throughput   output tokens per second, prefill included, for 256 requests submitted at once whose
             prompt and output lengths are each uniform in 100..1024.
first_token  milliseconds to generate one token after one prompt.

All but `start` follow a warm-up, and are the median of three runs, or one run if it takes over a
second. A small model at a small batch varies more between processes than within one.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

# Takes prompts, output lengths and sampling settings, and returns the generated token counts.
Generate = Callable[[list[list[int]], list[int], dict[str, Any]], list[int]]

PROMPT_LEN = 512
OUTPUT_LEN = 256
MAX_MODEL_LEN = 4096
FIRST_TOKEN_LENGTHS = 512, 8192
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    # No seed: a per-request seed would move vLLM off its default (FlashInfer) sampler.
    "sampled": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
}
QWEN3 = dict(
    architectures=["Qwen3ForCausalLM"], model_type="qwen3", vocab_size=151936,
    num_key_value_heads=8, head_dim=128, rope_theta=1e6, max_position_embeddings=40960,
)  # fmt: skip
LLAMA = dict(architectures=["LlamaForCausalLM"], model_type="llama", tie_word_embeddings=True)
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": dict(
        QWEN3, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28,
        num_attention_heads=16, tie_word_embeddings=True,
    ),
    "qwen3-8b": dict(
        QWEN3, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36,
        num_attention_heads=32, tie_word_embeddings=False,
    ),
    "smollm2-135m": dict(
        LLAMA, vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, rope_theta=1e5, max_position_embeddings=8192,
    ),
    "llama-3.2-1b": dict(
        LLAMA, vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
        num_attention_heads=32, num_key_value_heads=8, rope_theta=5e5, max_position_embeddings=8192,
    ),
    # Do not tune tiles for the next two: they are held out, to show whether tuning generalizes.
    "qwen2.5-1.5b": dict(
        architectures=["Qwen2ForCausalLM"], model_type="qwen2", vocab_size=151936,
        hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, num_attention_heads=12,
        num_key_value_heads=2, rope_theta=1e6, max_position_embeddings=32768,
        tie_word_embeddings=True,
    ),
    "smollm2-360m": dict(
        LLAMA, vocab_size=49152, hidden_size=960, intermediate_size=2560, num_hidden_layers=32,
        num_attention_heads=15, num_key_value_heads=5, rope_theta=1e5, max_position_embeddings=8192,
    ),
    "deepseek-v2-lite": dict(
        architectures=["DeepseekV2ForCausalLM"], model_type="deepseek_v2", vocab_size=102400,
        hidden_size=2048, intermediate_size=10944, num_hidden_layers=27,
        num_attention_heads=16, num_key_value_heads=16, tie_word_embeddings=False,
        kv_lora_rank=512, q_lora_rank=None, qk_nope_head_dim=128, qk_rope_head_dim=64,
        v_head_dim=128, moe_intermediate_size=1408, n_routed_experts=64, n_shared_experts=2,
        num_experts_per_tok=6, first_k_dense_replace=1, moe_layer_freq=1, n_group=1,
        topk_group=1, topk_method="greedy", scoring_func="softmax", norm_topk_prob=False,
        routed_scaling_factor=1.0, rope_theta=1e4, max_position_embeddings=163840,
        rope_scaling=dict(
            type="yarn", factor=40, beta_fast=32, beta_slow=1, mscale=0.707,
            mscale_all_dim=0.707, original_max_position_embeddings=4096,
        ),
    ),
}  # fmt: skip


def get_model_config(model: str) -> dict[str, Any]:
    """Return the contents of the model's config.json."""
    return dict(MODELS[model], dtype="bfloat16", hidden_act="silu", rms_norm_eps=1e-6)


def create_random_prompts(prompt_count: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [[rng.randint(0, 10000) for _ in range(length)] for _ in range(prompt_count)]


def measure_generation_seconds(
    generate: Generate,
    prompts: list[list[int]],
    output_lengths: list[int],
    mode: str,
    max_run_count: int = 3,
) -> float:
    durations: list[float] = []
    while len(durations) < max_run_count and not (durations and durations[0] > 1):
        start = time.perf_counter()
        actual_lengths = generate(prompts, output_lengths, SAMPLING[mode])
        durations.append(time.perf_counter() - start)
        if actual_lengths != output_lengths:
            raise RuntimeError("the engine did not return the requested number of tokens")
    return median(durations)


def measure_decode(generate: Generate, batch_size: int, mode: str) -> dict[str, Any]:
    prompts = create_random_prompts(batch_size, PROMPT_LEN)
    measure_generation_seconds(generate, prompts, [16] * batch_size, mode, max_run_count=1)
    one_token_seconds, total_seconds = (
        measure_generation_seconds(generate, prompts, [length] * batch_size, mode)
        for length in (1, OUTPUT_LEN)
    )
    step_ms = 1e3 * (total_seconds - one_token_seconds) / (OUTPUT_LEN - 1)
    return dict(batch=batch_size, mode=mode, ms_per_step=step_ms, one_token_s=one_token_seconds)


def measure_throughput(generate: Generate, mode: str) -> dict[str, Any]:
    rng = random.Random(0)
    prompts = [[rng.randint(0, 10000) for _ in range(rng.randint(100, 1024))] for _ in range(256)]
    output_lengths = [rng.randint(100, 1024) for _ in prompts]
    measure_generation_seconds(generate, prompts, [16] * len(prompts), mode, max_run_count=1)
    return dict(
        mode=mode,
        tokens_per_s=sum(output_lengths)
        / measure_generation_seconds(generate, prompts, output_lengths, mode),
    )


def measure_first_token(generate: Generate, length: int) -> dict[str, Any]:
    prompts = create_random_prompts(1, length)
    measure_generation_seconds(generate, prompts, [1], "greedy", max_run_count=1)
    return dict(
        prompt_tokens=length, ms=1e3 * measure_generation_seconds(generate, prompts, [1], "greedy")
    )


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, epilog=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="qwen3-0.6b")
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 8, 64, 256])
    parser.add_argument("--modes", choices=SAMPLING, nargs="+", default=list(SAMPLING))
    parser.add_argument("--throughput", action="store_true")
    parser.add_argument("--first-token", action="store_true")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--out", type=Path, help="JSON file, rewritten after each result")
    return parser


def get_max_model_len(args: argparse.Namespace) -> int:
    return max(FIRST_TOKEN_LENGTHS) + OUTPUT_LEN if args.first_token else MAX_MODEL_LEN


def run_workloads(
    generate: Generate,
    args: argparse.Namespace,
    start_time: float,
    describe_engine: Callable[[], Any],
) -> None:
    """Run the workloads that `args` select. `start_time` is the time before the engine's import."""
    results: dict[str, Any] = {"model": args.model, "kv_cache_dtype": args.kv_cache_dtype}

    def record_result(kind: str, row: dict[str, Any]) -> None:
        results.setdefault(kind, []).append(row)
        print("RESULT", args.model, kind, json.dumps(row), flush=True)
        if args.out:
            args.out.write_text(json.dumps(results, indent=1) + "\n")

    measure_generation_seconds(generate, [[0] * PROMPT_LEN], [1], "greedy", max_run_count=1)
    record_result("start", {"first_token_s": time.perf_counter() - start_time})
    for length in FIRST_TOKEN_LENGTHS if args.first_token else ():
        record_result("first_token", measure_first_token(generate, length))
    for mode in args.modes:
        for batch_size in args.batches:
            record_result("decode", measure_decode(generate, batch_size, mode))
        if args.throughput:
            record_result("throughput", measure_throughput(generate, mode))
    record_result("config", describe_engine())
