"""The launcher of every op that samples, filters or computes logprobs."""

from collections.abc import Generator
from typing import Any

import torch
import triton
from torch import Tensor

from hotloop.ops.launch import Call, DeviceProperties, Launch, LaunchCommand
from hotloop.ops.sampling.chunk_statistics import compute_chunk_statistics_kernel
from hotloop.ops.sampling.row_kernel import process_rows_kernel
from hotloop.ops.sampling.row_scan import THREADS_PER_TILE_CHUNK
from hotloop.ops.sampling.settings import MAX_SMALL_TOP_K
from hotloop.ops.sampling.workspace import (
    MAX_PROGRAMS_PER_ROW,
    SORTED_KEY_COUNT,
    get_chunk_count,
    get_workspace_size,
)

_STATISTICS_TILE_CHUNKS = 32
_MAX_POLL_COUNT = 32  # a poll of the exchange buffer takes most of a microsecond


def _get_stride(setting: Tensor | None) -> int:
    return 1 if setting is None else setting.stride(0)


def _sort_top_logprobs(logits: Tensor, token_ids: Tensor, logprobs: Tensor) -> None:
    """Sort each row in place by descending logit. Ties must already be in ascending id."""
    values = logits.gather(1, token_ids.clamp(min=0)) + 0.0  # turns -0.0 into 0.0
    order = values.argsort(dim=1, descending=True, stable=True)
    token_ids.copy_(token_ids.gather(1, order))
    logprobs.copy_(logprobs.gather(1, order))


def launch_sampling(
    gpu: DeviceProperties,
    out: Tensor | tuple[Tensor, ...],
    logits: Tensor,
    temperature: Tensor | None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    num_logprobs: int = 0,
    mode: str | None = None,
    tokens: Tensor | None = None,
    input_is_probs: bool = False,
    workspace: Tensor | None = None,
) -> Generator[LaunchCommand, None, Tensor]:
    """Yield the launches that fill `out`.

    With a `mode`, `out` is the four logprob outputs. Otherwise it is the sampled token ids if
    `seeds` is given, and each row's threshold key if not.

    Return the workspace. A later call that is given it as `workspace` reuses it if the shape fits.
    """
    row_count, vocab_size = logits.shape
    chunk_count = get_chunk_count(vocab_size)
    has_mass_filter = top_p is not None or min_p is not None
    # Without top-k, scans dominate and gain a fifth from 8 warps. Top-k candidate selection loses
    # as much (H100, 151,936 tokens, batch 256).
    num_warps = 8 if has_mass_filter and top_k is None else 4
    scan_tile_chunks = 32 * num_warps // THREADS_PER_TILE_CHUNK.value
    may_scan = has_mass_filter or top_k is not None or mode is not None
    programs_per_row = 1
    if may_scan and chunk_count > 2 * scan_tile_chunks:
        sms_per_row = max(gpu.sm_count // max(row_count, 1), 1)
        scan_tile_count = triton.cdiv(chunk_count, scan_tile_chunks)
        programs_per_row = min(sms_per_row, scan_tile_count, MAX_PROGRAMS_PER_ROW.value)
    workspace_size = get_workspace_size(chunk_count, programs_per_row)
    if workspace is None or workspace.shape != (row_count, workspace_size):
        workspace = logits.new_empty(row_count, workspace_size, dtype=torch.int32)

    common_keywords: dict[str, Any] = dict(
        logits=logits,
        logits_stride=logits.stride(0),
        vocab_size=vocab_size,
        workspace=workspace,
        workspace_stride=workspace.stride(0),
        chunk_count=chunk_count,
        programs_per_row=programs_per_row,
        temperature=temperature,
        temperature_stride=_get_stride(temperature),
        top_k=top_k,
        top_k_stride=_get_stride(top_k),
        min_p=min_p,
        min_p_stride=_get_stride(min_p),
        INPUT_IS_PROBS=input_is_probs,
        RETURN_LOGPROBS=mode is not None,
        RAW_LOGPROBS=mode == "raw",
        # An FMA that is contracted in one specialization but not in another would change bits.
        enable_fp_fusion=False,
    )
    # Logits that cannot stay in L2 are read 4% faster if they do not displace other lines.
    exceeds_l2 = triton.next_power_of_2(row_count) * vocab_size > 1 << 24
    yield Launch(
        compute_chunk_statistics_kernel,
        (row_count * triton.cdiv(chunk_count, _STATISTICS_TILE_CHUNKS),),
        TILE_CHUNKS=_STATISTICS_TILE_CHUNKS,
        EVICTION_POLICY="evict_first" if exceeds_l2 else "",
        **common_keywords,
    )

    outputs: tuple[Any, ...] = out if isinstance(out, tuple) else (out, None, None, None)
    out_ids, out_logprobs, out_ranks, out_entropy = outputs
    has_many_logprobs = num_logprobs > MAX_SMALL_TOP_K.value
    yield Launch(
        process_rows_kernel,
        (row_count * programs_per_row,),
        top_p=top_p,
        top_p_stride=_get_stride(top_p),
        seeds=seeds,
        seeds_stride=_get_stride(seeds),
        positions=positions,
        positions_stride=_get_stride(positions),
        tokens=tokens,
        tokens_stride=_get_stride(tokens),
        out=out_ids,
        out_logprobs=out_logprobs,
        out_ranks=out_ranks,
        out_entropy=out_entropy,
        num_logprobs=num_logprobs,
        MANY_LOGPROBS=has_many_logprobs,
        BLOCK_CHUNKS=max(triton.next_power_of_2(chunk_count), SORTED_KEY_COUNT.value),
        TILE_CHUNKS=scan_tile_chunks,
        MAX_POLL_COUNT=_MAX_POLL_COUNT,
        num_warps=num_warps,
        **common_keywords,
    )
    if has_many_logprobs:
        yield Call(_sort_top_logprobs, logits, out_ids[:, 1:], out_logprobs[:, 1:])
    return workspace
