"""The shape of Qwen3-0.6B's KV cache, and the types that the suites share.

A case has its input tensors, `id` (its label), `bytes` (moved per call) and `sets` (the number of
input sets). Optional attributes are `error(out)`, `tolerance`, `reset()`, `eager` (also time a
Python loop) and `wall` (time single calls, without a CUDA graph).
"""

from types import SimpleNamespace

import torch

from hotloop.measure.timing import Call

Case = SimpleNamespace
Implementations = dict[str, Call]

DEVICE = "cuda"
BF16 = torch.bfloat16
FP8 = torch.float8_e4m3fn
LAYER_COUNT = 28
KV_HEAD_COUNT = 8
HEAD_DIM = 128
PAGE_SIZE = 16
TOKEN_NUMEL = KV_HEAD_COUNT * HEAD_DIM  # elements of one token's key in one layer


def create_random_bf16(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=BF16, device=DEVICE)
