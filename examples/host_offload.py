"""Offload a sequence's KV pages to host memory, and restore them into other pages."""

import torch

from hotloop import ops
from hotloop.cache import HostTier, KVPool

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYER_COUNT = 4
HEAD_COUNT = 2
HEAD_SIZE = 64
TOKEN_COUNT = 40
PAGE_COUNT = 4
PAGE_SIZE = 16

pool = KVPool(LAYER_COUNT, PAGE_COUNT, PAGE_SIZE, HEAD_COUNT, HEAD_SIZE, torch.bfloat16, DEVICE)
host_tier = HostTier(pool, pages=64)
q = torch.randn(1, HEAD_COUNT, HEAD_SIZE, dtype=torch.bfloat16, device=DEVICE)


def create_random_sequence():
    sequence = pool.new_sequence()
    slots = torch.tensor(sequence.append(TOKEN_COUNT), device=DEVICE)
    for k_cache, v_cache in zip(pool.k, pool.v, strict=True):
        k, v = torch.randn(2, TOKEN_COUNT, HEAD_COUNT, HEAD_SIZE, device=DEVICE)
        ops.write_kv(k, v, k_cache, v_cache, slots)
    sequence.commit()
    return sequence


def compute_attention(sequence):
    block_table = torch.tensor([sequence.pages], device=DEVICE)
    seq_lens = torch.tensor([len(sequence)], device=DEVICE)
    return ops.paged_attention(q, pool.k[-1], pool.v[-1], block_table, seq_lens)


chat_sequence = create_random_sequence()
output_before = compute_attention(chat_sequence)
keys = [("chat", page_index) for page_index in range(len(chat_sequence.pages))]
host_tier.offload(keys, chat_sequence.pages)
chat_sequence.free()  # no synchronization is needed: transfers are stream-ordered

create_random_sequence().free()  # another request overwrites the pages

chat_sequence.append(TOKEN_COUNT)
chat_sequence.commit()
host_tier.restore(keys, chat_sequence.pages)
output_after = compute_attention(chat_sequence)
print("attention is the same after the round trip:", torch.equal(output_before, output_after))
