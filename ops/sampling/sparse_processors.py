"""Penalties and logit bias in place, from a list of distinct tokens per request.

Only the listed logits are read and written, so the work does not grow with the vocabulary.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import sparse_processors as fake
from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.overlap import await_inputs
from hotloop.ops.registry import define

# A block has at least one entry per thread, so no two threads load and store the same logit.
_BLOCK = 2048
_WARP_COUNT = 16
_OUTPUT_INCREMENT = tl.constexpr(fake.OUTPUT_INCREMENT)


def _find_entries(
    logits: Tensor, state_indices: Tensor, entry_counts: Tensor, token_ids: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits row, the state row and the list offset of every valid entry."""
    (rows,) = ((state_indices >= 0) & (state_indices < len(token_ids))).nonzero(as_tuple=True)
    state_rows = state_indices[rows].long()
    counts = entry_counts[state_rows].clamp(0, token_ids.shape[1])
    width = int(counts.max()) if len(rows) else 0
    ids = token_ids[state_rows, :width]
    is_listed = torch.arange(width, device=logits.device) < counts[:, None]
    indices, offsets = (is_listed & (ids >= 0) & (ids < logits.shape[1])).nonzero(as_tuple=True)
    return rows[indices], state_rows[indices], offsets


def _swap_reference(
    logits: Tensor,
    state_indices: Tensor,
    entry_counts: Tensor,
    token_ids: Tensor,
    saved_logits: Tensor,
) -> None:
    rows, state_rows, offsets = _find_entries(logits, state_indices, entry_counts, token_ids)
    ids = token_ids[state_rows, offsets]
    values = logits[rows, ids]
    logits[rows, ids] = saved_logits[state_rows, offsets]
    saved_logits[state_rows, offsets] = values


def _apply_reference(
    logits: Tensor,
    state_indices: Tensor,
    entry_counts: Tensor,
    token_ids: Tensor,
    saved_logits: Tensor,
    occurrences: Tensor,
    biases: Tensor,
    new_tokens: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> None:
    rows, state_rows, offsets = _find_entries(logits, state_indices, entry_counts, token_ids)
    needs_entry = (state_indices >= 0) & (state_indices < len(token_ids))
    needs_entry &= (new_tokens >= 0) & (new_tokens < logits.shape[1])
    needs_entry[rows[token_ids[state_rows, offsets] == new_tokens[rows]]] = False
    state_rows = state_indices[needs_entry].long()
    offsets = entry_counts[state_rows].clamp(min=0)
    has_capacity = offsets < token_ids.shape[1]
    appended = state_rows[has_capacity], offsets[has_capacity]
    token_ids[appended] = new_tokens[needs_entry][has_capacity].int()
    occurrences[appended] = 0
    biases[appended] = 0
    entry_counts[appended[0]] = appended[1] + 1

    rows, state_rows, offsets = _find_entries(logits, state_indices, entry_counts, token_ids)
    entries = state_rows, offsets
    ids = token_ids[entries]
    occurrences[entries] += (ids == new_tokens[rows]).int() * fake.OUTPUT_INCREMENT
    values = saved_logits[entries] = logits[rows, ids]
    factors = repetition.float()[rows]
    scaled = torch.where(values > 0, values / factors, values * factors)
    values = torch.where(occurrences[entries] != 0, scaled, values)
    output_counts = (occurrences[entries] // fake.OUTPUT_INCREMENT).float()
    penalized = values - frequency.float()[rows] * output_counts - presence.float()[rows]
    logits[rows, ids] = torch.where(output_counts > 0, penalized, values) + biases[entries]


@triton.jit
def _load_token_ids(token_ids, offsets, entry_count, vocab_size):
    ids = tl.load(token_ids + offsets, offsets < entry_count, other=-1)
    return ids, (ids >= 0) & (ids < vocab_size)


@triton.jit
def _apply_penalties(values, occurrences, repetition, presence, frequency):
    scaled = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    values = tl.where(occurrences != 0, scaled, values)
    output_counts = (occurrences // _OUTPUT_INCREMENT).to(tl.float32)
    return tl.where(output_counts > 0, values - frequency * output_counts - presence, values)


@triton.jit(do_not_specialize=["state_row_count"])
def _swap_sparse_logits_kernel(
    logits,
    logits_stride,
    vocab_size,
    state_indices,
    state_indices_stride,
    state_row_count,
    capacity,
    entry_counts,
    entry_counts_stride,
    token_ids,
    token_ids_stride,
    saved_logits,
    saved_logits_stride,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    await_inputs(PDL)
    state_row = tl.load(state_indices + row * state_indices_stride).to(tl.int64)
    if (state_row < 0) | (state_row >= state_row_count):
        return
    token_ids += state_row * token_ids_stride
    saved_logits += state_row * saved_logits_stride
    entry_count = tl.minimum(tl.load(entry_counts + state_row * entry_counts_stride), capacity)
    for start in range(0, entry_count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        ids, is_valid = _load_token_ids(token_ids, offsets, entry_count, vocab_size)
        values = tl.load(logits + ids, is_valid)
        saved_values = tl.load(saved_logits + offsets, is_valid)
        # The compiler may assign an element's load and its store to different threads.
        tl.debug_barrier()
        tl.store(logits + ids, saved_values, is_valid)
        tl.store(saved_logits + offsets, values, is_valid)


@triton.jit(do_not_specialize=["state_row_count"])
def _apply_sparse_processors_kernel(
    logits,
    logits_stride,
    vocab_size,
    state_indices,
    state_indices_stride,
    state_row_count,
    capacity,
    entry_counts,
    entry_counts_stride,
    token_ids,
    token_ids_stride,
    saved_logits,
    saved_logits_stride,
    occurrences,
    occurrences_stride,
    biases,
    biases_stride,
    new_tokens,
    new_tokens_stride,
    repetition,
    repetition_stride,
    presence,
    presence_stride,
    frequency,
    frequency_stride,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    await_inputs(PDL)
    state_row = tl.load(state_indices + row * state_indices_stride).to(tl.int64)
    new_token = tl.load(new_tokens + row * new_tokens_stride)
    factor = tl.load(repetition + row * repetition_stride).to(tl.float32)
    presence_value = tl.load(presence + row * presence_stride).to(tl.float32)
    frequency_value = tl.load(frequency + row * frequency_stride).to(tl.float32)
    if (state_row < 0) | (state_row >= state_row_count):
        return
    entry_counts += state_row * entry_counts_stride
    token_ids += state_row * token_ids_stride
    saved_logits += state_row * saved_logits_stride
    occurrences += state_row * occurrences_stride
    biases += state_row * biases_stride
    entry_count = tl.minimum(tl.maximum(tl.load(entry_counts), 0), capacity)

    match_count = tl.zeros((), tl.int32)
    for start in range(0, entry_count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        ids, is_valid = _load_token_ids(token_ids, offsets, entry_count, vocab_size)
        values = tl.load(logits + ids, is_valid, other=1.0)
        bias_values = tl.load(biases + offsets, is_valid, other=0.0)
        is_new_token = is_valid & (ids == new_token)
        counts = tl.load(occurrences + offsets, is_valid, other=0)
        counts += tl.where(is_new_token, _OUTPUT_INCREMENT, 0)
        match_count += tl.sum(is_new_token.to(tl.int32))
        penalized = _apply_penalties(values, counts, factor, presence_value, frequency_value)
        tl.store(occurrences + offsets, counts, is_new_token)
        tl.store(saved_logits + offsets, values, is_valid)
        tl.store(logits + ids, penalized + bias_values, is_valid)

    is_in_vocabulary = (new_token >= 0) & (new_token < vocab_size)
    if is_in_vocabulary & (match_count == 0) & (entry_count < capacity):
        value = tl.load(logits + new_token)
        count = tl.full((), _OUTPUT_INCREMENT, tl.int32)
        penalized_value = _apply_penalties(value, count, factor, presence_value, frequency_value)
        tl.debug_barrier()  # every thread has loaded the old entry count and the old logit
        tl.store(entry_counts, entry_count + 1)
        tl.store(token_ids + entry_count, new_token.to(tl.int32))
        tl.store(occurrences + entry_count, count)
        tl.store(biases + entry_count, 0.0)
        tl.store(saved_logits + entry_count, value)
        tl.store(logits + new_token, penalized_value)


def _create_launch(kernel: Any, logits: Tensor, token_ids: Tensor, **tensors: Tensor) -> Launch:
    """Launch a program per row. Each tensor is passed with its first stride, as `NAME_stride`."""
    tensors |= dict(logits=logits, token_ids=token_ids)
    strides = {f"{name}_stride": tensor.stride(0) for name, tensor in tensors.items()}
    return Launch(
        kernel,
        (len(logits),),
        **tensors,
        **strides,
        vocab_size=logits.shape[1],
        state_row_count=token_ids.shape[0],
        capacity=token_ids.shape[1],
        BLOCK=_BLOCK,
        num_warps=_WARP_COUNT,
        enable_fp_fusion=False,  # round as `apply_penalties` does
    )


def _launch_swap(
    gpu: DeviceProperties,
    out: None,
    logits: Tensor,
    state_indices: Tensor,
    entry_counts: Tensor,
    token_ids: Tensor,
    saved_logits: Tensor,
) -> Iterator[Launch]:
    yield _create_launch(
        _swap_sparse_logits_kernel,
        logits,
        token_ids,
        state_indices=state_indices,
        entry_counts=entry_counts,
        saved_logits=saved_logits,
    )


def _launch_apply(
    gpu: DeviceProperties,
    out: None,
    logits: Tensor,
    state_indices: Tensor,
    entry_counts: Tensor,
    token_ids: Tensor,
    saved_logits: Tensor,
    occurrences: Tensor,
    biases: Tensor,
    new_tokens: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> Iterator[Launch]:
    yield _create_launch(
        _apply_sparse_processors_kernel,
        logits,
        token_ids,
        state_indices=state_indices,
        entry_counts=entry_counts,
        saved_logits=saved_logits,
        occurrences=occurrences,
        biases=biases,
        new_tokens=new_tokens,
        repetition=repetition,
        presence=presence,
        frequency=frequency,
    )


def _create_swap_inputs(
    device: torch.device, rows: int, vocab_size: int = 300, capacity: int = 40, row_padding: int = 0
) -> tuple[Tensor, ...]:
    """Rows 0 to 4 cycle through a full list, two partial ones, an empty one and no state."""
    state_row_count = max(rows, 70)
    logits = torch.randn(rows, vocab_size + row_padding, device=device)[:, :vocab_size]
    cases = torch.arange(rows, device=device) % 5
    state_rows = torch.randperm(state_row_count, device=device)[:rows]
    entry_counts = torch.zeros(state_row_count, dtype=torch.int32, device=device)
    lengths = torch.tensor([capacity, capacity - 1, capacity // 2, 0, 1], device=device)
    entry_counts[state_rows] = lengths[cases].int()
    permutations = torch.rand(state_row_count, vocab_size, device=device).topk(capacity).indices
    token_ids = (permutations - 1).int()  # distinct, and sometimes -1
    saved_logits = torch.randn(state_row_count, capacity, device=device)
    return logits, state_rows.where(cases != 4, -1), entry_counts, token_ids, saved_logits


def _create_apply_inputs(device: torch.device, rows: int, **variant: Any) -> tuple[Tensor, ...]:
    state = _create_swap_inputs(device, rows, **variant)
    logits, state_indices, _, token_ids, saved_logits = state
    occurrences = torch.randint_like(token_ids, 8)
    biases = torch.randn_like(saved_logits)
    cases = torch.arange(rows, device=device)
    new_tokens = torch.randint(logits.shape[1], (rows,), device=device)
    new_tokens = new_tokens.where(cases % 5 != 2, token_ids[state_indices, 0])  # already listed
    new_tokens = new_tokens.where(cases % 7 != 5, -1)
    repetition = torch.rand(rows, device=device) + 0.7
    presence = torch.rand(rows, device=device) - 0.3
    frequency = torch.rand(rows, device=device) - 0.3
    return *state, occurrences, biases, new_tokens, repetition, presence, frequency


def _count_bytes(logits: Tensor, state_indices: Tensor, entry_counts: Tensor, *rest: Tensor) -> int:
    """Count each entry's word in every table, and a read and a write of its logit."""
    table_count = sum(tensor.dim() == 2 for tensor in rest)
    entry_count = int(entry_counts[state_indices[state_indices >= 0]].sum())
    return entry_count * (table_count + 2) * logits.itemsize


_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=6),
    "empty": dict(rows=0),
    "odd_strided_long": dict(rows=3, vocab_size=2551, capacity=2101, row_padding=1),
}
_BENCHMARKS = {
    f"{rows}x151936": dict(rows=rows, vocab_size=151936, capacity=4096) for rows in (1, 64, 256)
}

apply_sparse_processors = define(
    fake.apply_sparse_processors,
    reference=_apply_reference,
    launch=_launch_apply,
    inputs=_create_apply_inputs,
    samples=_SAMPLES,
    benchmarks=_BENCHMARKS,
    mutates=["logits", "entry_counts", "token_ids", "saved_logits", "occurrences", "biases"],
    exact=True,
    traffic=_count_bytes,
)
swap_sparse_logits = define(
    fake.swap_sparse_logits,
    reference=_swap_reference,
    launch=_launch_swap,
    inputs=_create_swap_inputs,
    samples=_SAMPLES,
    benchmarks=_BENCHMARKS,
    mutates=["logits", "saved_logits"],
    exact=True,
    traffic=_count_bytes,
)
