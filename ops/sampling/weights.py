"""Unnormalized softmax weights, and their fixed-point form.

A token's weight is `exp2((logit - max_logit) * logit_scale)`, and a sum of weights is a mass.
Within a chunk, weights are relative to the chunk's maximum and have 24 fractional bits. Integer
sums are associative, so no tile shape, batch size or alignment changes a bit of the result.
Rounding changes a chunk's mass by at most 128 * 2**-25 = 4e-6 of its value.
"""

import triton
import triton.language as tl

# Values of `WEIGHT_KIND`: the quantity that is summed over tokens.
COUNT = tl.constexpr(0)  # 1
MASS = tl.constexpr(1)  # weight
MOMENT = tl.constexpr(2)  # weight * -log2(weight), for the entropy


@triton.jit
def compute_negative_log2_weights(values, max_value, logit_scale):
    """The result is clamped to a finite value, so that its product with a zero weight is 0."""
    return tl.minimum((max_value - values) * logit_scale, 200.0)


@triton.jit
def compute_weights(values, max_value, logit_scale, input_is_probs):
    """Return fp32 weights of logits, or of probabilities, such that `max_value` has weight 1."""
    return tl.where(
        input_is_probs,
        tl.maximum(values, 0.0) / max_value,
        tl.exp2((values - max_value) * logit_scale),
    )


@triton.jit
def _convert_to_fixed_point(weights):
    """Return `round(weights * 2**24)` for weights up to 1.

    The bit pattern of an fp32 value up to 2**-125 is that value in units of 2**-149. `abs` clears
    the sign bit of -0.0.
    """
    return (tl.abs(weights) * 2.0**-125).to(tl.uint32, bitcast=True)


@triton.jit
def compute_fixed_point_weights(
    values, max_value, logit_scale, input_is_probs, WEIGHT_KIND: tl.constexpr
):
    if WEIGHT_KIND == COUNT:
        result = tl.full(values.shape, 1, tl.uint32)
    else:
        weights = compute_weights(values, max_value, logit_scale, input_is_probs)
        if WEIGHT_KIND == MOMENT:
            weights *= compute_negative_log2_weights(values, max_value, logit_scale)
        result = _convert_to_fixed_point(weights)
    return result
