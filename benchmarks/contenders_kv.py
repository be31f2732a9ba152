"""hotloop's implementations for the KV suites of `peers/bench_kernels.py --extra FILE`."""

from collections.abc import Callable
from typing import Any

import torch

from hotloop import ops

Implementations = dict[str, Callable[[int], Any]]


def kv_write(case: Any) -> Implementations:
    def write_kv(set_index: int) -> None:
        ops.write_kv(
            case.k[set_index],
            case.v[set_index],
            case.k_cache,
            case.v_cache,
            case.slots[set_index],
            case.k_scale,
            case.v_scale,
        )

    return {"hotloop": write_kv}


def relayout(case: Any) -> Implementations:
    first_slots = [page_ids * case.page for page_ids in case.page_ids]
    kv_staging = [staging.unbind() for staging in case.staging]

    def gather_pages(set_index: int) -> torch.Tensor:
        ops.gather_pages(case.k, case.v, first_slots[set_index], *kv_staging[set_index])
        return case.staging[set_index]

    return {"hotloop": gather_pages}


def _create_host_transfer(case: Any, copy_pages: Callable[..., None]) -> Implementations:
    args = case.k, case.v, case.page_ids[0] * case.page, *case.host, case.host_page_ids.cuda()

    def run_transfer(set_index: int) -> torch.Tensor:
        copy_pages(*args)
        return case.host_page_ids

    return {"hotloop": run_transfer}


def offload(case: Any) -> Implementations:
    return _create_host_transfer(case, ops.gather_pages)


def reload(case: Any) -> Implementations:
    return _create_host_transfer(case, ops.scatter_pages)
