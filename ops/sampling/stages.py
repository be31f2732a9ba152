"""The sampler's stages as separate ops: temperature, top-k and top-p, and Gumbel-max sampling."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from hotloop.fake_impls import sampling as fake
from hotloop.ops.launch import DeviceProperties, LaunchCommand
from hotloop.ops.registry import define
from hotloop.ops.sampling import reference, sample_inputs
from hotloop.ops.sampling.copy_logits import launch_copy_logits
from hotloop.ops.sampling.launcher import launch_sampling
from hotloop.ops.sampling.scalar_arguments import (
    broadcast_floats,
    broadcast_integers,
    check_is_tensor,
)


def _launch_top_k_top_p(
    gpu: DeviceProperties, out: Tensor, logits: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Iterator[LaunchCommand]:
    threshold_keys = logits.new_empty(len(logits), dtype=torch.int64)
    yield from launch_sampling(
        gpu, threshold_keys, logits, temperature=None, top_k=top_k, top_p=top_p
    )
    yield from launch_copy_logits(gpu, out, logits, threshold_keys=threshold_keys)


_apply_temperature = define(
    fake.apply_temperature,
    reference=reference.apply_temperature,
    launch=launch_copy_logits,
    inputs=sample_inputs.create_temperature_inputs,
    samples=sample_inputs.STAGE_CASES,
    benchmarks=sample_inputs.SAMPLING_BENCHMARKS,
    exact=True,
)
_apply_top_k_top_p = define(
    fake.apply_top_k_top_p,
    reference=reference.apply_top_k_top_p,
    launch=_launch_top_k_top_p,
    inputs=sample_inputs.create_top_k_top_p_inputs,
    samples=sample_inputs.MIXED_CASES,
    benchmarks=sample_inputs.SAMPLING_BENCHMARKS,
    exact=True,
)
_gumbel_sample = define(
    fake.gumbel_sample,
    reference=reference.gumbel_sample,
    launch=functools.partial(launch_sampling, input_is_probs=True),
    inputs=sample_inputs.create_gumbel_sample_inputs,
    samples=sample_inputs.STAGE_CASES,
    benchmarks=sample_inputs.SAMPLING_BENCHMARKS,
    exact=True,
)


def apply_temperature(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """Return `logits / temperature` in fp32. Greedy rows are only converted to fp32."""
    check_is_tensor("logits", logits)
    (temperature,) = broadcast_floats(logits, temperature=temperature)
    return _apply_temperature(logits, temperature)


def apply_top_k_top_p(
    logits: Tensor, top_k: Tensor | int | None, top_p: Tensor | float | None
) -> Tensor:
    """Return `logits` with -inf for the tokens that `sample` filters out at temperature 1."""
    check_is_tensor("logits", logits)
    (top_k,) = broadcast_integers(logits, top_k=top_k)
    (top_p,) = broadcast_floats(logits, top_p=top_p)
    return _apply_top_k_top_p(logits, top_k, top_p)


def gumbel_sample(
    probs: Tensor, temperature: Tensor | float, seeds: Tensor | int, positions: Tensor | int
) -> Tensor:
    """Sample in proportion to the weights `probs` [B, V]. `temperature` only marks greedy rows."""
    check_is_tensor("probs", probs)
    (temperature,) = broadcast_floats(probs, temperature=temperature)
    seeds, positions = broadcast_integers(probs, seeds=seeds, positions=positions)
    return _gumbel_sample(probs, temperature, seeds, positions)
