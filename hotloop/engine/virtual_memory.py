"""Address ranges whose physical memory can be released while their addresses stay valid."""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hotloop.compat.torch_internals import create_pluggable_allocator
from hotloop.cuda_graph import CAPTURE_LOCK, load_driver, redirect_captures, release_cached_memory

_CU_MEM_ALLOCATION_TYPE_PINNED = 1
_CU_MEM_LOCATION_TYPE_DEVICE = 1
_CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3
_CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0
_CUDA_ERROR_OUT_OF_MEMORY = 2


class _CUmemLocation(ctypes.Structure):
    _fields_ = ("type", ctypes.c_int), ("id", ctypes.c_int)


class _CUmemAllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("requestedHandleTypes", ctypes.c_int),
        ("location", _CUmemLocation),
        ("win32HandleMetaData", ctypes.c_void_p),
        ("allocFlags", ctypes.c_ubyte * 8),
    )


class _CUmemAccessDesc(ctypes.Structure):
    _fields_ = ("location", _CUmemLocation), ("flags", ctypes.c_int)


_UINT64 = ctypes.c_uint64  # CUdeviceptr, size_t, CUmemGenericAllocationHandle and flags
_POINTER = ctypes.c_void_p
_ARGUMENT_TYPES: dict[str, list[Any]] = {
    "cuMemGetAllocationGranularity": [_POINTER, _POINTER, ctypes.c_int],
    "cuMemAddressReserve": [_POINTER, _UINT64, _UINT64, _UINT64, _UINT64],
    "cuMemAddressFree": [_UINT64, _UINT64],
    "cuMemCreate": [_POINTER, _UINT64, _POINTER, _UINT64],
    "cuMemRelease": [_UINT64],
    "cuMemMap": [_UINT64, _UINT64, _UINT64, _UINT64, _UINT64],
    "cuMemUnmap": [_UINT64, _UINT64],
    "cuMemSetAccess": [_UINT64, _UINT64, _POINTER, _UINT64],
}


class HostRange:
    """Anonymous host memory. The OS commits a page when it is written."""

    def __init__(self, byte_count: int) -> None:
        self._memory = mmap.mmap(-1, byte_count, flags=mmap.MAP_PRIVATE)

    def create_tensor(self) -> Tensor:
        """Return the range as a uint8 tensor, which keeps it alive."""
        return torch.frombuffer(self._memory, dtype=torch.uint8)

    def map_memory(self) -> None:
        """Do nothing: released pages read as zeros."""

    def release_memory(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)


class DeviceRange:
    """A range of the CUDA driver's virtual memory API, initially without physical memory.

    With `frees_address=False`, garbage collection releases the memory but not the addresses.
    """

    def __init__(self, byte_count: int, device_index: int, frees_address: bool = True) -> None:
        granularity = _get_granularity(device_index)
        self._byte_count = -(-byte_count // granularity) * granularity
        self._device_index = device_index
        address = _UINT64()
        _call_driver("cuMemAddressReserve", ctypes.byref(address), self._byte_count, 0, 0, 0)
        self.address = address.value
        self._mapping = contextlib.ExitStack()
        self._is_mapped = False
        cleanup = contextlib.ExitStack()
        if frees_address:
            cleanup.callback(_call_driver, "cuMemAddressFree", self.address, self._byte_count)
        cleanup.push(self._mapping)
        weakref.finalize(self, _run_cleanup, cleanup, os.getpid()).atexit = False

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dict(shape=(self._byte_count,), typestr="|u1", data=(self.address, False), version=2)

    def create_tensor(self) -> Tensor:
        """Return the mapped range as a uint8 tensor, which keeps it alive."""
        return torch.as_tensor(self, device=torch.device("cuda", self._device_index))

    def map_memory(self) -> None:
        """Map uninitialized memory, unless some is mapped. `MemoryError` changes nothing."""
        if self._is_mapped:
            return
        properties = _create_properties(self._device_index)
        access = _CUmemAccessDesc(properties.location, _CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        byte_count = self._byte_count
        handle = _UINT64()
        _call_driver("cuMemCreate", ctypes.byref(handle), byte_count, ctypes.byref(properties), 0)
        with contextlib.ExitStack() as rollback:
            rollback.callback(_call_driver, "cuMemRelease", handle.value)
            _call_driver("cuMemMap", self.address, byte_count, 0, handle.value, 0)
            rollback.callback(_call_driver, "cuMemUnmap", self.address, byte_count)
            _call_driver("cuMemSetAccess", self.address, byte_count, ctypes.byref(access), 1)
            self._mapping.push(rollback.pop_all())
        self._is_mapped = True

    def release_memory(self) -> None:
        """Return the memory to the driver. No queued work may still use it."""
        self._is_mapped = False
        self._mapping.close()


AddressRange = HostRange | DeviceRange


def create_range(byte_count: int, device: torch.device) -> AddressRange:
    return DeviceRange(byte_count, device.index) if device.type == "cuda" else HostRange(byte_count)


def map_range(address_range: AddressRange) -> None:
    """Map `address_range`, emptying torch's cache if the device has too little free memory."""
    try:
        address_range.map_memory()
    except MemoryError:
        release_cached_memory()
        address_range.map_memory()


class GraphMemoryPool:
    """A memory pool for CUDA graphs on the current device, whose segments are `ranges`."""

    def __init__(self) -> None:
        self.ranges: list[DeviceRange] = []
        self._pool = torch.cuda.MemPool(_get_segment_allocator())

    @contextlib.contextmanager
    def redirect_captures(self) -> Iterator[None]:
        """Make this thread's `open_capture` calls allocate from this pool."""
        with CAPTURE_LOCK, redirect_captures(self._pool.id):
            try:
                yield
            finally:
                self.ranges += _NEW_SEGMENTS
                _NEW_SEGMENTS.clear()

    def close(self) -> None:
        """Free the pool. Its graphs must have been destroyed."""
        with CAPTURE_LOCK:  # the destructor empties the pool's cache
            del self._pool
        self.ranges.clear()


_NEW_SEGMENTS: list[DeviceRange] = []  # guarded by CAPTURE_LOCK


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def _allocate_segment(byte_count: int, device_index: int, stream: int | None) -> int | None:
    """Called with the lock of torch's allocator held. None makes torch raise OutOfMemoryError."""
    try:
        # torch may record the address for longer than the range lives, so it must not be reused.
        segment = DeviceRange(byte_count, device_index, frees_address=False)
        segment.map_memory()
    except (MemoryError, RuntimeError):
        return None
    _NEW_SEGMENTS.append(segment)
    return segment.address


@functools.cache
def _get_segment_allocator() -> Any:
    # The ranges own the memory, so freeing is a no-op. It is a C function because torch may call
    # it from any thread, and after the interpreter has been finalized.
    return create_pluggable_allocator(_allocate_segment, ctypes.CDLL(None).getpid)


def _create_properties(device_index: int) -> _CUmemAllocationProp:
    location = _CUmemLocation(_CU_MEM_LOCATION_TYPE_DEVICE, device_index)
    return _CUmemAllocationProp(type=_CU_MEM_ALLOCATION_TYPE_PINNED, location=location)


@functools.cache
def _get_granularity(device_index: int) -> int:
    granularity = _UINT64()
    _call_driver(
        "cuMemGetAllocationGranularity",
        ctypes.byref(granularity),
        ctypes.byref(_create_properties(device_index)),
        _CU_MEM_ALLOC_GRANULARITY_MINIMUM,
    )
    return granularity.value


def _run_cleanup(cleanup: contextlib.ExitStack, pid: int) -> None:
    if os.getpid() == pid:  # a forked child cannot use CUDA
        cleanup.close()


def _call_driver(function_name: str, *args: Any) -> None:
    """Call a virtual memory function. These need no current context, so any thread may call."""
    function = getattr(load_driver(), function_name)
    function.argtypes = _ARGUMENT_TYPES[function_name]
    status = function(*args)
    if status == _CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{function_name} failed: the device has too little free memory")
    if status:
        raise RuntimeError(f"{function_name} failed with CUresult {status}")
