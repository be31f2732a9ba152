"""The sampling semantics in float64 with a full sort. Shares no code with the ops."""

import math
from typing import NamedTuple

import torch

THRESHOLD_TOLERANCE = 1e-5
GREEDY_TEMPERATURE_LIMIT = 1e-5


class Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def make_row(distribution, vocab_size, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(vocab_size, generator=generator)
    ranks = torch.randperm(vocab_size, generator=generator) + 1.0
    is_unmasked = ranks <= 1 + vocab_size // 50
    rows = {
        "flat": 2 * noise,
        "peaked": 20 + 0.2 * noise - 1.5 * ranks.log(),
        "tied": noise.round().clamp(-2, 1) * 1.5 * torch.ones(()).copysign(noise[0]),
        "equal": torch.zeros(vocab_size).copysign(noise),
        "ascending": torch.linspace(-8, 8, vocab_size),
        "clustered": 0.5 * noise - torch.arange(1.0, vocab_size + 1).log(),
        "masked": noise.where(is_unmasked, -math.inf),
        "masked_finite": noise.where(is_unmasked, torch.finfo(dtype).min),
    }
    return rows[distribution].to(dtype)


def make_setting_tensors(row_settings, device="cpu"):
    """Return temperature, top_k, top_p and min_p as [B] tensors."""
    dtypes = torch.float32, torch.int32, torch.float32, torch.float32
    return [
        torch.tensor(values, dtype=dtype, device=device)
        for values, dtype in zip(zip(*row_settings, strict=True), dtypes, strict=True)
    ]


def sort_token_ids(row):
    return (row.double() + 0.0).argsort(descending=True, stable=True)


def round_to_float32(value):
    return torch.tensor(float(value)).item()


def count_kept_tokens(row, settings, tolerance=0.0):
    """Return the length of the kept prefix, with the thresholds relaxed by `tolerance`."""
    temperature, top_k, top_p, min_p = map(round_to_float32, settings)
    if temperature < GREEDY_TEMPERATURE_LIMIT:
        return len(row)
    sorted_logits = row.double()[sort_token_ids(row)] / temperature
    if top_k > 0:
        sorted_logits = sorted_logits[: int(top_k)]
    probs = sorted_logits.softmax(0)
    kept_count = len(probs)
    if top_p < 1:
        kept_count = min(kept_count, int((probs.cumsum(0) < top_p + tolerance).sum()) + 1)
    if min_p > 0:
        kept_count = min(kept_count, int((probs >= min_p * (1 - tolerance) * probs[0]).sum()))
    return max(kept_count, 1)


def get_kept_count_range(row, settings):
    """Return the least and the greatest kept count that the documented tolerance allows."""
    min_count = count_kept_tokens(row, settings, -THRESHOLD_TOLERANCE)
    max_count = count_kept_tokens(row, settings, THRESHOLD_TOLERANCE)
    return min_count, max_count


def compute_logprobs(row, temperature, kept_count):
    """Return every token's logprob when the top `kept_count` tokens are kept."""
    divisor = round_to_float32(temperature) if temperature >= GREEDY_TEMPERATURE_LIMIT else 1.0
    scaled_logits = row.double() / divisor
    scaled_logits[sort_token_ids(row)[kept_count:]] = -math.inf
    return scaled_logits.log_softmax(0)


def compute_p_value(tokens, probs):
    """Return the minimum of three chi-square tests: binned by probability, id and id % 128."""
    token_counts = torch.bincount(tokens, minlength=len(probs)).double()
    token_ids = torch.arange(len(probs))
    bin_size = max(20, len(tokens) / 64)
    p_values = []
    orders = probs.argsort(descending=True), token_ids, (token_ids % 128).argsort(stable=True)
    for order in orders:
        expected_counts = probs[order] * len(tokens)
        bin_ids = ((expected_counts.cumsum(0) - expected_counts / 2) / bin_size).long()
        expected = torch.bincount(bin_ids, expected_counts)
        observed = torch.bincount(bin_ids, token_counts[order])
        is_small = expected < 5  # these bins are merged into one
        expected = torch.cat([expected[~is_small], expected[is_small].sum(0, keepdim=True)])
        observed = torch.cat([observed[~is_small], observed[is_small].sum(0, keepdim=True)])
        statistic = ((observed - expected) ** 2 / expected.clamp(min=5)).sum()
        degrees_of_freedom = torch.tensor(max(len(expected) - 1.0, 1.0), dtype=torch.float64)
        p_values.append(torch.special.gammaincc(degrees_of_freedom / 2, statistic / 2).item())
    return min(p_values)
