"""Compile the kernels that some code needs in parallel, by running it without launching them."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor

from hotloop.compat.torch_internals import tree_leaves, tree_map_only
from hotloop.compat.triton_internals import load_kernel
from hotloop.ops.launch import Launch, LaunchCommand, get_device_properties
from hotloop.ops.plan import make_meta_tensor

# Inside `precompile_kernels()`: the layouts of the calls whose kernels have been submitted.
PRECOMPILED_LAYOUTS: ContextVar[set[Hashable] | None] = ContextVar(
    "hotloop_precompiled_layouts", default=None
)
_MAX_THREADS = 16


class _CompileExecutor(ThreadPoolExecutor):
    """Also loads each kernel, since that can run a C compiler."""

    def submit(self, compile_kernel: Callable[[], Any], /) -> Future[Any]:  # type: ignore[override]
        def compile_and_load() -> Any:
            kernel = compile_kernel()
            load_kernel(kernel)
            return kernel

        return super().submit(compile_and_load)


@contextlib.contextmanager
def precompile_kernels(device: torch.device) -> Iterator[None]:
    """Within this block, a CUDA op on this thread may return zeros and write nothing.

    Its kernels compile on other threads, and are ready when the block ends. A kernel that does not
    compile raises its error at the first real call.
    """
    executor = _CompileExecutor(
        max_workers=min(len(os.sched_getaffinity(0)), _MAX_THREADS),
        thread_name_prefix="hotloop-compile",
        initializer=torch.cuda.set_device,
        initargs=(device,),
    )
    token = PRECOMPILED_LAYOUTS.set(set())
    try:
        with (
            torch.cuda.device(device),
            executor,
            triton.AsyncCompileMode(executor, ignore_errors=True),
        ):
            yield
    finally:
        PRECOMPILED_LAYOUTS.reset(token)


def precompile_call(
    fake: Callable[..., Any],
    launch: Callable[..., Iterable[LaunchCommand]],
    args: tuple[Any, ...],
    layout: Hashable,
    precompiled_layouts: set[Hashable],
) -> Any:
    """Submit the kernels of a call that has no plan. Return zeros, which are valid indices."""
    out = fake(*args)
    if layout not in precompiled_layouts:
        precompiled_layouts.add(layout)
        gpu = get_device_properties(torch.device("cuda", torch.cuda.current_device()))
        meta_args, meta_out = tree_map_only(Tensor, make_meta_tensor, (args, out))
        for command in launch(gpu, meta_out, *meta_args):
            if isinstance(command, Launch) and all(command.grid):
                command.kernel.warmup(grid=command.grid, **command.get_keywords(gpu))
    for tensor in tree_leaves(out):
        if tensor is not None:
            tensor.zero_()
    return out
