"""Copying KV pages to pinned host memory and back."""

import functools
from collections.abc import Iterator

import torch

from hotloop.measure.timing import Call
from installation import run_build_jobs
from suites.case import BF16, DEVICE, LAYER_COUNT, TOKEN_NUMEL, Case, Implementations
from suites.relayout import (
    PAGE_COUNTS,
    create_paged_cases,
    create_pointer_table,
    create_staging_buffer,
    gather_pages_reference,
)


@functools.cache
def get_pinned_buffer() -> torch.Tensor:
    return torch.empty(
        2 * max(PAGE_COUNTS) * 64 * LAYER_COUNT * TOKEN_NUMEL, dtype=BF16, pin_memory=True
    )


def compute_slots(page_ids: torch.Tensor, page_size: int) -> torch.Tensor:
    offsets = torch.arange(page_size, device=page_ids.device)
    return (page_ids[:, None] * page_size + offsets).flatten()


def build_offload_kernels() -> None:
    from sglang.kernels.ops.kvcache import hicache

    run_build_jobs(
        lambda: hicache.can_use_write_back_jit_kernel(element_size=2 * TOKEN_NUMEL),
        lambda: hicache.can_use_hicache_jit_kernel(element_size=2 * TOKEN_NUMEL),
        get_pinned_buffer,
    )


def create_host_cases() -> Iterator[Case]:
    for case in create_paged_cases(use_multiple_sets=False):
        case.wall = True
        case.host = get_pinned_buffer()[: case.bytes // 2].view(
            2, -1, case.page, LAYER_COUNT, TOKEN_NUMEL
        )
        case.host_page_ids = torch.randperm(case.id["pages"])
        case.slots = compute_slots(case.page_ids[0], case.page)
        case.host_slots = compute_slots(case.host_page_ids, case.page)
        case.error = functools.partial(compute_host_error, case)
        yield case


def compute_host_error(case: Case, host_page_ids: torch.Tensor) -> float:
    host_pages = case.host.to(DEVICE)[:, host_page_ids.to(DEVICE)]
    expected = gather_pages_reference(case, 0, create_staging_buffer(case))
    return float(not torch.equal(host_pages, expected))


def create_offload_cases() -> Iterator[Case]:
    """The inputs of relayout, and a pinned `host` [2, pages, page, layers, -1]. A call copies the
    pages `page_ids[0]` to the host and returns the host page ids that it used. `host_page_ids` is a
    random permutation."""
    for case in create_host_cases():
        case.reset = lambda case=case: case.host.copy_(create_staging_buffer(case).zero_())
        yield case


def create_reload_cases() -> Iterator[Case]:
    """The reverse of offload: a call copies host pages into `page_ids[0]` of every layer."""
    for case in create_host_cases():
        case.host.copy_(create_staging_buffer(case).normal_())
        case.reset = lambda case=case: torch._foreach_zero_(case.k + case.v)
        yield case


def create_sglang_tma_call(case: Case, to_host: bool) -> Call:
    """Wrap SGLang's TMA kernel, which accesses the pinned memory directly."""
    from sglang.kernels.ops.kvcache import hicache

    device_args = case.k_ptrs, case.v_ptrs, case.slots
    host_args = (
        *(create_pointer_table(keys_or_values.unbind(2)) for keys_or_values in case.host),
        case.host_slots.to(DEVICE),
    )
    strides = [2 * TOKEN_NUMEL, 2 * TOKEN_NUMEL * LAYER_COUNT]
    src, dst = (device_args, host_args) if to_host else (host_args, device_args)
    src_stride, dst_stride = strides if to_host else strides[::-1]

    def run_transfer(set_index: int) -> torch.Tensor:
        hicache.transfer_hicache_all_layer(
            *dst,
            *src,
            kv_cache_src_stride_bytes=src_stride,
            kv_cache_dst_stride_bytes=dst_stride,
            element_size=2 * TOKEN_NUMEL,
            page_size=case.page,
        )
        return case.host_page_ids

    return run_transfer


def get_offload_implementations(case: Case) -> Implementations:
    from sglang.kernels.ops.kvcache import hicache

    staging = create_staging_buffer(case)
    sequential_page_ids = torch.arange(case.id["pages"])
    # SGLang stages 64 pages at a time.
    staging_chunk = [keys_or_values[:64].flatten(0, 1) for keys_or_values in staging]
    host = [keys_or_values.flatten(0, 1) for keys_or_values in case.host]

    def run_staged_transfer(set_index: int) -> torch.Tensor:
        hicache.transfer_hicache_all_layer_staged_lf_pf(
            case.k_ptrs,
            case.v_ptrs,
            case.slots,
            case.host_slots,
            *staging_chunk,
            *host,
            page_size=case.page,
        )
        return case.host_page_ids

    def run_torch_transfer(set_index: int) -> torch.Tensor:
        case.host.copy_(gather_pages_reference(case, 0, staging), non_blocking=True)
        return sequential_page_ids

    return {
        "floor.memcpy": lambda set_index: case.host.copy_(staging, non_blocking=True),
        "sglang.staged": run_staged_transfer,
        "sglang.tma_all_layers": create_sglang_tma_call(case, to_host=True),
        "torch.index_stack": run_torch_transfer,
    }


def get_reload_implementations(case: Case) -> Implementations:
    from sglang.kernels.ops.kvcache import hicache

    staging = create_staging_buffer(case)
    sequential_page_ids = torch.arange(case.id["pages"])
    host_k, host_v = (keys_or_values.flatten(0, 1).unbind(1) for keys_or_values in case.host)
    host_slots = case.host_slots.to(DEVICE)

    def run_per_layer_transfer(set_index: int) -> torch.Tensor:
        for k, v, k_source, v_source in zip(case.k, case.v, host_k, host_v, strict=True):
            hicache.transfer_hicache_one_layer(
                k, v, case.slots, k_source, v_source, host_slots, page_size=case.page
            )
        return case.host_page_ids

    def run_torch_transfer(set_index: int) -> torch.Tensor:
        for layers, keys_or_values in zip(
            (case.k, case.v), staging.copy_(case.host, non_blocking=True), strict=True
        ):
            for layer, pages in zip(layers, keys_or_values.unbind(2), strict=True):
                layer[case.page_ids[0]] = pages
        return sequential_page_ids

    return {
        "floor.memcpy": lambda set_index: staging.copy_(case.host, non_blocking=True),
        "sglang.tma_per_layer": run_per_layer_transfer,
        "sglang.tma_all_layers": create_sglang_tma_call(case, to_host=False),
        "torch.index_put": run_torch_transfer,
    }
