"""Time KV page transfers to and from the host, and how much they slow a memory-bound kernel.

python -m benchmarks.kv_transfer [--pages 32 512]
"""

import argparse
import statistics
from collections.abc import Callable

import torch

from hotloop import ops
from hotloop.cache import HostTier, KVPool
from hotloop.measure.timing import measure_wall_us
from hotloop.ops.attention.sample_inputs import create_paged_inputs

LAYER_COUNT, PAGE_SIZE, HEAD_COUNT, HEAD_SIZE = 28, 16, 8, 128
PAGE_BYTES = 2 * PAGE_SIZE * LAYER_COUNT * HEAD_COUNT * HEAD_SIZE * torch.bfloat16.itemsize
KERNEL_REPEAT_COUNT = 24
BARRIER_CYCLES = 15_000_000
Launcher = Callable[[], object]


def create_transfers(page_count: int) -> dict[str, Launcher]:
    """Return the ways to transfer `page_count` scattered pages, each direction's memcpy first."""
    pool = KVPool(
        LAYER_COUNT, 2 * page_count, PAGE_SIZE, HEAD_COUNT, HEAD_SIZE, torch.bfloat16, "cuda"
    )
    tier = HostTier(pool, page_count)
    keys = range(page_count)
    pages = torch.randperm(2 * page_count)[:page_count].tolist()
    shape = 2, page_count, PAGE_SIZE, LAYER_COUNT, HEAD_COUNT, HEAD_SIZE
    host_buffer = torch.empty(shape, dtype=pool.dtype, pin_memory=True)
    device_buffer = torch.empty_like(host_buffer, device="cuda")
    k_pages, v_pages = host_buffer
    first_slots = torch.tensor(pages, device="cuda") * PAGE_SIZE
    page_indices = torch.randperm(page_count, device="cuda")
    args = pool.k, pool.v, first_slots, k_pages, v_pages, page_indices
    return {
        "memcpy to host": lambda: host_buffer.copy_(device_buffer, non_blocking=True),
        "gather_pages": lambda: ops.gather_pages(*args),
        "HostTier.offload": lambda: tier.offload(keys, pages),
        "memcpy from host": lambda: device_buffer.copy_(host_buffer, non_blocking=True),
        "scatter_pages": lambda: ops.scatter_pages(*args),
        "HostTier.restore": lambda: tier.restore(keys, pages),
    }


def measure_slowdown(transfer: Launcher, transfer_us: float, kernel: Launcher) -> float:
    """Return the relative slowdown of `kernel` while `transfer` repeats on another stream."""
    transfer_stream = torch.cuda.Stream(priority=-1)
    barrier_stream = torch.cuda.Stream()

    def measure_kernel_us(transfer_count: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with barrier_stream:  # delays both streams until all their work is queued
            torch.cuda._sleep(BARRIER_CYCLES)
        transfer_stream.wait_stream(barrier_stream)
        with transfer_stream:
            for _ in range(transfer_count):
                transfer()
        torch.cuda.current_stream().wait_stream(barrier_stream)
        start.record()
        for _ in range(KERNEL_REPEAT_COUNT):
            kernel()
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end) * 1000

    baseline_us = min(measure_kernel_us(0) for _ in range(2))
    transfer_count = int(1.2 * baseline_us / transfer_us) + 1
    return statistics.median(measure_kernel_us(transfer_count) for _ in range(3)) / baseline_us - 1


def create_memory_bound_kernels() -> dict[str, Launcher]:
    """Each moves 1 GiB. The sum's grid is exactly one wave, so any other program delays it."""
    data = torch.randn(1 << 28, device="cuda")
    args = create_paged_inputs(
        data.device, 256, seq_lens=(1024,), heads=(16, HEAD_COUNT), head_size=HEAD_SIZE
    )
    return {
        "attention": lambda: ops.paged_attention(*args),
        "a negation": data[: 1 << 27].neg_,
        "a sum": data.sum,
    }


def measure_transfer_us(transfer: Launcher) -> float:
    transfer()  # warm-up
    return statistics.median(measure_wall_us(lambda _: transfer(), 1) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pages", type=int, nargs="+", default=[32, 512])
    options = parser.parse_args()
    kernels = create_memory_bound_kernels()
    for page_count in options.pages:
        for name, transfer in create_transfers(page_count).items():
            transfer_us = measure_transfer_us(transfer)
            if name.startswith("memcpy"):
                memcpy_us = transfer_us
            gigabytes_per_second = page_count * PAGE_BYTES / transfer_us / 1e3
            slowdowns = ", ".join(
                f"{kernel_name} by {measure_slowdown(transfer, transfer_us, kernel):5.1%}"
                for kernel_name, kernel in kernels.items()
            )
            print(
                f"{page_count:4} pages  {name:17} {transfer_us:8.0f} us "
                f"{gigabytes_per_second:5.1f} GB/s {memcpy_us / transfer_us:4.0%} of memcpy, "
                f"slows {slowdowns}",
                flush=True,
            )


if __name__ == "__main__":
    main()
