"""Hierarchical Gumbel-max sampling from the chunk masses, with rejection for top-p and min-p."""

import triton
import triton.language as tl

from hotloop.ops.sampling.logits_loads import load_logits
from hotloop.ops.sampling.noise import NOISE_WIDTH, generate_noise
from hotloop.ops.sampling.row_scan import sum_kept_weights
from hotloop.ops.sampling.row_state import (
    compute_token_weights,
    load_chunk_max,
    reduce_chunk_sums,
    rescale_chunk_sums,
)
from hotloop.ops.sampling.settings import INT64_MAX
from hotloop.ops.sampling.sort_keys import KEEP_ALL_KEY, meets_threshold, pack_key, unpack_key
from hotloop.ops.sampling.weights import MASS, compute_weights
from hotloop.ops.sampling.workspace import CHUNK_SIZE


@triton.jit
def sample_argmax(weights, inverse_exponential_noise, ids):
    """Return one of `ids`, with probability proportional to its weight."""
    _, sampled_id = unpack_key(tl.max(pack_key(weights * inverse_exponential_noise, ids)))
    return sampled_id


@triton.jit
def _sample_chunk(row, chunk_masses, noise):
    """Sample a chunk in every group, then a group. Groups share noise, as only one is selected."""
    SHAPE: tl.constexpr = (NOISE_WIDTH, noise.chunk.shape[0])
    masses = tl.reshape(rescale_chunk_sums(row, chunk_masses, row.chunk_max, MASS), SHAPE)
    scores = masses.to(tl.float32) * noise.chunk[None, :]
    _, sampled_chunk_ids = unpack_key(tl.max(pack_key(scores, tl.reshape(row.chunk_ids, SHAPE)), 1))
    return sample_argmax(tl.sum(masses, 1).to(tl.float32), noise.group, sampled_chunk_ids)


@triton.jit
def sample_with_rejection(
    row, threshold_key, chunk_masses, top_p_target, min_p_threshold_key, seed, position, noise
):
    """Sample among the tokens that meet `threshold_key` until top-p and min-p accept the token.

    `chunk_masses` are the masses of those tokens, and `noise` is that of attempt 0. Top-p accepts a
    token whose exclusive cumulative mass is less than `top_p_target`. A rejected token implies that
    all later tokens in the sort order are rejected too, so it becomes the pivot: the next attempt
    samples among the earlier ones. The distribution is exact, and the expected number of attempts
    is about `1 + ln(total mass / accepted mass)`.
    """
    token_id = -1
    attempt = 0
    attempt_noise = noise
    while token_id < 0:
        chunk_id = _sample_chunk(row, chunk_masses, attempt_noise)
        token_ids = chunk_id * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
        values = load_logits(row.logits, token_ids, row.vocab_size)
        chunk_max = load_chunk_max(row, chunk_id)
        threshold_value, threshold_id = unpack_key(threshold_key)
        weights = compute_weights(values, chunk_max, row.logit_scale, row.input_is_probs)
        is_kept = meets_threshold(values, token_ids, threshold_value, threshold_id)
        token_id = sample_argmax(tl.where(is_kept, weights, 0.0), attempt_noise.token, token_ids)
        if (top_p_target != INT64_MAX) | (min_p_threshold_key != KEEP_ALL_KEY):
            value = load_logits(row.logits, token_id, row.vocab_size)
            key = pack_key(value, token_id)
            # Only chunks whose maximum reaches the token's logit hold earlier tokens. Their mass
            # bounds the exclusive cumulative mass, and often accepts the token without a scan.
            is_sampled_chunk = row.chunk_ids == chunk_id
            token_mass = compute_token_weights(row, value, chunk_max, MASS)
            sampled_masses = tl.where(is_sampled_chunk, token_mass, 0)
            other_masses = tl.where(row.chunk_max >= value, chunk_masses - sampled_masses, 0)
            mass_upper_bound = reduce_chunk_sums(row, other_masses, MASS)
            if (key < min_p_threshold_key) | (mass_upper_bound >= top_p_target):
                threshold_key = tl.maximum(key + 1, min_p_threshold_key)
                chunk_masses = sum_kept_weights(row, threshold_key, MASS)
                fails_min_p = key < min_p_threshold_key
                if fails_min_p | (reduce_chunk_sums(row, chunk_masses, MASS) >= top_p_target):
                    token_id = -1
                    attempt += 1
                    attempt_noise = generate_noise(seed, position, attempt, noise.chunk.shape[0])
    return token_id
