"""Time an unmodified transformers decode step under `backend="hotloop"` and stock Inductor.

    python -m benchmarks.backend [--batches 1 8] [--modes reduce-overhead default]

The model is Qwen3-0.6B's architecture with random weights, in bf16, with a static cache that holds
a prompt of 512 tokens. A step's time is the mean wall time of steps enqueued back to back. The
error is that of the first step's logits, relative to eager execution.
"""

import argparse
import itertools
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.hf_generate import make_random_model
from benchmarks.workloads import OUTPUT_LEN, PROMPT_LEN
from hotloop import passes
from hotloop.hf.path_selection import CACHE_NAME
from hotloop.measure.timing import Call, measure_wall_us

BACKENDS = {"inductor": "inductor", "hotloop": passes.backend}
STEP_COUNT = 40
REPEAT_COUNT = 5


def compile_decode_step(model: Any, backend: str, mode: str, batch_size: int) -> tuple[Call, float]:
    """Return a warmed-up function that runs one compiled step, and its relative error."""
    token_ids = torch.randint(
        model.config.vocab_size, (batch_size, PROMPT_LEN + 1), device=model.device
    )
    last_token_ids = token_ids[:, -1:].clone()
    expected = model(token_ids, use_cache=False, logits_to_keep=1).logits.float()
    cache = transformers.StaticCache(config=model.config, max_cache_len=PROMPT_LEN + OUTPUT_LEN)
    model(token_ids[:, :-1], logits_to_keep=1, **{CACHE_NAME: cache})
    compiled = torch.compile(
        model.forward, backend=BACKENDS[backend], mode=mode, fullgraph=True, dynamic=False
    )

    def run_step(_: int = 0) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(last_token_ids, **{CACHE_NAME: cache}).logits

    error = float((run_step() - expected).norm() / expected.norm())
    for _ in range(4):
        run_step()
    return run_step, error


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--modes", nargs="+", default=["reduce-overhead"])
    parser.add_argument("--only", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    options = parser.parse_args()
    model = make_random_model()
    print("| backend | mode | batch | step, ms | error |")
    print("| --- | --- | --- | --- | --- |")
    for mode, batch_size, backend in itertools.product(
        options.modes, options.batches, options.only
    ):
        torch.compiler.reset()
        run_step, error = compile_decode_step(model, backend, mode, batch_size)
        step_ms = median(measure_wall_us(run_step, STEP_COUNT) for _ in range(REPEAT_COUNT)) / 1e3
        print(f"| {backend} | {mode} | {batch_size} | {step_ms:.3f} | {error:.4f} |", flush=True)


if __name__ == "__main__":
    main()
