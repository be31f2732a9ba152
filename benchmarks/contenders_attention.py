"""hotloop's implementation for the decode suite of `peers/bench_kernels.py --extra FILE`."""

from collections.abc import Callable
from typing import Any

from hotloop import ops


def decode(case: Any) -> dict[str, Callable[[int], Any]]:
    def run_attention(set_index: int) -> Any:
        return ops.paged_attention(
            case.q,
            case.k_cache[set_index],
            case.v_cache[set_index],
            case.block_table,
            case.seq_lens,
        )

    return {"hotloop": run_attention}
