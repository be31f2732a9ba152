"""Timers. Each takes `call(set_index)`, which makes one call on one of `set_count` input sets.

Calls cycle through the sets, so that inputs are read from memory and not from the L2 cache.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[int], Any]

WORKING_SET_BYTES = 256 << 20  # five times an H100's L2 cache
MAX_SET_COUNT = 256

_SLOW_CALL_US = 1000
_MIN_CALLS_PER_GRAPH = 48  # unless the call is slow
_MIN_REPLAY_COUNT = 4
_MAX_REPLAY_COUNT = 16
_REPLAY_BUDGET_US = 50_000


def compute_set_count(bytes_per_set: int) -> int:
    """Return the number of input sets that together exceed the cache."""
    return min(MAX_SET_COUNT, math.ceil(WORKING_SET_BYTES / max(bytes_per_set, 1)))


def _synchronize_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def measure_wall_us(call: Call, call_count: int, set_count: int = 1) -> float:
    """Return the wall time per call of a Python loop, including the device's work."""
    _synchronize_device()
    start = time.perf_counter()
    for call_index in range(call_count):
        call(call_index % set_count)
    _synchronize_device()
    return (time.perf_counter() - start) * 1e6 / call_count


@functools.cache
def _get_timing_resources(device_index: int) -> tuple[torch.cuda.Stream, torch.Tensor]:
    """Return a stream for graph capture, and a buffer that flushes L2 when it is read."""
    stream = torch.cuda.Stream(device_index)
    return stream, torch.zeros(WORKING_SET_BYTES // 4, device=f"cuda:{device_index}")


def measure_graph_us(call: Call, set_count: int = 1) -> list[float]:
    """Return the device time per call, for each of several replays of a CUDA graph of many calls.

    L2 is flushed before each replay. `call` must already be compiled.
    """
    stream, flush_buffer = _get_timing_resources(torch.cuda.current_device())
    with torch.cuda.stream(stream):
        measure_wall_us(call, 1)  # cuBLAS allocates a workspace for each new stream
        if measure_wall_us(call, 1) > _SLOW_CALL_US:
            call_count = max(set_count, 2)
        else:
            call_count = set_count * math.ceil(_MIN_CALLS_PER_GRAPH / set_count)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for call_index in range(call_count):
                call(call_index % set_count)
        finally:
            graph.capture_end()
        times_us: list[float] = []
        while len(times_us) < _MIN_REPLAY_COUNT or (
            len(times_us) < _MAX_REPLAY_COUNT and sum(times_us) * call_count < _REPLAY_BUDGET_US
        ):
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            flush_buffer.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times_us.append(start.elapsed_time(end) * 1000 / call_count)
    return times_us[1:]  # the first replay includes the graph's upload
