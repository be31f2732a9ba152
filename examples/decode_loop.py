"""The ops in a hand-written decode loop: compiled once, and on a GPU replayed from a CUDA graph."""

import torch
from toy_model import DEVICE, PAGE_SIZE, ToyModel, create_cache

from hotloop import ops

BATCH_SIZE = 4
STEP_COUNT = 24
PAGES_PER_SEQUENCE = 2
PAGE_COUNT = BATCH_SIZE * PAGES_PER_SEQUENCE

k_cache = create_cache(PAGE_COUNT, torch.float8_e5m2)
v_cache = create_cache(PAGE_COUNT, torch.float8_e5m2)
model = ToyModel(k_cache, v_cache)
block_table = torch.arange(PAGE_COUNT, device=DEVICE).view(BATCH_SIZE, PAGES_PER_SEQUENCE)
seeds = torch.arange(BATCH_SIZE, device=DEVICE)
temperature = torch.tensor([0.0, 0.5, 1.0, 1.5], device=DEVICE)  # the first row is greedy


def run_step(tokens, positions):
    """Every input that changes between steps is a tensor, so all steps replay one graph."""
    pages = block_table.gather(1, positions[:, None] // PAGE_SIZE)[:, 0]
    slots = pages * PAGE_SIZE + positions % PAGE_SIZE
    logits = model(tokens, slots, block_table, positions + 1)
    return ops.sample(logits, temperature, seeds, positions, top_k=40, top_p=0.9)


def decode_tokens(step_function):
    tokens = [torch.ones(BATCH_SIZE, dtype=torch.int64, device=DEVICE)]
    for position in range(STEP_COUNT):
        positions = torch.full((BATCH_SIZE,), position, device=DEVICE)
        tokens.append(step_function(tokens[-1], positions).clone())  # a replay overwrites it
    return torch.stack(tokens, 1).tolist()


output_ids = decode_tokens(torch.compile(run_step, mode="reduce-overhead", fullgraph=True))
print(*output_ids, sep="\n")
