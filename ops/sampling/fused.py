"""The fused ops: `sample`, `sample_with_logprobs` and `token_logprobs`."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from hotloop.fake_impls import sampling as fake
from hotloop.ops.launch import DeviceProperties, LaunchCommand
from hotloop.ops.registry import define
from hotloop.ops.sampling import reference, sample_inputs
from hotloop.ops.sampling.launcher import launch_sampling
from hotloop.ops.sampling.scalar_arguments import (
    broadcast_floats,
    broadcast_integers,
    check_is_tensor,
)


class Logprobs(NamedTuple):
    """Column 0 of the first two fields is the selected token; the top n follow in sort order."""

    token_ids: Tensor  # int64 [B, 1 + n]
    logprobs: Tensor  # fp32 [B, 1 + n]
    ranks: Tensor  # int64 [B]: the number of logits strictly greater than the selected token's
    entropy: Tensor  # fp32 [B], in nats


def _launch_token_logprobs(
    gpu: DeviceProperties,
    out: tuple[Tensor, ...],
    logits: Tensor,
    tokens: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    num_logprobs: int,
    mode: str,
) -> Iterator[LaunchCommand]:
    return launch_sampling(
        gpu,
        out,
        logits,
        temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        num_logprobs=num_logprobs,
        mode=mode,
        tokens=tokens,
    )


_sample = define(
    fake.sample,
    reference=reference.sample,
    launch=launch_sampling,
    inputs=sample_inputs.create_sample_inputs,
    samples=sample_inputs.SAMPLE_CASES,
    benchmarks=sample_inputs.SAMPLING_BENCHMARKS,
    exact=True,
)
_sample_with_logprobs = define(
    fake.sample_with_logprobs,
    reference=reference.sample_with_logprobs,
    launch=launch_sampling,
    inputs=sample_inputs.create_sample_with_logprobs_inputs,
    samples=sample_inputs.SAMPLE_WITH_LOGPROBS_CASES,
    benchmarks=sample_inputs.SAMPLING_BENCHMARKS,
)
_token_logprobs = define(
    fake.token_logprobs,
    reference=reference.token_logprobs,
    launch=_launch_token_logprobs,
    inputs=sample_inputs.create_token_logprobs_inputs,
    samples=sample_inputs.TOKEN_LOGPROBS_CASES,
    benchmarks=sample_inputs.SAMPLING_BENCHMARKS,
)


def sample(
    logits: Tensor,
    temperature: Tensor | float,
    seeds: Tensor | int,
    positions: Tensor | int,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
) -> Tensor:
    """Sample one token from each row of `logits` [B, V], as int64 [B].

    Each setting is a [B] tensor or one number for all rows. `positions` is the RNG offset. A
    temperature below 1e-5 is greedy. A row with a NaN or without a finite maximum gives -1.
    """
    check_is_tensor("logits", logits)
    temperature, top_p, min_p = broadcast_floats(
        logits, temperature=temperature, top_p=top_p, min_p=min_p
    )
    seeds, positions, top_k = broadcast_integers(
        logits, seeds=seeds, positions=positions, top_k=top_k
    )
    return _sample(logits, temperature, seeds, positions, top_k, top_p, min_p)


def sample_with_logprobs(
    logits: Tensor,
    temperature: Tensor | float,
    seeds: Tensor | int,
    positions: Tensor | int,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    num_logprobs: int = 0,
    mode: str = "processed",
) -> Logprobs:
    """Sample as `sample` does. Return the logprobs of that token and of the top `num_logprobs`.

    `mode="processed"` uses the distribution after temperature and filters, and `mode="raw"` the
    softmax of the unmodified `logits`.
    """
    check_is_tensor("logits", logits)
    temperature, top_p, min_p = broadcast_floats(
        logits, temperature=temperature, top_p=top_p, min_p=min_p
    )
    seeds, positions, top_k = broadcast_integers(
        logits, seeds=seeds, positions=positions, top_k=top_k
    )
    outputs = _sample_with_logprobs(
        logits, temperature, seeds, positions, top_k, top_p, min_p, num_logprobs, mode
    )
    return Logprobs(*outputs)


def token_logprobs(
    logits: Tensor,
    tokens: Tensor | int,
    temperature: Tensor | float,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    num_logprobs: int = 0,
    mode: str = "processed",
) -> Logprobs:
    """Return the logprobs of `tokens` [B], bitwise equal to those of `sample_with_logprobs`.

    An id outside the vocabulary, such as -100, gives NaN and rank -1.
    """
    check_is_tensor("logits", logits)
    temperature, top_p, min_p = broadcast_floats(
        logits, temperature=temperature, top_p=top_p, min_p=min_p
    )
    tokens, top_k = broadcast_integers(logits, tokens=tokens, top_k=top_k)
    outputs = _token_logprobs(logits, tokens, temperature, top_k, top_p, min_p, num_logprobs, mode)
    return Logprobs(*outputs)
