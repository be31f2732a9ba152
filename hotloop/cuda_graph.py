"""CUDA graph capture that is safe while other threads use the device."""

import contextlib
import contextvars
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotloop.compat.torch_internals import clear_cublas_workspaces

_CU_STREAM_NON_BLOCKING = 1
_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1

# torch supports one capture per process at a time. Also hold this lock around a device-wide
# operation, such as `torch.cuda.synchronize`, which invalidates a capture in any thread.
CAPTURE_LOCK = threading.RLock()
_REDIRECTED_POOL: contextvars.ContextVar[Any] = contextvars.ContextVar("pool")


def capture_cuda_graph[T](
    run: Callable[[], T], stream: torch.cuda.Stream, pool: Any
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Capture `run` on `stream`, and return the graph and the result of `run`.

    `stream` should come from `get_capture_stream`. `pool` is the handle of the memory pool to
    share, or None for a new one. Unlike `torch.cuda.graph`, this does not synchronize the device.
    """
    with open_capture(stream, pool) as graph:
        return graph, run()


@contextlib.contextmanager
def open_capture(stream: torch.cuda.Stream, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """`capture_cuda_graph` as a context manager. The graph is complete when the block exits."""
    with CAPTURE_LOCK, torch.cuda.stream(stream):
        graph = torch.cuda.CUDAGraph()
        # The graph needs a cuBLAS workspace from its own memory pool, because other code may
        # release the cached workspace at any time.
        clear_cublas_workspaces()
        graph.capture_begin(_REDIRECTED_POOL.get(pool), capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()
            clear_cublas_workspaces()


@contextlib.contextmanager
def redirect_captures(pool: Any) -> Iterator[None]:
    """Make this thread's `open_capture` calls use the memory pool with the handle `pool`."""
    token = _REDIRECTED_POOL.set(pool)
    try:
        yield
    finally:
        _REDIRECTED_POOL.reset(token)


def get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream of `device` that is reserved for `capture_cuda_graph`."""
    return get_private_stream(device, "capture")


def get_private_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Return the stream of `device` that is reserved for `purpose`.

    `torch.cuda.Stream()` cycles through 32 pooled streams, so another thread may hold the same
    one. If either thread captured on it, the other's work would be recorded instead of run.
    """
    with torch.cuda.device(device):
        return _create_stream(torch.cuda.current_device(), purpose)


def ignore_captures_in_other_threads() -> None:
    """Let the calling thread wait for events and allocate while another thread captures.

    By default, a capture in `torch.cuda.graph`'s "global" mode makes those calls fail in every
    thread, and their failure invalidates the capture.
    """
    mode = ctypes.c_int(_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    _call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def release_cached_memory() -> None:
    """Call `torch.cuda.empty_cache` while no `capture_cuda_graph` is in progress."""
    with CAPTURE_LOCK:
        torch.cuda.empty_cache()


@functools.cache
def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _create_stream(device_index: int, purpose: str) -> torch.cuda.Stream:
    # Capturing on a blocking stream would make the default stream unusable in every thread.
    handle = ctypes.c_void_p()
    _call_driver("cuStreamCreate", ctypes.byref(handle), _CU_STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device_index)


def _call_driver(function_name: str, *args: Any) -> None:
    # A runtime API call makes the current device's primary context current in this thread.
    torch.cuda.mem_get_info()
    if status := getattr(load_driver(), function_name)(*args):
        raise RuntimeError(f"{function_name} failed with CUresult {status}")
