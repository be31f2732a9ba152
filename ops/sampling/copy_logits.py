"""An elementwise copy of the logits, which can divide by a temperature or mask tokens."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.overlap import await_inputs, prefetch
from hotloop.ops.sampling.logits_loads import load_logits
from hotloop.ops.sampling.settings import load_float_setting, resolve_temperature
from hotloop.ops.sampling.sort_keys import meets_threshold, unpack_key

# The logits of the first wave of programs, which start while the previous kernel runs.
_PREFETCHED_LOGIT_COUNT = tl.constexpr(1 << 21)


@triton.jit
def _copy_logits_kernel(
    out,
    logits,
    logits_stride,
    vocab_size,
    temperature,
    temperature_stride,
    threshold_keys,
    bitmask,
    bitmask_row_stride,
    bitmask_word_stride,
    bitmask_word_count,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    block_count = tl.cdiv(vocab_size, BLOCK)
    row_index = (tl.program_id(0) // block_count).to(tl.int64)
    block_start = tl.program_id(0) % block_count * BLOCK
    logits += row_index * logits_stride
    sector_starts = block_start + tl.arange(0, BLOCK // 16) * 16
    prefetch(
        logits + sector_starts,
        PDL,
        (sector_starts < vocab_size) & (tl.program_id(0) < _PREFETCHED_LOGIT_COUNT // BLOCK),
    )
    # With vectors of 4, the load and the fp32 store have the same layout.
    vector_ids = block_start // 4 + tl.arange(0, BLOCK // 4)[:, None]
    token_ids = vector_ids * 4 + tl.arange(0, 4)[None, :]
    word_ids = vector_ids // 8
    await_inputs(PDL)
    values = load_logits(logits, token_ids, vocab_size)
    if temperature is not None:
        temperature_value = load_float_setting(temperature, temperature_stride, row_index, 1.0)
        divisor, _ = resolve_temperature(temperature_value)
        # Dividing the padding's -inf would take the division's slow path.
        values = tl.div_rn(tl.where(token_ids < vocab_size, values, 1.0), divisor)
    if threshold_keys is not None:
        threshold_value, threshold_id = unpack_key(tl.load(threshold_keys + row_index))
        is_kept = meets_threshold(values, token_ids, threshold_value, threshold_id)
        values = tl.where(is_kept | (values != values), values, -float("inf"))
    if bitmask is not None:
        offsets = row_index * bitmask_row_stride + word_ids.to(tl.int64) * bitmask_word_stride
        words = tl.load(bitmask + offsets, word_ids < bitmask_word_count, other=0)
        values = tl.where((words >> token_ids % 32) & 1 != 0, values, -float("inf"))
    tl.store(out + row_index * vocab_size + token_ids, values, token_ids < vocab_size)


def launch_copy_logits(
    gpu: DeviceProperties,
    out: Tensor,
    logits: Tensor,
    temperature: Tensor | None = None,
    threshold_keys: Tensor | None = None,
    bitmask: Tensor | None = None,
) -> Iterator[Launch]:
    row_count, vocab_size = logits.shape
    # A GPU starts less than one program per nanosecond, so the block grows with the input.
    block_size = min(max(triton.next_power_of_2(triton.cdiv(out.numel(), 2048)), 512), 2048)
    block_size = gpu.choose(block_size, 512 if block_size == 1024 else 1024)
    yield Launch(
        _copy_logits_kernel,
        (row_count * triton.cdiv(vocab_size, block_size),),
        out=out,
        logits=logits,
        logits_stride=logits.stride(0),
        vocab_size=vocab_size,
        temperature=temperature,
        temperature_stride=0 if temperature is None else temperature.stride(0),
        threshold_keys=threshold_keys,
        bitmask=bitmask,
        bitmask_row_stride=None if bitmask is None else bitmask.stride(0),
        bitmask_word_stride=0 if bitmask is None else bitmask.stride(1),
        bitmask_word_count=0 if bitmask is None else bitmask.shape[1],
        BLOCK=block_size,
        num_warps=block_size // 256,
    )
