"""Grouped-query attention over paged K and V caches."""

from collections.abc import Iterator
from typing import Any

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
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None,
    scale: float | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    window: int | None,
    layer: int | None,
) -> AttentionArgs:
    k_cache, v_cache = get_layer_caches(k_cache, v_cache, layer)
    return AttentionArgs(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        seq_lens=seq_lens,
        query_starts=query_starts,
        scale=scale,
        k_scale=k_scale,
        v_scale=v_scale,
        window=window,
        value_size=q.shape[2],
    )


def compute_paged_attention(*args: Any) -> Tensor:
    return compute_reference_attention(_bind_arguments(*args))


def launch_paged_attention(gpu: DeviceProperties, out: Tensor, *args: Any) -> Iterator[Launch]:
    return launch_attention(gpu, out, _bind_arguments(*args))


_paged_attention = define(
    fake.paged_attention,
    reference=compute_paged_attention,
    launch=launch_paged_attention,
    inputs=sample_inputs.create_paged_inputs,
    samples=sample_inputs.PAGED_SAMPLES,
    benchmarks=sample_inputs.PAGED_BENCHMARKS,
    traffic=sample_inputs.count_paged_bytes,
)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    scale: float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    window: int | None = None,
    layer: int | None = None,
) -> Tensor:
    return _paged_attention(
        q,
        k_cache,
        v_cache,
        block_table,
        seq_lens,
        query_starts,
        scale,
        convert_scale(k_scale, k_cache),
        convert_scale(v_scale, k_cache),
        window,
        layer,
    )


paged_attention.__doc__ = fake.paged_attention.__doc__
