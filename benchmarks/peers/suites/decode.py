"""Decode attention over a paged cache."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from hotloop.measure.timing import compute_set_count
from installation import build_flashinfer, run_build_jobs
from suites.case import (
    BF16,
    DEVICE,
    FP8,
    HEAD_DIM,
    KV_HEAD_COUNT,
    PAGE_SIZE,
    TOKEN_NUMEL,
    Case,
    Implementations,
    create_random_bf16,
)
from suites.roofline import read_tensor

DECODE_SHAPES = ((1, 512), (1, 16384), (64, 1024), (256, 1024))


def get_decode_jit_specs() -> list[Any]:
    from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module as gen_fa2
    from flashinfer.jit.xqa import gen_xqa_module

    specs = []
    for kv_dtype in (BF16, FP8):
        shape = torch.int32, HEAD_DIM, HEAD_DIM
        specs.append(gen_fa2("fa2", BF16, kv_dtype, BF16, *shape, 0, False, False, False))
        specs += [
            gen_xqa_module(BF16, kv_dtype, PAGE_SIZE, HEAD_DIM, group_size, False, BF16)
            for group_size in (2, 4)
        ]
    return specs


def build_decode_kernels() -> None:
    run_build_jobs(*(functools.partial(build_flashinfer, spec) for spec in get_decode_jit_specs()))


def create_decode_cases() -> Iterator[Case]:
    """q [batch, q heads, dim] bf16; k_cache[i], v_cache[i] [pages, 16, heads, dim] with scale 1;
    block_table [batch, context / 16] and seq_lens int32. A call returns the output, like q."""
    for dtype, (batch_size, context_length) in itertools.product((BF16, FP8), DECODE_SHAPES):
        traffic_bytes = 2 * batch_size * context_length * TOKEN_NUMEL * dtype.itemsize
        set_count = compute_set_count(traffic_bytes)
        page_count = batch_size * context_length // PAGE_SIZE
        kv = create_random_bf16(set_count, 2, page_count, PAGE_SIZE, KV_HEAD_COUNT, HEAD_DIM)
        kv = kv.to(dtype)
        for q_head_count in (16, 32):
            dtype_name = "bf16" if dtype == BF16 else "fp8"
            case = Case(
                id={
                    "kv": dtype_name,
                    "q_heads": q_head_count,
                    "batch": batch_size,
                    "context": context_length,
                },
                bytes=traffic_bytes,
                sets=set_count,
                eager=(batch_size, context_length) == DECODE_SHAPES[0],
                q=create_random_bf16(batch_size, q_head_count, HEAD_DIM),
                kv=list(kv),
                k_cache=list(kv[:, 0]),
                v_cache=list(kv[:, 1]),
                block_table=torch.randperm(page_count, device=DEVICE).int().view(batch_size, -1),
                seq_lens=torch.full(
                    (batch_size,), context_length, dtype=torch.int32, device=DEVICE
                ),
                tolerance=0.02 if dtype == BF16 else 0.08,
            )
            case.error = functools.partial(compute_decode_error, case)
            yield case


def compute_decode_error(case: Case, out: torch.Tensor) -> float:
    """Return the last sequence's relative error against fp32 attention over the same cache."""
    k, v = (
        tensor[0].float()[case.block_table[-1].long()].flatten(0, 1)
        for tensor in (case.k_cache, case.v_cache)
    )
    q = case.q[-1].float().view(KV_HEAD_COUNT, -1, HEAD_DIM)
    weights = (torch.einsum("hgd,thd->hgt", q, k) * HEAD_DIM**-0.5).softmax(-1)
    expected = torch.einsum("hgt,thd->hgd", weights, v).flatten(0, 1)
    return ((out[-1].float() - expected).norm() / expected.norm()).item()


def get_decode_implementations(case: Case) -> Implementations:
    from flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper, xqa_batch_decode_with_kv_cache

    batch_size = case.id["batch"]
    q_head_count = case.id["q_heads"]
    context_length = case.id["context"]
    caches = list(zip(case.k_cache, case.v_cache, strict=True))
    out = torch.empty_like(case.q)
    fa2_workspace, xqa_workspace = torch.zeros(2, 256 << 20, dtype=torch.uint8, device=DEVICE)
    pages_per_sequence = context_length // PAGE_SIZE
    indptr = torch.arange(batch_size + 1, dtype=torch.int32, device=DEVICE) * pages_per_sequence
    page_table = indptr, case.block_table.flatten(), torch.full_like(case.seq_lens, PAGE_SIZE)

    @functools.cache
    def get_planned_wrapper(use_cuda_graph: bool) -> Any:  # planning is host work and is not timed
        buffers = [tensor.clone() for tensor in page_table] if use_cuda_graph else []
        wrapper = BatchDecodeWithPagedKVCacheWrapper(
            fa2_workspace, "NHD", use_cuda_graph, True, *buffers, backend="fa2"
        )
        dtypes = {"q_data_type": BF16, "kv_data_type": case.kv[0].dtype}
        wrapper.plan(*page_table, q_head_count, KV_HEAD_COUNT, HEAD_DIM, PAGE_SIZE, **dtypes)
        return wrapper

    return {
        "floor.read": lambda set_index: read_tensor(case.kv[set_index]),
        "flashinfer.tensor_core": lambda set_index: get_planned_wrapper(True).run(
            case.q, caches[set_index], out=out
        ),
        "flashinfer.tensor_core_exact_plan": lambda set_index: get_planned_wrapper(False).run(
            case.q, caches[set_index], out=out
        ),
        "flashinfer.xqa": lambda set_index: xqa_batch_decode_with_kv_cache(
            case.q,
            caches[set_index],
            xqa_workspace,
            case.block_table,
            case.seq_lens,
            context_length,
            HEAD_DIM**-0.5,
            out=out,
        ),
    }
