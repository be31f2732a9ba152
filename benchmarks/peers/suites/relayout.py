"""Gathering pages of every layer into one page-first buffer on the device."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from hotloop.measure.timing import compute_set_count
from installation import run_build_jobs
from suites.case import (
    BF16,
    DEVICE,
    HEAD_DIM,
    KV_HEAD_COUNT,
    LAYER_COUNT,
    TOKEN_NUMEL,
    Case,
    Implementations,
    create_random_bf16,
)
from suites.roofline import copy_tensor

PAGE_COUNTS = (1, 32, 512)

# SGLang exports its page-first relayout only together with the copy to the host.
RELAYOUT_BINDING = """
#include "%s"
namespace sglang {
using View = tvm::ffi::TensorView;
inline void relayout_only(View k, View v, View first_slots, View k_ptrs, View v_ptrs) {
  const uint32_t pages = k.size(0), page_size = k.size(1), layers = k.size(2);
  launch_hicache_relayout_kernel<%d, false>(
      {k.data_ptr(), v.data_ptr(), first_slots.data_ptr(), k_ptrs.data_ptr(), v_ptrs.data_ptr(),
       pages, layers, page_size},
      pages, layers, page_size, false, k.device());
}
}
"""


@functools.cache
def load_relayout_module() -> Any:
    from sglang.kernels.jit.utils import KERNEL_PATH, load_jit

    source = KERNEL_PATH / "csrc" / "relayout_only.cuh"
    source.write_text(
        RELAYOUT_BINDING % (KERNEL_PATH / "csrc/kvcacheio/relayout.cuh", 2 * TOKEN_NUMEL)
    )
    wrappers = [("run", "sglang::relayout_only")]
    return load_jit("relayout_only", cuda_files=[source.name], cuda_wrappers=wrappers)


def build_relayout_kernels() -> None:
    from sglang.kernels.ops.kvcache import hicache

    run_build_jobs(
        load_relayout_module,
        lambda: hicache._jit_page_unified_relayout(2 * TOKEN_NUMEL, is_mla=False),
    )


def create_pointer_table(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.tensor(
        [tensor.data_ptr() for tensor in tensors], dtype=torch.uint64, device=DEVICE
    )


def create_paged_cases(use_multiple_sets: bool) -> Iterator[Case]:
    for page_size, page_count in itertools.product((16, 64), PAGE_COUNTS):
        traffic_bytes = 4 * page_count * page_size * LAYER_COUNT * TOKEN_NUMEL
        set_count = compute_set_count(traffic_bytes) if use_multiple_sets else 1
        pool_page_count = 2 * set_count * page_count
        k, v = (
            [
                create_random_bf16(pool_page_count, page_size, TOKEN_NUMEL)
                for _ in range(LAYER_COUNT)
            ]
            for _ in "kv"
        )
        page_ids = [
            ids.clone()
            for ids in torch.randperm(pool_page_count, device=DEVICE).split(page_count)[:set_count]
        ]
        yield Case(
            id={"page": page_size, "pages": page_count},
            bytes=traffic_bytes,
            sets=set_count,
            page=page_size,
            k=k,
            v=v,
            k_ptrs=create_pointer_table(k),
            v_ptrs=create_pointer_table(v),
            page_ids=page_ids,
        )


def gather_pages_reference(case: Case, set_index: int, out: torch.Tensor) -> torch.Tensor:
    for layers, keys_or_values in zip((case.k, case.v), out, strict=True):
        torch.stack(
            [layer[case.page_ids[set_index]] for layer in layers], dim=2, out=keys_or_values
        )
    return out


def create_staging_buffer(case: Case) -> torch.Tensor:
    return torch.empty(
        2, case.id["pages"], case.page, LAYER_COUNT, TOKEN_NUMEL, dtype=BF16, device=DEVICE
    )


def create_relayout_cases() -> Iterator[Case]:
    """k, v: a [pool, page, heads * dim] bf16 tensor per layer (k_ptrs, v_ptrs: their addresses);
    page_ids[i]. A call fills staging[i] and returns it, or a view of it, shaped
    [2, pages, page, layers, heads * dim]."""
    for case in create_paged_cases(use_multiple_sets=True):
        case.bytes *= 2  # read and written
        case.eager = case.id["pages"] == 1
        case.staging = [create_staging_buffer(case) for _ in range(case.sets)]
        case.reset = case.staging[0].zero_
        case.error = lambda out, case=case: float(
            not torch.equal(out, gather_pages_reference(case, 0, create_staging_buffer(case)))
        )
        yield case


def get_relayout_implementations(case: Case) -> Implementations:
    from sglang.kernels.ops.kvcache import hicache

    first_slots = [page_ids * case.page for page_ids in case.page_ids]
    kv_staging = [buffer.unbind() for buffer in case.staging]
    unified = [
        buffer.view(-1, 1, LAYER_COUNT, 2, case.page, KV_HEAD_COUNT, HEAD_DIM)
        for buffer in case.staging
    ]
    unified_views = [buffer[:, 0].flatten(-2).permute(2, 0, 3, 1, 4) for buffer in unified]
    sources = [create_random_bf16(*buffer.shape) for buffer in case.staging]

    def run_page_first(set_index: int) -> torch.Tensor:
        load_relayout_module().run(
            *kv_staging[set_index], first_slots[set_index], case.k_ptrs, case.v_ptrs
        )
        return case.staging[set_index]

    def run_page_unified(set_index: int) -> torch.Tensor:
        hicache.relayout_page_unified_lf(
            case.k_ptrs, case.v_ptrs, case.page_ids[set_index], unified[set_index]
        )
        return unified_views[set_index]

    return {
        "floor.copy": lambda set_index: copy_tensor(case.staging[set_index], sources[set_index]),
        "sglang.page_first": run_page_first,
        "sglang.page_unified": run_page_unified,
        "torch.index_stack": lambda set_index: gather_pages_reference(
            case, set_index, case.staging[set_index]
        ),
    }
