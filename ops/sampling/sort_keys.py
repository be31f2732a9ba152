"""The sort order of a row's tokens: descending logit, with ties broken by ascending token id.

A token's sort key is one int64 that is greater for earlier tokens: the logit's order-preserving
int32 in the high half, and `MAX_TOKEN_ID - token_id` in the low half. Every filter keeps a prefix
of the order, so a filter is represented by a threshold key: a token is kept if its key is at least
the threshold key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_TOKEN_ID = tl.constexpr(1 << 30)  # greater than every id in a vocabulary
KEEP_ALL_KEY = tl.constexpr(-0x7F800000 << 32)  # the key of -inf at MAX_TOKEN_ID


def pack_keys_reference(values: Tensor, token_ids: Tensor | int) -> Tensor:
    bits = values.view(torch.int32)
    ordered_ints = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered_ints.long() << 32) + (MAX_TOKEN_ID.value - token_ids)


def unpack_token_ids_reference(keys: Tensor) -> Tensor:
    return MAX_TOKEN_ID.value - (keys & 0xFFFFFFFF)


def meets_threshold_reference(values: Tensor, token_ids: Tensor, threshold_key: Tensor) -> Tensor:
    ordered_int = (threshold_key >> 32).int()
    threshold_value = ordered_int.abs().view(torch.float32).copysign(ordered_int)
    threshold_id = unpack_token_ids_reference(threshold_key)
    return (values > threshold_value) | ((values == threshold_value) & (token_ids <= threshold_id))


@triton.jit
def float_to_ordered_int(value):
    """Return an int32 that sorts as the fp32 `value` does, with -0.0 equal to 0.0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def ordered_int_to_float(ordered_int):
    bits = tl.where(ordered_int < 0, -ordered_int | -0x80000000, ordered_int)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def pack_key(value, token_id):
    return (float_to_ordered_int(value).to(tl.int64) << 32) + (MAX_TOKEN_ID - token_id)


@triton.jit
def unpack_key(key):
    """Return the value and the token id."""
    return ordered_int_to_float((key >> 32).to(tl.int32)), MAX_TOKEN_ID - key.to(tl.int32)


@triton.jit
def meets_threshold(values, token_ids, threshold_value, threshold_id):
    """Compare with an unpacked threshold key, in fewer instructions than packing `values` takes."""
    return (values > threshold_value) | ((values == threshold_value) & (token_ids <= threshold_id))
