"""Measure how int8 layers, or an FP8 cache, change a model's perplexity.

    python -m benchmarks.perplexity [--variants plain w8a8 fp8] [--model M] [--text FILE]

The windows are spread evenly over the text. By default that is the Python language reference, as
it comes with the interpreter.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from hotloop.engine import kv_memory
from hotloop.models import DTYPES, Batch, CausalLM, Checkpoint, load_model

PAGE_SIZE = 16
VARIANTS = "plain", "w8a8", "fp8"


def compute_perplexity(model: CausalLM, windows: Tensor) -> float:
    """Return the perplexity over `windows`. `model` must be bound to a pool that holds one."""
    length = windows.shape[1]
    total_loss = 0.0
    with model.device:
        positions = torch.arange(length)
        block_table = torch.arange(math.ceil(length / PAGE_SIZE))[None]
        query_starts = torch.tensor([0, length])
    for token_ids in windows.to(model.device):
        batch = Batch(
            token_ids=token_ids,
            positions=positions,
            slots=positions,
            block_table=block_table,
            seq_lens=query_starts[1:],
            query_starts=query_starts,
        )
        logits = model.logits(model.hidden_states(batch))
        total_loss += torch.nn.functional.cross_entropy(logits[:-1], token_ids[1:]).item()
    return math.exp(total_loss / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    checkpoint = Checkpoint(options.model)
    tokenizer = checkpoint.load_tokenizer()
    token_ids = torch.tensor(tokenizer.encode(text, verbose=False))
    if options.windows < 1 or not 1 < options.length <= len(token_ids) // options.windows:
        parser.error(f"--windows of --length 2 or more must fit the text's {len(token_ids)} tokens")
    windows = token_ids.unfold(0, options.length, len(token_ids) // options.windows)[
        : options.windows
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = DTYPES[options.dtype]
    page_count = math.ceil(options.length / PAGE_SIZE)
    for variant in options.variants:
        is_w8a8 = variant == "w8a8"
        is_fp8 = variant == "fp8"
        model = load_model(checkpoint, device, dtype, quantization="w8a8" if is_w8a8 else None)
        pool = kv_memory.create_pool(
            model, page_count, PAGE_SIZE, torch.float8_e4m3fn if is_fp8 else dtype
        )
        if is_fp8:
            kv_memory.calibrate_on_default_input(model, pool, tokenizer.encode)
        model.bind(pool)
        perplexity = compute_perplexity(model, windows)
        saturation = f", {pool.saturated} values saturated" if is_fp8 else ""
        print(f"{variant}: {perplexity:.3f}{saturation}", flush=True)


if __name__ == "__main__":
    main()
