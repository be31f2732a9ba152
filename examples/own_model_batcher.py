"""Your own model under `Batcher`: you prefill each sequence, and it decodes them together."""

import torch
from toy_model import DEVICE, HEAD_COUNT, HEAD_SIZE, PAGE_SIZE, ToyModel

from hotloop import Batcher, SamplingParams, Sequence
from hotloop.cache import KVPool

PROMPTS = [[5, 6, 7], list(range(10, 40)), [99, 98]]

pool = KVPool(1, 16, PAGE_SIZE, HEAD_COUNT, HEAD_SIZE, torch.float32, DEVICE)  # 1 layer, 16 pages
model = ToyModel(pool.k[0], pool.v[0])


def compute_last_logits(batch):
    """Return the logits of each sequence's last token. `Batcher` calls this once per step."""
    attention_inputs = batch.slots, batch.block_table, batch.seq_lens, batch.query_starts
    return model(batch.token_ids, *attention_inputs)[batch.query_starts[1:] - 1]


def prefill_sequence(request_id, prompt):
    """Prefill the prompt except its last token, which is the batcher's first input."""
    *history, next_token = prompt
    cache = pool.new_sequence()
    slots = cache.append(len(history))
    inputs = history, slots, [cache.pages], [len(history)], [0, len(history)]
    model(*(torch.tensor(values, device=DEVICE) for values in inputs))
    cache.commit()
    params = SamplingParams(temperature=0.8, seed=request_id)
    return Sequence(request_id, cache, history, next_token, remaining=10, params=params)


# The pool is not thread-safe, so prefill before the batcher's thread starts to use it.
sequences = [prefill_sequence(request_id, prompt) for request_id, prompt in enumerate(PROMPTS)]
with Batcher(compute_last_logits, pool, max_batch_size=4) as batcher:
    streams = [batcher.register(sequence) for sequence in sequences]
    output_ids = [stream.result().token_ids for stream in streams]
print(*output_ids, sep="\n")
