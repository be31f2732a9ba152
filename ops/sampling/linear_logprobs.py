"""`linear_logprobs`: the LM head and raw logprobs, over blocks of rows that share a workspace.

A softmax in the GEMM's epilogue would not write the logits at all. But the blocks keep cuBLAS as
the GEMM, and take their tie rule, top n and invalid rows from the kernels of `token_logprobs`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hotloop.fake_impls import sampling as fake
from hotloop.ops.gemm.linear import compute_linear, launch_linear
from hotloop.ops.launch import DeviceProperties, LaunchCommand
from hotloop.ops.registry import define
from hotloop.ops.sampling import reference, sample_inputs
from hotloop.ops.sampling.fused import Logprobs
from hotloop.ops.sampling.launcher import launch_sampling

# 512 MiB in fp32. Each block reads the whole weight, so the GEMM of a block with fewer than about
# 500 rows is memory-bound on an H100.
_MAX_BLOCK_LOGITS = 1 << 27
_MAX_BLOCK_ROWS = 4096  # bounds the sampler's workspace, which dominates for a small vocabulary
_BLOCK_ROW_MULTIPLE = 128  # fills the GEMM's tiles, and keeps each block's addresses aligned
_MAX_REFERENCE_BLOCK_LOGITS = 1 << 24


def _compute_reference(
    hidden: Tensor, weight: Tensor, tokens: Tensor, num_logprobs: int
) -> tuple[Tensor, ...]:
    rows_per_block = _MAX_REFERENCE_BLOCK_LOGITS // len(weight)
    results = []
    for start in range(0, max(len(hidden), 1), rows_per_block):
        rows = slice(start, start + rows_per_block)
        logits = compute_linear(hidden[rows], weight, None, torch.float32)
        results.append(
            reference.token_logprobs(
                logits, tokens[rows], None, None, None, None, num_logprobs, "raw"
            )
        )
    return tuple(map(torch.cat, zip(*results, strict=True)))


def _launch_linear_logprobs(
    gpu: DeviceProperties,
    out: tuple[Tensor, ...],
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    num_logprobs: int,
) -> Iterator[LaunchCommand]:
    row_count = len(hidden)
    vocab_size = len(weight)
    max_rows = min(_MAX_BLOCK_LOGITS // vocab_size, _MAX_BLOCK_ROWS)
    rows_per_block = max_rows - max_rows % _BLOCK_ROW_MULTIPLE
    logits = hidden.new_empty(min(rows_per_block, row_count), vocab_size, dtype=torch.float32)
    sampler_workspace = None
    for start in range(0, row_count, rows_per_block):
        rows = slice(start, start + rows_per_block)
        block_hidden = hidden[rows]
        block_logits = logits[: len(block_hidden)]
        yield from launch_linear(gpu, block_logits, block_hidden, weight, None, torch.float32)
        sampler_workspace = yield from launch_sampling(
            gpu,
            tuple(output[rows] for output in out),
            block_logits,
            temperature=None,
            num_logprobs=num_logprobs,
            mode="raw",
            tokens=tokens[rows],
            workspace=sampler_workspace,
        )


_linear_logprobs = define(
    fake.linear_logprobs,
    reference=_compute_reference,
    launch=_launch_linear_logprobs,
    inputs=sample_inputs.create_linear_logprobs_inputs,
    samples=sample_inputs.LINEAR_LOGPROBS_CASES,
    benchmarks=sample_inputs.LINEAR_LOGPROBS_BENCHMARKS,
)


def linear_logprobs(
    hidden: Tensor, weight: Tensor, tokens: Tensor, num_logprobs: int = 0
) -> Logprobs:
    """Return the raw logprobs of `tokens` [T] and of the top `num_logprobs`, from an LM head.

    The result is that of `token_logprobs` on the fp32 logits `hidden @ weight.T`, for `hidden`
    [T, H] and `weight` [V, H]. At most 512 MiB of those logits exist at a time.
    """
    return Logprobs(*_linear_logprobs(hidden, weight, tokens, num_logprobs))
