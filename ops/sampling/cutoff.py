"""`find_cutoff`: the last token that the sampler's filters keep.

A threshold key need not be the key of a token, so a scan finds the smallest key that meets it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import cutoff as fake
from hotloop.ops.launch import DeviceProperties, Launch, LaunchCommand
from hotloop.ops.overlap import await_inputs
from hotloop.ops.registry import define
from hotloop.ops.sampling import reference, sample_inputs
from hotloop.ops.sampling.launcher import launch_sampling
from hotloop.ops.sampling.logits_loads import load_logits
from hotloop.ops.sampling.scalar_arguments import (
    broadcast_floats,
    broadcast_integers,
    check_is_tensor,
)
from hotloop.ops.sampling.sort_keys import meets_threshold, pack_key, unpack_key

_BLOCK = 4096


@triton.jit
def _find_block_cutoffs_kernel(
    block_keys,
    logits,
    logits_stride,
    vocab_size,
    block_count,
    threshold_keys,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Store each block's smallest kept key: +inf's if it has none, -inf's for invalid logits."""
    row_index = (tl.program_id(0) // block_count).to(tl.int64)
    token_ids = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    values = load_logits(logits + row_index * logits_stride, token_ids, vocab_size)
    threshold_value, threshold_id = unpack_key(tl.load(threshold_keys + row_index))
    is_kept = meets_threshold(values, token_ids, threshold_value, threshold_id)
    kept_values = tl.where(is_kept & (values > -float("inf")), values, float("inf"))
    kept_values = tl.where(values < float("inf"), kept_values, -float("inf"))
    tl.store(block_keys + tl.program_id(0), tl.min(pack_key(kept_values, token_ids)))


@triton.jit
def _reduce_block_cutoffs_kernel(
    out_ids, out_logits, block_keys, block_count, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    row_index = tl.program_id(0).to(tl.int64)
    block_indices = tl.minimum(tl.arange(0, BLOCK), block_count - 1)
    await_inputs(PDL)
    keys = tl.load(block_keys + row_index * block_count + block_indices)
    value, token_id = unpack_key(tl.min(keys))
    is_valid = tl.abs(value) < float("inf")
    tl.store(out_ids + row_index, tl.where(is_valid, token_id, -1))
    tl.store(out_logits + row_index, tl.where(is_valid, value, float("nan")))


def _launch_find_cutoff(
    gpu: DeviceProperties,
    out: tuple[Tensor, Tensor],
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
) -> Iterator[LaunchCommand]:
    row_count, vocab_size = logits.shape
    out_ids, out_logits = out
    block_count = triton.cdiv(vocab_size, _BLOCK)
    threshold_keys = logits.new_empty(row_count, dtype=torch.int64)
    block_keys = logits.new_empty(row_count, block_count, dtype=torch.int64)
    yield from launch_sampling(
        gpu, threshold_keys, logits, temperature, top_k=top_k, top_p=top_p, min_p=min_p
    )
    yield Launch(
        _find_block_cutoffs_kernel,
        (row_count * block_count,),
        block_keys=block_keys,
        logits=logits,
        logits_stride=logits.stride(0),
        vocab_size=vocab_size,
        block_count=block_count,
        threshold_keys=threshold_keys,
        BLOCK=_BLOCK,
        num_warps=8,
    )
    yield Launch(
        _reduce_block_cutoffs_kernel,
        (row_count,),
        out_ids=out_ids,
        out_logits=out_logits,
        block_keys=block_keys,
        block_count=block_count,
        BLOCK=max(triton.next_power_of_2(block_count), 32),
        num_warps=1,
    )


@reference.run_in_row_blocks
def _find_cutoff_reference(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch = reference.prepare_batch(logits, temperature, top_k, top_p, min_p)
    _, threshold_key = reference.compute_threshold_keys(batch)
    is_kept = batch.meets_threshold(threshold_key) & (batch.values > -math.inf)
    # The minimum's first index in the flipped row is its highest token id.
    values, flipped_ids = batch.values.where(is_kept, math.inf).flip(1).min(1)
    token_ids = batch.values.shape[1] - 1 - flipped_ids
    is_invalid = batch.is_invalid[:, 0]
    values = values + 0.0  # turns -0.0 into 0.0
    return token_ids.masked_fill(is_invalid, -1), values.masked_fill(is_invalid, math.nan)


def _create_inputs(device: torch.device, rows: int, **variant: Any) -> tuple[Any, ...]:
    args = sample_inputs.create_sample_arguments(device, rows, **variant)
    return args.logits, args.temperature, args.top_k, args.top_p, args.min_p


_find_cutoff = define(
    fake.find_cutoff,
    reference=_find_cutoff_reference,
    launch=_launch_find_cutoff,
    inputs=_create_inputs,
    samples=sample_inputs.SAMPLE_CASES,
    benchmarks=sample_inputs.SAMPLING_BENCHMARKS,
    exact=True,
)


def find_cutoff(
    logits: Tensor,
    temperature: Tensor | float,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the int64 id and the fp32 logit of the last token that `sample` keeps, each [B].

    The logit is not divided by `temperature`. A token is kept if its logit is greater, or equal
    with an id that is not greater. A logit of -inf is never kept. A row with a NaN or without a
    finite maximum gives -1 and NaN.
    """
    check_is_tensor("logits", logits)
    temperature, top_p, min_p = broadcast_floats(
        logits, temperature=temperature, top_p=top_p, min_p=min_p
    )
    (top_k,) = broadcast_integers(logits, top_k=top_k)
    return _find_cutoff(logits, temperature, top_k, top_p, min_p)
