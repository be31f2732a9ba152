"""Measure rollouts, scoring and structured output, in hotloop or in vLLM, with random weights.

    python -m benchmarks.rollouts hotloop --out hotloop.json
    PYTHONPATH=vllm python -m benchmarks.rollouts vllm --cases rollouts one_prompt scoring

rollouts     output tokens per second for 32 prompts of 512 tokens, with n = 8, 512 tokens out,
             temperature 1 and each token's logprob.
one_prompt   the same for one prompt.
scoring      prompt tokens per second for 128 prompts of 512 tokens, with prompt_logprobs=1.
json_step    a decode step at batch 64 with a JSON schema on every request, and without one.
json_valid   how many of 1,000 outputs under a schema finish, and how many of those are valid.

Prefix caching is on, and every run has new prompts. A time is the median of three runs after a
warm-up. Only the JSON cases load a tokenizer. vLLM detokenizes nothing, but hotloop does once it
has a tokenizer, so compare the other cases in a process without them.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import workloads
from benchmarks.end_to_end import create_llm
from benchmarks.peers import bench_vllm


class Output(NamedTuple):
    token_ids: list[int]
    finish_reason: str
    logprob_count: int  # of the prompt and the output


# Takes prompts and the keywords of hotloop's `SamplingParams`, and returns every sample.
Generate = Callable[[list[list[int]], dict[str, Any]], list[Output]]


class Workload(NamedTuple):
    prompt_count: int
    settings: dict[str, Any]
    logprob_count: int = 0  # expected in each output


PROMPT_LEN = workloads.PROMPT_LEN
ROLLOUT_SETTINGS = dict(n=8, max_tokens=512, temperature=1.0, logprobs=0)
THROUGHPUT_WORKLOADS = {
    "rollouts": Workload(32, ROLLOUT_SETTINGS, logprob_count=512),
    "one_prompt": Workload(1, ROLLOUT_SETTINGS, logprob_count=512),
    "scoring": Workload(
        128, dict(max_tokens=1, temperature=0.0, prompt_logprobs=1), logprob_count=PROMPT_LEN
    ),
}
JSON_CASES = "json_step", "json_valid"
JSON_BATCH_SIZE = 64
JSON_SAMPLE_COUNT = 1000
RECORD_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "user"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
# No output can finish within `OUTPUT_LEN` tokens, so the batch size is constant.
RECORD_LIST_SCHEMA = {"type": "array", "items": RECORD_SCHEMA, "minItems": 64}

_prompt_rng = random.Random(0)


def is_valid_record(text: str) -> bool:
    """Whether `text` satisfies `RECORD_SCHEMA`."""
    try:
        record = json.loads(text)
    except ValueError:
        return False
    match record:
        case {"name": str(name), "age": int(age), "role": "admin" | "user", **others}:
            return len(name) <= 24 and type(age) is int and 0 <= age <= 120 and not others
    return False


def create_prompts(prompt_count: int, length: int) -> list[list[int]]:
    return [_prompt_rng.choices(range(10000), k=length) for _ in range(prompt_count)]


def measure_seconds(generate: Generate, workload: Workload) -> float:
    settings = workload.settings | dict(ignore_eos=True)
    sample_count = workload.prompt_count * settings.get("n", 1)
    expected_counts = [(settings["max_tokens"], workload.logprob_count)] * sample_count
    durations = []
    for _ in range(4):
        prompts = create_prompts(workload.prompt_count, PROMPT_LEN)
        start = time.perf_counter()
        outputs = generate(prompts, settings)
        durations.append(time.perf_counter() - start)
        if [(len(output.token_ids), output.logprob_count) for output in outputs] != expected_counts:
            raise RuntimeError(f"the engine returned other token or logprob counts for {workload}")
    return median(durations[1:])


def measure_throughput(generate: Generate, workload: Workload) -> dict[str, float]:
    seconds = measure_seconds(generate, workload)
    token_count = workload.prompt_count * workload.settings.get("n", 1) * workload.logprob_count
    return dict(seconds=seconds, tokens_per_s=token_count / seconds)


def measure_json_step(generate: Generate) -> dict[str, float]:
    def measure_step_ms(**settings: Any) -> float:
        one_token_seconds, total_seconds = (
            measure_seconds(generate, Workload(JSON_BATCH_SIZE, settings | dict(max_tokens=length)))
            for length in (1, workloads.OUTPUT_LEN)
        )
        return 1e3 * (total_seconds - one_token_seconds) / (workloads.OUTPUT_LEN - 1)

    plain_ms = measure_step_ms(temperature=1.0)
    json_ms = measure_step_ms(temperature=1.0, json_schema=RECORD_LIST_SCHEMA)
    return dict(plain_ms=plain_ms, json_ms=json_ms, ratio=json_ms / plain_ms)


def count_valid_outputs(generate: Generate, tokenizer: Any) -> dict[str, int]:
    settings = dict(temperature=1.0, max_tokens=workloads.OUTPUT_LEN, json_schema=RECORD_SCHEMA)
    outputs = generate(create_prompts(JSON_SAMPLE_COUNT, 16), settings)
    texts = [
        tokenizer.decode(output.token_ids, skip_special_tokens=True)
        for output in outputs
        if output.finish_reason == "stop"
    ]
    return dict(sampled=len(outputs), finished=len(texts), valid=sum(map(is_valid_record, texts)))


@contextlib.contextmanager
def start_hotloop(args: argparse.Namespace, tokenizer: Any) -> Iterator[Generate]:
    from hotloop import SamplingParams

    def generate(prompts: list[list[int]], settings: dict[str, Any]) -> list[Output]:
        return [
            Output(
                completion.token_ids,
                completion.finish_reason,
                len(completion.logprobs or ()) + len(completion.prompt_logprobs or ()),
            )
            for completion in llm.generate(prompts, SamplingParams(**settings), use_tqdm=False)
        ]

    options = dict(prefix_caching=True, kv_cache_tokens=args.kv_cache_tokens)
    with create_llm(args.model, tokenizer=tokenizer, **options) as llm:
        yield generate


@contextlib.contextmanager
def start_vllm(args: argparse.Namespace, tokenizer: Any) -> Iterator[Generate]:
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    def generate(prompts: list[list[int]], settings: dict[str, Any]) -> list[Output]:
        settings = dict(settings, detokenize=False)
        if schema := settings.pop("json_schema", None):
            settings["structured_outputs"] = StructuredOutputsParams(json=schema)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return [
            Output(
                sample.token_ids,
                sample.finish_reason,
                len(sample.logprobs or ()) + len(request.prompt_logprobs or ()),
            )
            for request in llm.generate(inputs, SamplingParams(**settings), use_tqdm=False)
            for sample in request.outputs
        ]

    options = bench_vllm.create_engine_args(args) | dict(enable_prefix_caching=True)
    if tokenizer is not None:
        options |= dict(skip_tokenizer_init=False, tokenizer=args.tokenizer)
    llm = LLM(**options)
    if bench_vllm.is_moe(args.model):
        llm.collective_rpc("randomize_weights")
    yield generate


def main() -> None:
    case_names = [*THROUGHPUT_WORKLOADS, *JSON_CASES]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("engine", choices=["hotloop", "vllm"])
    parser.add_argument("--model", choices=workloads.MODELS, default="qwen3-0.6b")
    parser.add_argument("--cases", choices=case_names, nargs="+", default=case_names)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-cache-tokens", type=int, help="the size of hotloop's pool")
    parser.add_argument("--kv-cache-gib", type=float, help="the size of vLLM's pool")
    parser.add_argument("--out", type=Path, help="JSON file, rewritten after each result")
    parser.set_defaults(first_token=False, kv_cache_dtype="auto")  # for `create_engine_args`
    args = parser.parse_args()
    os.environ.update(bench_vllm.OFFLINE_ENVIRONMENT)
    tokenizer = None
    if set(args.cases) & set(JSON_CASES):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)

    cases: dict[str, Callable[[Generate], Any]] = {
        name: functools.partial(measure_throughput, workload=workload)
        for name, workload in THROUGHPUT_WORKLOADS.items()
    }
    cases["json_step"] = measure_json_step
    cases["json_valid"] = functools.partial(count_valid_outputs, tokenizer=tokenizer)
    results = {"engine": args.engine, "model": args.model}
    start_engine = start_hotloop if args.engine == "hotloop" else start_vllm
    with start_engine(args, tokenizer) as generate:
        for name in args.cases:
            results[name] = cases[name](generate)
            print("RESULT", args.engine, args.model, name, json.dumps(results[name]), flush=True)
            if args.out:
                args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
