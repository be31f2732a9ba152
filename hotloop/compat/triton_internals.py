"""Undocumented APIs of Triton: loading and launching a compiled kernel."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

# Triton unloads a kernel's module when it is collected, and drops the kernel from its own cache
# when a second thread compiles the same specialization. Plans and captured CUDA graphs hold only
# the function handle, so every kernel that was loaded for them stays referenced here.
_LOADED_KERNELS: dict[int, Any] = {}
# Triton publishes a kernel's launcher before its function handle. Each kernel has its own lock,
# because loading can run a C compiler.
_LOAD_LOCKS: dict[int, threading.Lock] = {}


class LoadedKernel(NamedTuple):
    """Launch it with `launcher(*grid, stream, *leading_arguments, *kernel_arguments)`."""

    launcher: Callable[..., None]
    leading_arguments: tuple[Any, ...]


def load_kernel(compiled: Any) -> LoadedKernel:
    """Load the result of `JITFunction.warmup` on the current device, for the process's lifetime."""
    # During another thread's precompilation Triton returns a future in place of the kernel.
    kernel = compiled.result() if hasattr(compiled, "result") else compiled
    with _LOAD_LOCKS.setdefault(id(kernel), threading.Lock()):
        launcher = kernel.run  # loads the module, which sets `function`
        _LOADED_KERNELS[id(kernel)] = kernel
    launch_metadata = enter_hook = exit_hook = None
    return LoadedKernel(
        launcher, (kernel.function, kernel.packed_metadata, launch_metadata, enter_hook, exit_hook)
    )
