"""Logits processors: penalties, logit bias and a grammar's token bitmask."""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import logits_processors as fake
from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.overlap import await_inputs, launch_dependents_and_wait, prefetch
from hotloop.ops.registry import define
from hotloop.ops.sampling import sample_inputs
from hotloop.ops.sampling.copy_logits import launch_copy_logits
from hotloop.ops.sampling.scalar_arguments import (
    broadcast_floats,
    broadcast_integers,
    check_is_tensor,
)

_HISTORY_BLOCK = tl.constexpr(4096)
_BIAS_BLOCK = tl.constexpr(512)

# The phases of the penalty kernel, in order.
_CLEAR_COUNTERS = tl.constexpr(0)
_COUNT_TOKENS = tl.constexpr(1)
_GATHER_COUNTS = tl.constexpr(2)
_PHASE_COUNT = tl.constexpr(4)  # the last phase stores the penalized logits


def _apply_penalties_reference(
    logits: Tensor,
    history: Tensor,
    prompt_lens: Tensor,
    history_lens: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> Tensor:
    offsets = torch.arange(history.shape[1], device=history.device)
    is_valid = (offsets < history_lens[:, None]) & (history >= 0) & (history < logits.shape[1])
    row_indices, offsets = is_valid.nonzero(as_tuple=True)
    indices = row_indices, history[row_indices, offsets]
    is_generated = offsets >= prompt_lens[row_indices]
    out = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    values = out[indices]
    out.index_put_(indices, out.new_zeros(()))
    counts = out.index_put_(indices, is_generated.float(), accumulate=True)[indices]
    factors = repetition.float()[row_indices]
    values = torch.where(values > 0, values / factors, values * factors)
    penalized = values - frequency.float()[row_indices] * counts - presence.float()[row_indices]
    return out.index_put_(indices, torch.where(counts > 0, penalized, values))


@triton.jit
def _load_token_ids(pointer, stride, start, length, vocab_size, BLOCK: tl.constexpr):
    """Return a block's offsets, its token ids, and the mask of the ids in the vocabulary."""
    offsets = start + tl.arange(0, BLOCK)
    token_ids = tl.load(pointer + offsets.to(tl.int64) * stride, offsets < length, other=-1)
    return offsets, token_ids, (token_ids >= 0) & (token_ids < vocab_size)


@triton.jit(do_not_specialize=["max_history_len", "history_row_stride"])
def _apply_penalties_kernel(
    out,
    logits,
    logits_stride,
    vocab_size,
    history,
    history_row_stride,
    history_token_stride,
    max_history_len,
    counts,
    prompt_lens,
    history_lens,
    repetition,
    presence,
    frequency,
    prompt_lens_stride,
    history_lens_stride,
    repetition_stride,
    presence_stride,
    frequency_stride,
    PDL: tl.constexpr,
):
    """Each token's element of `out` serves as its counter, so the work is linear in the history."""
    row_index = tl.program_id(0).to(tl.int64)
    out += row_index * vocab_size
    history += row_index * history_row_stride
    counts += row_index * max_history_len
    await_inputs(PDL)
    prompt_len = tl.load(prompt_lens + row_index * prompt_lens_stride)
    history_len = tl.load(history_lens + row_index * history_lens_stride)
    history_len = tl.minimum(tl.maximum(history_len, 0), max_history_len).to(tl.int32)
    factor = tl.load(repetition + row_index * repetition_stride).to(tl.float32)
    presence_value = tl.load(presence + row_index * presence_stride).to(tl.float32)
    frequency_value = tl.load(frequency + row_index * frequency_stride).to(tl.float32)
    if (factor == 1) & (presence_value == 0) & (frequency_value == 0):
        history_len = 0
    for phase in tl.static_range(_PHASE_COUNT):
        for start in range(0, history_len, _HISTORY_BLOCK):
            offsets, token_ids, is_valid = _load_token_ids(
                history, history_token_stride, start, history_len, vocab_size, _HISTORY_BLOCK
            )
            if phase == _CLEAR_COUNTERS:
                tl.store(out + token_ids, 0.0, is_valid)
            elif phase == _COUNT_TOKENS:
                counters = out + token_ids
                tl.atomic_add(counters, 1.0, is_valid & (offsets >= prompt_len), sem="relaxed")
            elif phase == _GATHER_COUNTS:
                tl.store(
                    counts + offsets, tl.load(out + token_ids, is_valid, volatile=True), is_valid
                )
            else:
                token_counts = tl.load(counts + offsets, is_valid)
                values = tl.load(logits + row_index * logits_stride + token_ids, is_valid)
                values = values.to(tl.float32)
                values = tl.where(values > 0, tl.div_rn(values, factor), values * factor)
                is_generated = token_counts > 0
                penalized = values - frequency_value * token_counts - presence_value
                values = tl.where(is_generated, penalized, values)
                tl.store(out + token_ids, values, is_valid)
        tl.debug_barrier()


def _launch_penalties(
    gpu: DeviceProperties,
    out: Tensor,
    logits: Tensor,
    history: Tensor,
    prompt_lens: Tensor,
    history_lens: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> Iterator[Launch]:
    yield from launch_copy_logits(gpu, out, logits)
    yield Launch(
        _apply_penalties_kernel,
        (len(logits) if history.numel() else 0,),
        out=out,
        logits=logits,
        logits_stride=logits.stride(0),
        vocab_size=logits.shape[1],
        history=history,
        history_row_stride=history.stride(0),
        history_token_stride=history.stride(1),
        max_history_len=history.shape[1],
        counts=out.new_empty(history.shape),
        prompt_lens=prompt_lens,
        prompt_lens_stride=prompt_lens.stride(0),
        history_lens=history_lens,
        history_lens_stride=history_lens.stride(0),
        repetition=repetition,
        repetition_stride=repetition.stride(0),
        presence=presence,
        presence_stride=presence.stride(0),
        frequency=frequency,
        frequency_stride=frequency.stride(0),
        num_warps=32,
        enable_fp_fusion=False,  # round as the reference does
    )


def _apply_logit_bias_reference(logits: Tensor, token_ids: Tensor, biases: Tensor) -> Tensor:
    is_valid = (token_ids >= 0) & (token_ids < logits.shape[1])
    # Padding adds -0.0 to token 0, which changes no bit.
    indices = token_ids.long().where(is_valid, 0)
    return logits.float().scatter_add(1, indices, biases.float().where(is_valid, -0.0))


@triton.jit(do_not_specialize=["bias_count"])
def _add_logit_bias_kernel(
    out,
    vocab_size,
    token_ids,
    token_ids_row_stride,
    token_ids_column_stride,
    biases,
    biases_row_stride,
    biases_column_stride,
    bias_count,
    PDL: tl.constexpr,
):
    row_index = tl.program_id(0).to(tl.int64)
    first_block = tl.arange(0, _BIAS_BLOCK).to(tl.int64)
    token_ids += row_index * token_ids_row_stride
    biases += row_index * biases_row_stride
    prefetch(token_ids + first_block * token_ids_column_stride, PDL, first_block < bias_count)
    prefetch(biases + first_block * biases_column_stride, PDL, first_block < bias_count)
    launch_dependents_and_wait(PDL)
    for start in range(0, bias_count, _BIAS_BLOCK):
        offsets, biased_ids, is_valid = _load_token_ids(
            token_ids, token_ids_column_stride, start, bias_count, vocab_size, _BIAS_BLOCK
        )
        values = tl.load(biases + offsets.to(tl.int64) * biases_column_stride, offsets < bias_count)
        pointers = out + row_index * vocab_size + biased_ids
        tl.atomic_add(pointers, values.to(tl.float32), is_valid, sem="relaxed")


def _launch_logit_bias(
    gpu: DeviceProperties, out: Tensor, logits: Tensor, token_ids: Tensor, biases: Tensor
) -> Iterator[Launch]:
    yield from launch_copy_logits(gpu, out, logits)
    yield Launch(
        _add_logit_bias_kernel,
        (len(logits) if token_ids.numel() else 0,),
        out=out,
        vocab_size=logits.shape[1],
        token_ids=token_ids,
        token_ids_row_stride=token_ids.stride(0),
        token_ids_column_stride=token_ids.stride(1),
        biases=biases,
        biases_row_stride=biases.stride(0),
        biases_column_stride=biases.stride(1),
        bias_count=biases.shape[1],
    )


def _apply_token_bitmask_reference(logits: Tensor, bitmask: Tensor) -> Tensor:
    bit_indices = torch.arange(32, dtype=torch.int32, device=bitmask.device)
    is_allowed = ((bitmask[:, :, None] >> bit_indices) & 1).bool().flatten(1)
    is_allowed = torch.nn.functional.pad(is_allowed, (0, logits.shape[1] - is_allowed.shape[1]))
    return logits.float().where(is_allowed, -math.inf)


def _launch_token_bitmask(
    gpu: DeviceProperties, out: Tensor, logits: Tensor, bitmask: Tensor
) -> Iterator[Launch]:
    return launch_copy_logits(gpu, out, logits, bitmask=bitmask)


_apply_penalties = define(
    fake.apply_penalties,
    reference=_apply_penalties_reference,
    launch=_launch_penalties,
    inputs=sample_inputs.create_penalty_inputs,
    samples=sample_inputs.PENALTY_CASES,
    benchmarks=sample_inputs.PENALTY_BENCHMARKS,
    exact=True,
)
apply_logit_bias = define(
    fake.apply_logit_bias,
    reference=_apply_logit_bias_reference,
    launch=_launch_logit_bias,
    inputs=sample_inputs.create_logit_bias_inputs,
    samples=sample_inputs.LOGIT_BIAS_CASES,
    benchmarks=sample_inputs.PROCESSOR_BENCHMARKS,
    exact=True,
)
apply_token_bitmask = define(
    fake.apply_token_bitmask,
    reference=_apply_token_bitmask_reference,
    launch=_launch_token_bitmask,
    inputs=sample_inputs.create_bitmask_inputs,
    samples=sample_inputs.BITMASK_CASES,
    benchmarks=sample_inputs.PROCESSOR_BENCHMARKS,
    exact=True,
)


def apply_penalties(
    logits: Tensor,
    history: Tensor,
    prompt_lens: Tensor | int,
    history_lens: Tensor | int,
    repetition: Tensor | float = 1.0,
    presence: Tensor | float = 0.0,
    frequency: Tensor | float = 0.0,
) -> Tensor:
    """Return fp32 logits with penalties on the first `history_lens` tokens of `history` [B, L].

    Those tokens' logits are divided by `repetition` if positive, and multiplied otherwise. Then
    `frequency * n + presence` is subtracted for a token that occurs n > 0 times after the first
    `prompt_lens`. An id outside the vocabulary is padding.
    """
    check_is_tensor("logits", logits)
    prompt_lens, history_lens = broadcast_integers(
        logits, prompt_lens=prompt_lens, history_lens=history_lens
    )
    repetition, presence, frequency = broadcast_floats(
        logits, repetition=repetition, presence=presence, frequency=frequency
    )
    return _apply_penalties(
        logits, history, prompt_lens, history_lens, repetition, presence, frequency
    )
