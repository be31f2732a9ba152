"""Loads of a row's sampling settings, and the quantities derived from them.

A setting that is None loads as a constant, so the compiler removes the code that depends on it.
"""

import math

import triton
import triton.language as tl

from hotloop.ops.sampling.sort_keys import KEEP_ALL_KEY, MAX_TOKEN_ID, pack_key

MIN_SAMPLING_TEMPERATURE = tl.constexpr(1e-5)  # a row below it is greedy
MAX_SMALL_TOP_K = tl.constexpr(100)  # up to this top_k, a row samples from sorted candidates
LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
INT64_MAX = tl.constexpr(2**63 - 1)


@triton.jit
def load_float_setting(setting, stride, row_index, default):
    value = tl.full((), default, tl.float32)
    if setting is not None:
        value = tl.load(setting + row_index * stride).to(tl.float32)
    return value


@triton.jit
def resolve_temperature(temperature):
    """Return the effective temperature, which is 1 for a greedy row, and `is_greedy`."""
    is_greedy = ~(temperature >= MIN_SAMPLING_TEMPERATURE)  # true for NaN
    return tl.where(is_greedy, 1.0, temperature), is_greedy


@triton.jit
def compute_logit_scale(temperature):
    """Return `log2(e) / temperature`, which is never 0, and `is_greedy`."""
    temperature, is_greedy = resolve_temperature(temperature)
    return tl.div_rn(tl.full((), LOG2_E, tl.float32), tl.minimum(temperature, 1e30)), is_greedy


@triton.jit
def load_top_k(top_k, top_k_stride, min_p, min_p_stride, row_index, vocab_size, is_greedy):
    """Return the effective top-k, or 0 if it is disabled. `min_p > 1` acts as `top_k = 1`."""
    k = tl.where(load_float_setting(min_p, min_p_stride, row_index, 0.0) > 1, 1, 0)
    if top_k is not None:
        requested_k = tl.load(top_k + row_index * top_k_stride)
        is_enabled = (k == 0) & (requested_k > 0) & (requested_k < vocab_size)
        k = tl.where(is_enabled, requested_k.to(tl.int32), k)
    return tl.where(is_greedy, 0, k)


@triton.jit
def load_top_p_and_min_p(top_p, top_p_stride, min_p, min_p_stride, row_index, is_greedy):
    top_p_value = load_float_setting(top_p, top_p_stride, row_index, 1.0)
    min_p_value = load_float_setting(min_p, min_p_stride, row_index, 0.0)
    return tl.where(is_greedy, 1.0, top_p_value), tl.where(is_greedy, 0.0, min_p_value)


@triton.jit
def _combine_bitwise_or(first_a, second_a, third_a, first_b, second_b, third_b):
    return first_a | first_b, second_a | second_b, third_a | third_b


@triton.jit
def load_noise_inputs(
    temperature,
    temperature_stride,
    seeds,
    seeds_stride,
    positions,
    positions_stride,
    row_index,
    SPECULATIVE: tl.constexpr,
    THREAD_COUNT: tl.constexpr,
):
    """Return the fp32 bit pattern of the temperature, the seed and the RNG offset.

    A `SPECULATIVE` load may precede the PDL wait, so threads can read different values while an
    earlier kernel writes them. A reduction over all threads makes the result uniform: it may be
    arbitrary, but the threads take the same branches and agree on whether it was stale.
    """
    row_indices = row_index + tl.zeros((THREAD_COUNT,), tl.int64) if SPECULATIVE else row_index
    value = tl.full(row_indices.shape, 1.0, tl.float32)
    if temperature is not None:
        value = tl.load(temperature + row_indices * temperature_stride, volatile=SPECULATIVE)
        value = value.to(tl.float32)
    seed = tl.zeros(row_indices.shape, tl.int64)
    position = tl.zeros(row_indices.shape, tl.int64)
    if seeds is not None:
        seed = tl.load(seeds + row_indices * seeds_stride, volatile=SPECULATIVE)
        position = tl.load(positions + row_indices * positions_stride, volatile=SPECULATIVE)
    inputs = value.to(tl.int32, bitcast=True), seed, position
    if SPECULATIVE:
        inputs = tl.reduce(inputs, 0, _combine_bitwise_or)
    return inputs


@triton.jit
def is_small_top_k(top_k):
    return (top_k > 0) & (top_k <= MAX_SMALL_TOP_K)


@triton.jit
def compute_top_p_target(top_p, total_mass):
    """Top-p keeps a token if its exclusive cumulative mass is less than the result."""
    scaled_mass = tl.maximum(top_p, 0.0).to(tl.float64) * total_mass.to(tl.float64)
    target_mass = tl.maximum(tl.minimum(scaled_mass.to(tl.int64), total_mass), 1)
    return tl.where(top_p < 1, target_mass, INT64_MAX)


@triton.jit
def compute_min_p_threshold_key(min_p, row_max, logit_scale):
    threshold_key = tl.full((), KEEP_ALL_KEY, tl.int64)
    if min_p > 0:
        logit_offset = tl.log(tl.minimum(min_p, 1.0)) * LOG2_E / logit_scale
        exact_value = row_max.to(tl.float64) + logit_offset.to(tl.float64)
        rounded_value = exact_value.to(tl.float32)
        # Logits equal to a threshold that was rounded down are excluded.
        threshold_id = tl.where(rounded_value.to(tl.float64) < exact_value, -1, MAX_TOKEN_ID)
        threshold_key = pack_key(rounded_value, threshold_id)
    return threshold_key
