"""Private APIs of torch. Dynamo and Inductor are imported on first use, which takes seconds."""

import ctypes
import traceback
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import profiler
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode as ProxyTorchDispatchMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.nn.modules import module as module_internals
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_OMP_PAUSE_SOFT = 1

# Unlike `torch.no_grad`, this also allows writes to inference tensors and to views that need grad.
disable_autograd = torch._C._AutoDispatchBelowADInplaceOrView
# `torch.autocast(enabled=False)` costs more than a small op.
disable_autocast = torch._C._DisableAutocast


def get_current_stream_handle(device_index: int) -> int:
    """Return `torch.cuda.current_stream(device_index).cuda_stream` without building a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def get_current_device_index() -> int:
    """Return `torch.cuda.current_device()` without its check that CUDA is initialized."""
    return torch._C._cuda_getDevice()


def is_dispatcher_observed() -> bool:
    """Whether a torch function mode, a dispatch mode or the profiler must see each op call."""
    return (
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or profiler._is_profiler_enabled
    )


def create_tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a C++ check that its arguments match `tensors`, which must be distinct objects.

    It compares types, sizes, strides, dtypes, devices and dispatch keys.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def get_mutated_arguments(op: OpOverload) -> dict[int, str]:
    """Return the positions and names of the arguments that `op` writes."""
    arguments = enumerate(op._schema.arguments)
    return {position: argument.name for position, argument in arguments if argument.is_write}


def get_view_base(tensor: FunctionalTensor) -> Tensor | None:
    """Return the tensor that autograd records as the base of a view. A dtype view has none."""
    return tensor._base


def get_producer_ops(
    tensor: Tensor | None, mode: ProxyTorchDispatchMode | None = None
) -> list[Any]:
    """Return the op that produced `tensor` in the graph being traced, then that of its input.

    The list is empty outside tracing. `mode` defaults to the active one.
    """
    mode = mode or get_proxy_mode()
    slot = None if mode is None or tensor is None else get_proxy_slot(tensor, mode.tracer, None)
    nodes = [] if slot is None else [slot.proxy.node, *slot.proxy.node.all_input_nodes[:1]]
    return [getattr(node.target, "overloadpacket", None) for node in nodes]


def get_graph_inputs() -> list[FunctionalTensor]:
    """Return the inputs of the graph that AOTAutograd is functionalizing.

    torch passes them to no hook, so they are read from the frame that calls the graph.
    """
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code.co_name == "functional_call" and "_aot_autograd" in code.co_filename:
            return [arg for arg in frame.f_locals["args"] if isinstance(arg, FunctionalTensor)]
    raise RuntimeError(
        "a hotloop op writes a view, but cannot check that the write is traced correctly: the"
        f" graph's inputs were not found in AOTAutograd's frames (torch {torch.__version__})."
        " Pass the op a whole tensor."
    )


def assert_on_device(condition: Tensor, message: str) -> None:
    """Assert a one-element tensor without synchronizing, so that a CUDA graph can capture it."""
    torch._assert_async(condition, message)


def clear_cublas_workspaces() -> None:
    """Release the cuBLAS workspaces that torch caches per handle and stream."""
    torch._C._cuda_clearCublasWorkspaces()


def create_unowned_alias(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """Return a tensor on `device` over the memory of `tensor`, without keeping that memory alive.

    With a pinned `tensor` and a CUDA `device`, kernels access the host memory directly.
    """
    device = device or tensor.device
    storage = tensor.untyped_storage()
    unowned_storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    alias = tensor.new_empty(0, device=device)
    return alias.set_(unowned_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def mark_static(tensor: Tensor) -> None:
    """Tell the compiler that neither the shape nor the address of `tensor` changes."""
    torch._dynamo.mark_static(tensor)
    torch._dynamo.mark_static_address(tensor)


def maybe_mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Trace `dim` of `tensor` as a symbolic size from the first compilation."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def trace_size_one_symbolically(enabled: bool) -> AbstractContextManager[object]:
    """Return a context in which Dynamo does not specialize a symbolic size on 0 or 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


def retry_after_concurrent_trace[**P, R](compiled: Callable[P, R]) -> Callable[P, R]:
    """Return `compiled`, made safe to call while another thread compiles.

    torch 2.11 records that FX is tracing in a process-wide flag, and raises at the entry of a
    compiled function in any thread while the flag is set.
    """
    from torch._dynamo.convert_frame import compile_lock

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return compiled(*args, **kwargs)
        except RuntimeError as error:
            if "using FX to symbolically trace" not in str(error):
                raise
        with compile_lock:
            return compiled(*args, **kwargs)

    return call


def use_inductor_cache_directory(directory: str) -> AbstractContextManager[object]:
    """Return a context in which Inductor caches compiled code in `directory`."""
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    return temporary_cache_dir(directory)


def initialize_fake_cuda_device_guard() -> None:
    """Call this before a short-lived thread compiles.

    Without a GPU, torch 2.11 makes the first thread that traces the owner of a device guard that
    all later traces use, and frees the guard when that thread exits.
    """
    torch._C._ensureCUDADeviceGuardSet()


def release_openmp_threads() -> None:
    """Stop the idle workers of the calling thread's OpenMP team."""
    if torch.backends.openmp.is_available():
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_forward_hooks() -> bool:
    return bool(
        module_internals._global_forward_pre_hooks or module_internals._global_forward_hooks
    )


def copy_module_tree[M: nn.Module](module: M, config: Any) -> M:
    """Copy `module` and its submodules, sharing their parameters and buffers.

    The copies are in evaluation mode and use `config`. They have no forward hooks, and run their
    class's `forward` without `torch.compile`.
    """
    attributes = vars(module).copy()
    attributes.pop("forward", None)
    attributes.pop("_compiled_call_impl", None)  # set by `nn.Module.compile`
    if "config" in attributes:
        attributes["config"] = config
    attributes["training"] = False
    attributes["_forward_pre_hooks"] = OrderedDict()
    attributes["_forward_hooks"] = OrderedDict()
    attributes["_modules"] = {
        name: None if child is None else copy_module_tree(child, config)
        for name, child in module._modules.items()
    }
    module_copy = object.__new__(type(module))
    vars(module_copy).update(attributes)
    return module_copy


def create_pluggable_allocator(allocate: Any, free: Any) -> Any:
    """Return a `torch.cuda.MemPool` allocator from two ctypes functions, which must outlive it.

    The public `CUDAPluggableAllocator` accepts only the path of a shared library.
    """
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, free)]
    return torch._C._cuda_customAllocator(*addresses)  # type: ignore[arg-type]
