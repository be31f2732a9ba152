"""Sampling noise, which is the same on the CPU and the GPU.

Sampling uses Gumbel-max in its exponential form: `argmax(weight[i] / E[i])` with `E[i] ~ Exp(1)`.
It is hierarchical, so a row needs at most 3 * `NOISE_WIDTH` variates instead of one per token. It
selects one of 128 groups of consecutive chunks, a chunk in that group, and a token in that chunk.
The three levels use output words 0, 1 and 2 of Philox4x32-10, with the seed as key and
`(i, attempt, position)` as counter.

Small random words map to large `1 / E`, because fp32 resolves all 32 bits near 0. Near 1 it
resolves 24, which would bias a long tail of improbable tokens.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

NOISE_WIDTH = tl.constexpr(128)
_UINT32_MASK = 0xFFFFFFFF
_MAX_UNIFORM = tl.constexpr(1 - 2**-24)  # the largest fp32 below 1


class Noise(NamedTuple):
    """`1 / E` for each level of the hierarchy."""

    group: Any  # [NOISE_WIDTH]
    chunk: Any  # [chunks per group]
    token: Any  # [NOISE_WIDTH]


def generate_philox_words_reference(seeds: Tensor, positions: Tensor, attempt: int) -> Tensor:
    """Return 32-bit random words as int64 [4, B, NOISE_WIDTH]."""
    indices = torch.arange(NOISE_WIDTH.value, device=seeds.device).expand(len(seeds), -1)
    position_low = (positions & _UINT32_MASK)[:, None].expand_as(indices)
    position_high = (positions >> 32)[:, None].expand_as(indices)
    # A round multiplies words 0 and 2 and mixes in words 1 and 3, of which only 32 bits count.
    even_words = torch.stack([indices, position_low])
    odd_words = torch.stack([torch.full_like(position_high, attempt), position_high])
    multipliers = seeds.new_tensor([0xD2511F53, 0xCD9E8D57]).view(2, 1, 1)
    key_increments = seeds.new_tensor([[0x9E3779B9 * i, 0xBB67AE85 * i] for i in range(10)])
    initial_key = torch.stack([seeds & _UINT32_MASK, seeds >> 32])[:, :, None]
    for round_key in initial_key + key_increments.view(10, 2, 1, 1):
        product = (even_words * multipliers).flip(0)
        even_words = ((product >> 32) ^ odd_words ^ round_key) & _UINT32_MASK
        odd_words = product
    return torch.stack([even_words[0], odd_words[0], even_words[1], odd_words[1]]) & _UINT32_MASK


def compute_inverse_exponential_reference(words: Tensor) -> Tensor:
    uniform = ((words.float() + 0.5) * 2.0**-32).clamp(max=_MAX_UNIFORM.value)
    return (-1 / torch.log1p(-uniform.double())).float()


@triton.jit
def compute_inverse_exponential(words):
    """Return `1 / E`, which is positive and finite for every uint32 in `words`."""
    u = tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, _MAX_UNIFORM)
    # The Taylor series of -log(1 - u), for small u, whose low bits `1 - u` would round off.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return 1 / tl.where(u < 1 / 32, series, -tl.log(1 - u))


@triton.jit
def _generate_philox_words(seed, position, attempt, WIDTH: tl.constexpr):
    indices = tl.arange(0, WIDTH).to(tl.uint32)
    zeros = tl.zeros_like(indices)
    position_low = position.to(tl.uint32)
    position_high = (position >> 32).to(tl.uint32)
    return tl.philox(seed, indices, zeros + attempt, zeros + position_low, zeros + position_high)


@triton.jit
def generate_noise(seed, position, attempt, CHUNKS_PER_GROUP: tl.constexpr):
    group_words, _, token_words, _ = _generate_philox_words(seed, position, attempt, NOISE_WIDTH)
    group_noise = compute_inverse_exponential(group_words)
    _, chunk_words, _, _ = _generate_philox_words(seed, position, attempt, CHUNKS_PER_GROUP)
    chunk_noise = compute_inverse_exponential(chunk_words)
    return Noise(group_noise, chunk_noise, compute_inverse_exponential(token_words))
