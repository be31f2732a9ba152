"""Sampling in plain PyTorch: the CPU path, and the reference that the kernels are tested against.

It runs the kernels' algorithm with the same noise, so the tokens are equal except at near-ties.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from torch import Tensor

from hotloop.ops.sampling import settings, sort_keys, workspace
from hotloop.ops.sampling.noise import (
    NOISE_WIDTH,
    compute_inverse_exponential_reference,
    generate_philox_words_reference,
)
from hotloop.ops.sampling.sort_keys import (
    meets_threshold_reference,
    pack_keys_reference,
    unpack_token_ids_reference,
)

_CHUNK_SIZE = workspace.CHUNK_SIZE.value
_KEEP_ALL_KEY = sort_keys.KEEP_ALL_KEY.value
_MIN_SAMPLING_TEMPERATURE = settings.MIN_SAMPLING_TEMPERATURE.value
_LOGITS_PER_BLOCK = 1 << 20  # small enough that temporaries stay in the CPU cache


@dataclass(frozen=True)  # torch 2.11's Dynamo fails on this as a NamedTuple, after a graph break
class _Batch:
    """Logits padded to whole chunks, and [B, 1] settings. A disabled filter has a neutral value."""

    values: Tensor  # zeros in an invalid row
    chunk_max: Tensor
    row_max: Tensor
    is_invalid: Tensor
    temperature: Tensor
    is_greedy: Tensor
    top_k: Tensor  # 0 if disabled
    top_p: Tensor
    min_p_threshold_key: Tensor

    def select_rows(self, row_indices: Tensor) -> "_Batch":
        if len(row_indices) == len(self.row_max):
            return self
        return _Batch(*(field[row_indices] for field in vars(self).values()))

    @property
    def has_small_top_k(self) -> Tensor:
        return (self.top_k > 0) & (self.top_k <= settings.MAX_SMALL_TOP_K.value)

    def meets_threshold(self, threshold_key: Tensor) -> Tensor:
        token_ids = torch.arange(self.values.shape[1], device=self.values.device)
        return meets_threshold_reference(self.values, token_ids, threshold_key)

    def compute_log_weights(self, values: Tensor) -> Tensor:
        return (values - self.row_max).div_(self.temperature)

    def compute_kept_log_weights(self, threshold_key: Tensor) -> Tensor:
        log_weights = self.compute_log_weights(self.values)
        if (threshold_key != _KEEP_ALL_KEY).any():
            log_weights.masked_fill_(~self.meets_threshold(threshold_key), -math.inf)
        return log_weights

    def gather_weights(self, token_ids: Tensor) -> Tensor:
        return _compute_exp(self.compute_log_weights(self.values.gather(1, token_ids)))

    def compute_top_p_target(self, total_mass: Tensor) -> Tensor:
        """Top-p keeps a token if its exclusive cumulative mass is less than the result."""
        return (self.top_p.double().clamp(min=0) * total_mass).long().clamp(min=1)

    def select_top_keys(self, count: int) -> Tensor:
        """Return the sorted keys of the top `count` tokens, which lie in the top `count` chunks."""
        device = self.values.device
        chunk_starts = torch.arange(0, self.values.shape[1], _CHUNK_SIZE, device=device)
        chunk_keys = pack_keys_reference(self.chunk_max, chunk_starts)
        top_chunks = chunk_keys.topk(min(count, len(chunk_starts)), sorted=False).indices
        offsets = torch.arange(_CHUNK_SIZE, device=device)
        token_ids = (chunk_starts[top_chunks, None] + offsets).flatten(1)
        return pack_keys_reference(self.values.gather(1, token_ids), token_ids).topk(count).values


def _compute_exp(log_weights: Tensor) -> Tensor:
    """Return `exp`, flushed to zero well above the subnormal range, where a CPU is slow."""
    return torch.threshold_(log_weights.clamp(min=-60).exp_(), 1e-26, 0.0)


def _sum_chunks(weights: Tensor) -> Tensor:
    return weights.unflatten(1, (-1, _CHUNK_SIZE)).sum(2)


def _sum_rows(weights: Tensor) -> Tensor:
    return _sum_chunks(weights).sum(1, keepdim=True, dtype=torch.float64)


def _convert_to_fixed_point(weights: Tensor) -> Tensor:
    """Integer sums are associative, so rejection sampling and the threshold search agree."""
    return (weights * 2.0**40).long()


def _find_rows(mask: Tensor) -> Tensor:
    """Return the indices of the true elements of `mask` [B, 1]."""
    return mask[:, 0].nonzero()[:, 0]


def prepare_batch(
    logits: Tensor,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> _Batch:
    row_count, vocab_size = logits.shape
    padding = -vocab_size % _CHUNK_SIZE
    values = torch.nn.functional.pad(logits.float(), (0, padding), value=-math.inf)
    chunk_max = values.unflatten(1, (-1, _CHUNK_SIZE)).amax(2)
    row_max = chunk_max.amax(1, keepdim=True)
    is_invalid = ~row_max.isfinite()
    if is_invalid.any():
        values = values.masked_fill(is_invalid, 0.0)
        chunk_max = chunk_max.masked_fill(is_invalid, 0.0)
        row_max = row_max.masked_fill(is_invalid, 0.0)

    def get_column(setting: Tensor | None, default: float) -> Tensor:
        return row_max.new_full((row_count, 1), default) if setting is None else setting[:, None]

    temperature = get_column(temperature, 1.0).float()
    top_k = get_column(top_k, 0)
    top_p = get_column(top_p, 1.0).float()
    min_p = get_column(min_p, 0.0).float()
    is_greedy = ~(temperature >= _MIN_SAMPLING_TEMPERATURE)
    temperature = temperature.clamp(max=1e30).masked_fill(is_greedy, 1.0)
    top_k = torch.where((top_k > 0) & (top_k < vocab_size), top_k, 0).long()
    exact_value = row_max.double() + temperature * min_p.double().clamp(max=1).log()
    rounded_value = exact_value.float()
    threshold_id = torch.where(rounded_value < exact_value, -1, sort_keys.MAX_TOKEN_ID.value)
    min_p_threshold_key = pack_keys_reference(rounded_value, threshold_id)
    return _Batch(
        values=values,
        chunk_max=chunk_max,
        row_max=row_max,
        is_invalid=is_invalid,
        temperature=temperature,
        is_greedy=is_greedy,
        top_k=top_k.masked_fill(min_p > 1, 1).masked_fill(is_greedy, 0),
        top_p=top_p.where((top_p < 1) & ~is_greedy, 1.0),
        min_p_threshold_key=min_p_threshold_key.where((min_p > 0) & ~is_greedy, _KEEP_ALL_KEY),
    )


def compute_threshold_keys(batch: _Batch) -> tuple[Tensor, Tensor]:
    """Return the threshold keys of top-k alone and of all filters, from a growing partial sort."""
    top_k_key = torch.full_like(batch.min_p_threshold_key, _KEEP_ALL_KEY)
    threshold_key = batch.min_p_threshold_key.clone()
    pending_rows = _find_rows((batch.top_k > 0) | (batch.top_p < 1))
    padded_vocab_size = batch.values.shape[1]
    sorted_count = _CHUNK_SIZE // 2
    while len(pending_rows):
        pending = batch.select_rows(pending_rows)
        keys = pending.select_top_keys(sorted_count)
        weights = pending.gather_weights(unpack_token_ids_reference(keys))
        cumulative_masses = _convert_to_fixed_point(weights).cumsum(1)
        top_k_index = (pending.top_k - 1).clamp(0, sorted_count - 1)
        total_mass = cumulative_masses.gather(1, top_k_index)
        if (pending.top_k == 0).any():
            all_weights = _compute_exp(pending.compute_log_weights(pending.values))
            row_mass = _convert_to_fixed_point(all_weights).sum(1, keepdim=True)
            total_mass = total_mass.where(pending.top_k > 0, row_mass)
        is_below_target = cumulative_masses < pending.compute_top_p_target(total_mass)
        last_index = is_below_target.sum(1, keepdim=True).where(pending.top_p < 1, top_k_index)
        top_k_key[pending_rows] = keys.gather(1, top_k_index).where(
            pending.top_k > 0, _KEEP_ALL_KEY
        )
        last_key = keys.gather(1, last_index.clamp(max=sorted_count - 1))
        threshold_key[pending_rows] = last_key.maximum(pending.min_p_threshold_key)
        if sorted_count == padded_vocab_size:
            break
        needs_more_keys = (pending.top_k > sorted_count) | (last_index == sorted_count)
        pending_rows = pending_rows[needs_more_keys[:, 0]]
        sorted_count = min(8 * sorted_count, padded_vocab_size)
    return top_k_key, threshold_key


def _sample_argmax(weights: Tensor, inverse_exponential_noise: Tensor) -> Tensor:
    return (weights * inverse_exponential_noise[:, : weights.shape[1]]).argmax(1, keepdim=True)


def _sample_chunk(chunk_masses: Tensor, group_noise: Tensor, chunk_noise: Tensor) -> Tensor:
    chunk_count = chunk_masses.shape[1]
    chunks_per_group = triton.cdiv(triton.next_power_of_2(chunk_count), NOISE_WIDTH.value)
    chunk_masses = torch.nn.functional.pad(chunk_masses, (0, -chunk_count % chunks_per_group))
    group_masses = chunk_masses.unflatten(1, (-1, chunks_per_group)).sum(2)
    first_chunk = _sample_argmax(group_masses, group_noise) * chunks_per_group
    chunk_ids = first_chunk + torch.arange(chunks_per_group, device=first_chunk.device)
    return first_chunk + _sample_argmax(chunk_masses.gather(1, chunk_ids), chunk_noise)


def _get_chunk_token_ids(chunk_ids: Tensor) -> Tensor:
    return chunk_ids * _CHUNK_SIZE + torch.arange(_CHUNK_SIZE, device=chunk_ids.device)


def _sample_from_candidates(
    batch: _Batch, threshold_key: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    keys = batch.select_top_keys(int(batch.top_k.max()))
    token_ids = unpack_token_ids_reference(keys)
    weights = batch.gather_weights(token_ids) * (keys >= threshold_key)
    _, _, token_words, _ = generate_philox_words_reference(seeds, positions, attempt=0)
    token_noise = compute_inverse_exponential_reference(token_words)
    return token_ids.gather(1, _sample_argmax(weights, token_noise))


def _sample_with_rejection(
    batch: _Batch, threshold_key: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    tokens = torch.empty_like(threshold_key)
    top_p_target = torch.zeros_like(threshold_key)
    pending_rows = torch.arange(len(tokens), device=tokens.device)
    attempt = 0
    while len(pending_rows):
        pending = batch.select_rows(pending_rows)
        weights = _compute_exp(pending.compute_kept_log_weights(threshold_key))
        words = generate_philox_words_reference(
            seeds[pending_rows], positions[pending_rows], attempt
        )
        group_noise, chunk_noise, token_noise = compute_inverse_exponential_reference(words[:3])
        chunk_ids = _sample_chunk(_sum_chunks(weights), group_noise, chunk_noise)
        token_ids = _get_chunk_token_ids(chunk_ids)
        sampled_ids = token_ids.gather(1, _sample_argmax(weights.gather(1, token_ids), token_noise))
        tokens[pending_rows] = sampled_ids
        keys = pack_keys_reference(pending.values.gather(1, sampled_ids), sampled_ids)
        is_rejected = keys < pending.min_p_threshold_key
        if (pending.top_p < 1).any():
            masses = _convert_to_fixed_point(weights)
            if attempt == 0:
                top_p_target = pending.compute_top_p_target(masses.sum(1, keepdim=True))
            exclusive_mass = masses.mul_(pending.meets_threshold(keys + 1)).sum(1, keepdim=True)
            is_rejected |= (exclusive_mass >= top_p_target[pending_rows]) & (pending.top_p < 1)
        pending_rows = pending_rows[is_rejected[:, 0]]
        threshold_key = (keys + 1).maximum(pending.min_p_threshold_key)[is_rejected[:, 0]]
        attempt += 1
    return tokens


def _sample_tokens(
    batch: _Batch, top_k_key: Tensor, threshold_key: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    """Return token ids [B, 1]. `threshold_key` is read only for rows with a small top-k."""
    token_ids = _get_chunk_token_ids(batch.chunk_max.argmax(1, keepdim=True))
    tokens = token_ids.gather(1, batch.values.gather(1, token_ids).argmax(1, keepdim=True))
    if len(rows := _find_rows(batch.has_small_top_k)):
        tokens[rows] = _sample_from_candidates(
            batch.select_rows(rows), threshold_key[rows], seeds[rows], positions[rows]
        )
    if len(rows := _find_rows(~batch.has_small_top_k & ~batch.is_greedy)):
        tokens[rows] = _sample_with_rejection(
            batch.select_rows(rows), top_k_key[rows], seeds[rows], positions[rows]
        )
    return tokens.masked_fill(batch.is_invalid, -1)


def _compute_logprobs(
    batch: _Batch,
    vocab_size: int,
    threshold_key: Tensor,
    tokens: Tensor,
    num_logprobs: int,
    mode: str,
) -> tuple[Tensor, ...]:
    if mode == "raw":
        batch = replace(batch, temperature=torch.ones_like(batch.row_max))
        threshold_key = torch.full_like(threshold_key, _KEEP_ALL_KEY)
    log_weights = batch.compute_kept_log_weights(threshold_key)
    weights = _compute_exp(log_weights)
    total_mass = _sum_rows(weights)
    entropy = total_mass.log() - _sum_rows(weights.mul_(log_weights.clamp(min=-60))) / total_mass
    top_ids = unpack_token_ids_reference(batch.select_top_keys(num_logprobs))
    token_ids = torch.cat([tokens, top_ids], 1)
    is_invalid = (token_ids < 0) | (token_ids >= vocab_size) | batch.is_invalid
    safe_ids = token_ids.masked_fill(is_invalid, 0)
    logprobs = (log_weights.gather(1, safe_ids) - total_mass.log()).float()
    selected_values = batch.values.gather(1, safe_ids[:, :1])
    ranks = (batch.values > selected_values).sum(1, dtype=torch.int32).long()
    return (
        token_ids.masked_fill(batch.is_invalid, -1),
        logprobs.masked_fill(is_invalid, math.nan),
        ranks.masked_fill(is_invalid[:, 0], -1),
        entropy.float().masked_fill(batch.is_invalid, math.nan)[:, 0],
    )


def run_in_row_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function` to run on blocks of rows, and to concatenate its results."""

    @functools.wraps(function)
    def run_blocks(logits: Tensor, *args: Any) -> Any:
        rows_per_block = max(1, _LOGITS_PER_BLOCK // max(logits.shape[1], _CHUNK_SIZE))
        results = []
        for start in range(0, max(len(logits), 1), rows_per_block):
            rows = slice(start, start + rows_per_block)
            block_args = [arg[rows] if isinstance(arg, Tensor) else arg for arg in args]
            results.append(function(logits[rows], *block_args))
        if isinstance(results[0], Tensor):
            return torch.cat(results)
        return tuple(map(torch.cat, zip(*results, strict=True)))

    return run_blocks


@run_in_row_blocks
def sample(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
) -> Tensor:
    batch = prepare_batch(logits, temperature, top_k, top_p, min_p)
    # Rejection sampling needs no top-p threshold.
    candidate_top_p = batch.top_p.where(batch.has_small_top_k, 1.0)
    top_k_key, threshold_key = compute_threshold_keys(replace(batch, top_p=candidate_top_p))
    return _sample_tokens(batch, top_k_key, threshold_key, seeds, positions)[:, 0]


@run_in_row_blocks
def sample_with_logprobs(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    num_logprobs: int,
    mode: str,
) -> tuple[Tensor, ...]:
    batch = prepare_batch(logits, temperature, top_k, top_p, min_p)
    top_k_key, threshold_key = compute_threshold_keys(batch)
    tokens = _sample_tokens(batch, top_k_key, threshold_key, seeds, positions)
    return _compute_logprobs(batch, logits.shape[1], threshold_key, tokens, num_logprobs, mode)


@run_in_row_blocks
def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    num_logprobs: int,
    mode: str,
) -> tuple[Tensor, ...]:
    batch = prepare_batch(logits, temperature, top_k, top_p, min_p)
    _, threshold_key = compute_threshold_keys(batch)
    tokens = tokens[:, None].long()
    return _compute_logprobs(batch, logits.shape[1], threshold_key, tokens, num_logprobs, mode)


def apply_temperature(logits: Tensor, temperature: Tensor) -> Tensor:
    divisor = temperature.float()[:, None]
    return logits.float() / divisor.where(divisor >= _MIN_SAMPLING_TEMPERATURE, 1.0)


@run_in_row_blocks
def apply_top_k_top_p(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    batch = prepare_batch(logits, top_k=top_k, top_p=top_p)
    _, threshold_key = compute_threshold_keys(batch)
    is_kept = batch.meets_threshold(threshold_key) | batch.is_invalid
    return logits.masked_fill(~is_kept[:, : logits.shape[1]], -math.inf)


@run_in_row_blocks
def gumbel_sample(probs: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    weights = probs.float().clamp(min=0)
    batch = prepare_batch(weights.log())
    keep_all_keys = batch.min_p_threshold_key
    tokens = _sample_tokens(batch, keep_all_keys, keep_all_keys, seeds, positions)[:, 0]
    # The logarithm can merge adjacent weights, so greedy rows take the argmax of the weights.
    is_greedy = ~(temperature.float() >= _MIN_SAMPLING_TEMPERATURE) & ~batch.is_invalid[:, 0]
    return torch.where(is_greedy, weights.argmax(1), tokens)
