"""Time a Qwen3-0.6B decode step, sampling included, under stock torch.compile on a GPU.

    python -m benchmarks.stock_step [--batches 1 64]

The step is the plain model with random weights, compiled with `mode="reduce-overhead"` and
`fullgraph=True`: no fusion passes and no runtime. Each sequence has 640 tokens, the mean while 256
are generated after a prompt of 512. The result is wall time over steps queued back to back.
"""

import argparse
import functools
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import get_model_config
from hotloop import ops
from hotloop.cache import KVPool
from hotloop.measure.timing import measure_wall_us
from hotloop.models import Batch, CausalLM, parse_config, random_model

QWEN3_0_6B = get_model_config("qwen3-0.6b")
CONTEXT_LENGTH = 640
PAGE_SIZE = 16


def run_decode_step(
    model: CausalLM, batch: Batch, temperature: Tensor, seeds: Tensor, top_k: Tensor, top_p: Tensor
) -> tuple[Tensor, Tensor]:
    logits = model(batch)
    return ops.sample(logits, temperature, seeds, batch.positions.long(), top_k, top_p), logits


def create_step_inputs(
    model: CausalLM, batch_size: int
) -> tuple[Batch, Tensor, Tensor, Tensor, Tensor]:
    with model.device:
        block_table = torch.arange(
            batch_size * CONTEXT_LENGTH // PAGE_SIZE, dtype=torch.int32
        ).view(batch_size, -1)
        seq_lens = torch.full((batch_size,), CONTEXT_LENGTH)
        token_ids = torch.randint(model.config.vocab_size, (batch_size,))
        slots = seq_lens.cumsum(0) - 1
        batch = Batch(
            token_ids=token_ids,
            positions=seq_lens - 1,
            slots=slots,
            block_table=block_table,
            seq_lens=seq_lens,
            query_starts=torch.arange(batch_size + 1),
            decode_only=True,
        )
        temperature = torch.full((batch_size,), 0.7)
        top_k = torch.full((batch_size,), 50)
        top_p = torch.full((batch_size,), 0.9)
        return batch, temperature, torch.arange(batch_size), top_k, top_p


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    batch_sizes = parser.parse_args().batches
    model = random_model(config := parse_config(QWEN3_0_6B), "cuda")
    cache_shape = (
        max(batch_sizes) * CONTEXT_LENGTH // PAGE_SIZE,
        PAGE_SIZE,
        config.kv_heads,
        config.head_size,
    )
    pool = KVPool(config.layers, *cache_shape, config.dtype, model.device)
    for cache in (*pool.k, *pool.v):
        cache.normal_()
    model.bind(pool)
    compiled_step = torch.compile(
        run_decode_step, mode="reduce-overhead", fullgraph=True, dynamic=False
    )

    def run_step(inputs: tuple[Any, ...], _: int) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        compiled_step(model, *inputs)

    for batch_size in batch_sizes:
        timed_call = functools.partial(run_step, create_step_inputs(model, batch_size))
        for index in range(5):  # warm-up: compilation and graph capture
            timed_call(index)
        milliseconds = median(measure_wall_us(timed_call, 50) for _ in range(3)) / 1e3
        print(f"batch {batch_size}: {milliseconds:.3f} ms per step", flush=True)


if __name__ == "__main__":
    main()
