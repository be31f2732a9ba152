"""Multi-head latent attention (MLA): each token's cached vector is both its key and its value."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hotloop.fake_impls import attention as fake
from hotloop.fake_impls.kv_cache_layouts import get_layer_caches
from hotloop.ops.attention import sample_inputs
from hotloop.ops.attention.arguments import AttentionArgs
from hotloop.ops.attention.launcher import launch_attention
from hotloop.ops.attention.reference import compute_reference_attention
from hotloop.ops.kv_cache.addressing import convert_scale
from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.registry import define


def _bind_arguments(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    value_size: int,
    scale: float,
    query_starts: Tensor | None,
    cache_scale: Tensor | None,
    layer: int | None,
) -> AttentionArgs:
    cache, _ = get_layer_caches(cache, None, layer)
    return AttentionArgs(
        q=q,
        k_cache=cache,
        v_cache=None,
        block_table=block_table,
        seq_lens=seq_lens,
        query_starts=query_starts,
        scale=scale,
        k_scale=cache_scale,
        v_scale=cache_scale,
        window=None,
        value_size=value_size,
    )


def compute_mla_attention(*args: Any) -> Tensor:
    bound_args = _bind_arguments(*args)
    out = compute_reference_attention(bound_args)
    return out[..., : bound_args.value_size].clone(memory_format=torch.contiguous_format)


def launch_mla_attention(gpu: DeviceProperties, out: Tensor, *args: Any) -> Iterator[Launch]:
    return launch_attention(gpu, out, _bind_arguments(*args))


_mla_attention = define(
    fake.mla_attention,
    reference=compute_mla_attention,
    launch=launch_mla_attention,
    inputs=sample_inputs.create_mla_inputs,
    samples=sample_inputs.MLA_SAMPLES,
    benchmarks=sample_inputs.MLA_BENCHMARKS,
    traffic=sample_inputs.count_mla_bytes,
)


def mla_attention(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    value_size: int,
    scale: float,
    query_starts: Tensor | None = None,
    cache_scale: Tensor | float | None = None,
    layer: int | None = None,
) -> Tensor:
    cache_scale = convert_scale(cache_scale, cache)
    return _mla_attention(
        q, cache, block_table, seq_lens, value_size, scale, query_starts, cache_scale, layer
    )


mla_attention.__doc__ = fake.mla_attention.__doc__
