"""Measure the GPU memory that `sleep` leaves, and the time from `wake_up` to the first token.

python -m benchmarks.sleep
python -m benchmarks.sleep --model qwen3-8b --levels 2

The memory is the whole device's, so nothing else may use it. Level 2 excludes `load_weights`.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch

from benchmarks.end_to_end import create_llm
from benchmarks.workloads import PROMPT_LEN
from hotloop import LLM, SamplingParams

CYCLE_COUNT = 3  # the first `sleep` also captures the graphs again


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start_time


def get_used_gib() -> float:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return (total_bytes - free_bytes) / 2**30


def load_constant_weights(llm: LLM) -> None:
    value = torch.tensor(0.01, dtype=llm.model.config.dtype, device=llm.device)
    loaders = llm.model.get_weight_loaders()
    names = llm.model.get_weight_names()
    llm.load_weights({name: value.expand(loaders[name].shape) for name in names})


def measure_cycle(llm: LLM, level: int) -> dict[str, float]:
    def generate_first_token() -> None:
        params = SamplingParams(max_tokens=1)
        (completion,) = llm.generate(list(range(PROMPT_LEN)), params, use_tqdm=False)
        if completion.error:
            raise RuntimeError(completion.error)

    result = {"awake_gib": get_used_gib()}
    result["sleep_seconds"] = measure_seconds(lambda: llm.sleep(level))
    result["asleep_gib"] = get_used_gib()
    result["wake_up_seconds"] = measure_seconds(llm.wake_up)
    if level == 2:
        result["load_weights_seconds"] = measure_seconds(lambda: load_constant_weights(llm))
    first_token_seconds = measure_seconds(generate_first_token)
    result["wake_up_to_first_token_seconds"] = result["wake_up_seconds"] + first_token_seconds
    return {name: round(value, 3) for name, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="qwen3-0.6b")
    parser.add_argument("--levels", type=int, nargs="+", choices=[1, 2], default=[1, 2])
    parser.add_argument("--gpu-memory-utilization", type=float)
    args = parser.parse_args()
    context_gib = round(get_used_gib(), 3)
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "cuda_context_gib": context_gib}))
    with create_llm(args.model, gpu_memory_utilization=args.gpu_memory_utilization) as llm:
        for level in args.levels:
            for cycle in range(CYCLE_COUNT):
                labels = {"model": args.model, "level": level, "cycle": cycle}
                print(json.dumps(labels | measure_cycle(llm, level)), flush=True)


if __name__ == "__main__":
    main()
