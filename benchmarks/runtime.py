"""Measure the runtime's own costs.

    python -m benchmarks.runtime sampler       # step time with penalties and logprobs, over greedy
    python -m benchmarks.runtime busy          # GPU utilization during steady decoding
    python -m benchmarks.runtime scheduling    # host time per step against the queue's length
    python -m benchmarks.runtime soak          # memory over 10,000 requests
    python -m benchmarks.runtime growth        # time and memory at ten times the usual sizes

All but `scheduling` need a GPU, and use Qwen3-0.6B's architecture with random weights.
"""

import argparse
import functools
import gc
import json
import random
import resource
import time
from array import array
from collections import Counter, deque
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.end_to_end import create_llm, generate_tokens
from benchmarks.workloads import (
    PROMPT_LEN,
    SAMPLING,
    create_random_prompts,
    measure_generation_seconds,
)
from hotloop import LLM, SamplingParams
from hotloop.cache import KVPool
from hotloop.engine.kv_cache_manager import CacheKey, KVCacheManager
from hotloop.engine.request import Request
from hotloop.engine.scheduler import RequestState, Scheduler

MODEL = "qwen3-0.6b"
# A longer run fills the profiler's buffer, and the host stalls for milliseconds to get another.
PROFILED_TOKENS = 96

PENALTIES_AND_LOGPROBS = dict(
    repetition_penalty=1.1, presence_penalty=0.2, frequency_penalty=0.2, logprobs=5
)
SAMPLER_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": SAMPLING["greedy"],
    "greedy_penalized": SAMPLING["greedy"] | PENALTIES_AND_LOGPROBS,
    "sampled_penalized": SAMPLING["sampled"] | PENALTIES_AND_LOGPROBS,
}
# (batch size, history length). With the prefix cache, each case is prefilled only once.
SAMPLER_CASES = [
    (1, 32), (1, 512), (1, 16384), (8, 32), (8, 512), (8, 8192),
    (64, 32), (64, 512), (64, 2048), (256, 32), (256, 512), (256, 1024),
]  # fmt: skip
SAMPLER_OPTIONS: dict[str, Any] = dict(
    prefix_caching=True,
    max_model_len=16896,
    kv_cache_tokens=300_000,
    capture_sizes=[1, 8, 64, 256],
    max_step_tokens=8192,
)

SOAK_OPTIONS: dict[str, Any] = dict(
    kv_cache_tokens=4096, host_cache_tokens=4096, prefix_caching=True, max_model_len=512
)

# (request count, prompt length, max_batch_size): a usual size, then ten times as much.
GROWTH_CASES = {
    "batch": [(256, 32, 256), (2560, 32, 2560)],
    "context": [(1, 3200, 256), (1, 32000, 256)],
    "queue": [(1000, 32, 256), (10000, 32, 256)],
}


def measure_decode_step_ms(
    llm: LLM, prompts: list[list[int]], settings: dict[str, Any], output_length: int
) -> float:
    """Return the wall time per step while all requests decode, host time included."""
    durations = []
    skipped_length = 8  # admission and prefill are the same in both runs, and cancel out
    for length in skipped_length, skipped_length + output_length:
        params = SamplingParams(max_tokens=length, ignore_eos=True, **settings)
        start = time.perf_counter()
        completions = llm.generate(prompts, params)
        durations.append(time.perf_counter() - start)
        assert all(len(completion.token_ids) == length for completion in completions)
    return 1e3 * (durations[1] - durations[0]) / output_length


def measure_sampler(llm: LLM, batch_size: int, history_length: int) -> dict[str, Any]:
    """Return each setting's milliseconds per step, and its ratio to the greedy step."""
    prompts = create_random_prompts(batch_size, history_length)
    llm.generate(prompts, SamplingParams(max_tokens=2))
    output_length = 128 if batch_size <= 8 else 40
    step_times: dict[str, list[float]] = {name: [] for name in SAMPLER_SETTINGS}
    for _ in range(3):
        for name, settings in SAMPLER_SETTINGS.items():
            step_times[name].append(measure_decode_step_ms(llm, prompts, settings, output_length))
    step_ms = {name: round(median(times), 4) for name, times in step_times.items()}
    greedy_ms = step_ms["greedy"]
    ratios = {name: round(ms / greedy_ms, 3) for name, ms in step_ms.items() if name != "greedy"}
    return dict(batch=batch_size, history=history_length, ms_per_step=step_ms, ratio=ratios)


def measure_gpu_utilization(llm: LLM, batch_size: int, output_length: int) -> dict[str, Any]:
    """Return the union of all GPU activity, as a fraction of the time of steady decoding.

    The kernel that copies the sampled tokens to the host ends a step. The steps between the end of
    all prefill and the first finished request are steady. The profiler slows the host, so this is
    a lower bound.
    """
    prompts = create_random_prompts(batch_size, PROMPT_LEN)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        generate_tokens(llm, prompts, [output_length] * batch_size, SAMPLING["greedy"])
    intervals = sorted(
        (event.start_ns(), event.end_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    )
    last_kernel_name = intervals[-1][2]
    step_ends = [end for _, end, name in intervals if name == last_kernel_name]
    margin = (len(step_ends) - output_length) + 4
    steady_ends = step_ends[margin:-margin]
    busy_ns = longest_gap_ns = 0
    covered_until = steady_ends[0]
    for start, end, _ in intervals:
        if start < steady_ends[-1] and end > covered_until:
            busy_ns += min(end, steady_ends[-1]) - max(start, covered_until)
            longest_gap_ns = max(longest_gap_ns, start - covered_until)
            covered_until = end
    step_count = len(steady_ends) - 1
    total_ns = steady_ends[-1] - steady_ends[0]
    return dict(
        batch=batch_size,
        busy=busy_ns / total_ns,
        steps=step_count,
        ms_per_step=total_ns / step_count / 1e6,
        longest_pause_ms=longest_gap_ns / 1e6,
    )


def measure_scheduling(
    waiting_count: int, batch_size: int = 256, step_count: int = 2000
) -> dict[str, Any]:
    """Return the microseconds to schedule and commit a step. Finished requests are replaced."""
    pool = KVPool(1, batch_size * 32, 16, 1, 1, torch.float32, "cpu")
    kv_cache = KVCacheManager(pool, None, batch_size, max_length=512)
    scheduler = Scheduler(kv_cache, batch_size, max_step_tokens=8192)
    rng = random.Random(0)
    params = SamplingParams()

    def add_request() -> None:
        prompt = array("i", rng.choices(range(10000), k=rng.randint(32, 256)))
        max_total_tokens = len(prompt) + rng.randint(32, 256)
        request = Request(prompt, params, max_total_tokens, ())
        cache_key = CacheKey(prompt, is_shared=True)
        scheduler.add_request(RequestState(request, 0, max_total_tokens, "length", cache_key))

    for _ in range(batch_size + waiting_count):
        add_request()
    durations = []
    for _ in range(step_count):
        start = time.perf_counter()
        scheduled = scheduler.schedule()
        assert scheduled is not None
        step, states, sequence_ids = scheduled
        kv_cache.commit(step.rows, sequence_ids, step.seq_lens)
        durations.append(time.perf_counter() - start)
        for state in states[: step.sampled_row_count]:
            state.request.tokens.append(1)
            if len(state.request.tokens) >= state.max_total_tokens:
                scheduler.remove_request(state)
                add_request()
    return dict(
        waiting=waiting_count, median_us=1e6 * median(durations), mean_us=1e6 * mean(durations)
    )


def run_soak_test(llm: LLM, request_count: int = 10_000, sample_count: int = 10) -> dict[str, Any]:
    """Return the memory in MiB after each tenth of a mixed run, with a quarter cancelled."""
    rng = random.Random(0)
    prefixes = create_random_prompts(200, 96)
    finish_reasons: Counter[str] = Counter()
    memory_mib: dict[str, list[int]] = dict(host=[], allocated=[], reserved=[])
    for _ in range(sample_count):
        streams: deque[Any] = deque()
        for _ in range(request_count // sample_count):
            suffix = rng.choices(range(10000), k=rng.randint(1, 32))
            params = SamplingParams(
                temperature=rng.choice([0, 0.8]),
                top_k=rng.choice([0, 50]),
                max_tokens=rng.randint(1, rng.choice([48] * 9 + [380])),  # long ones get preempted
                logprobs=rng.choice([None] * 49 + [5]),
                presence_penalty=rng.choice([0] * 49 + [0.5]),
            )
            streams.append(llm.submit(rng.choice(prefixes)[: rng.randint(0, 96)] + suffix, params))
            if rng.random() < 0.25:
                rng.choice(streams).cancel()
            if len(streams) > 128:
                finish_reasons[streams.popleft().result().finish_reason] += 1
        finish_reasons.update(stream.result().finish_reason for stream in streams)
        gc.collect()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        memory_mib["host"].append(resident_pages * resource.getpagesize() >> 20)
        memory_mib["allocated"].append(torch.cuda.memory_allocated() >> 20)
        memory_mib["reserved"].append(torch.cuda.memory_reserved() >> 20)
    return {**memory_mib, **finish_reasons, **vars(llm.stats())}


def measure_growth(
    dimension: str, request_count: int, prompt_length: int, max_batch_size: int
) -> dict[str, Any]:
    """Return the seconds for 1 and for 33 tokens per request, and the peak GPU memory."""
    torch.cuda.reset_peak_memory_stats()
    max_model_len = prompt_length + 48
    kv_cache_tokens = min(request_count, max_batch_size) * max_model_len
    options = dict(max_batch_size=max_batch_size, kv_cache_tokens=kv_cache_tokens)
    with create_llm(MODEL, max_model_len=max_model_len, **options) as llm:
        generate = functools.partial(generate_tokens, llm)
        prompts = create_random_prompts(request_count, prompt_length)
        one_token_s, total_s = (
            measure_generation_seconds(generate, prompts, [length] * request_count, "greedy")
            for length in (1, 33)
        )
    return dict(
        dimension=dimension,
        requests=request_count,
        length=prompt_length,
        one_token_s=one_token_s,
        total_s=total_s,
        peak_mib=torch.cuda.max_memory_reserved() >> 20,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the runtime's own costs.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("sampler")
    busy_parser = commands.add_parser("busy")
    busy_parser.add_argument("--batches", type=int, nargs="+", default=[1, 256])
    busy_parser.add_argument("--tokens", type=int, default=PROFILED_TOKENS)
    commands.add_parser("scheduling")
    commands.add_parser("growth")
    commands.add_parser("soak").add_argument("--layers", type=int)
    args = parser.parse_args()

    def print_result(result: dict[str, Any]) -> None:
        print("RESULT", args.command, json.dumps(result), flush=True)

    if args.command == "sampler":
        with create_llm(MODEL, **SAMPLER_OPTIONS) as llm:
            for batch_size, history_length in SAMPLER_CASES:
                print_result(measure_sampler(llm, batch_size, history_length))
    elif args.command == "busy":
        with create_llm(MODEL) as llm:
            for batch_size in args.batches:
                for _ in range(5):
                    print_result(measure_gpu_utilization(llm, batch_size, args.tokens))
    elif args.command == "scheduling":
        for waiting_count in 1_000, 10_000:
            print_result(measure_scheduling(waiting_count))
    elif args.command == "growth":
        for dimension, cases in GROWTH_CASES.items():
            for case in cases:
                print_result(measure_growth(dimension, *case))
    else:
        with create_llm(MODEL, args.layers, **SOAK_OPTIONS) as llm:
            print_result(run_soak_test(llm))


if __name__ == "__main__":
    main()
