"""The behavior of private torch APIs that the runtime relies on."""

import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from hotloop.compat import torch_internals


def count_traces(function, inputs):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(function, backend=record_graph, fullgraph=True, dynamic=False)
    for tensor in inputs:
        torch_internals.maybe_mark_dynamic(tensor, 0)
        compiled(tensor)
    return len(graphs)


def test_unowned_alias_shares_memory_without_owning_it():
    tensor = torch.arange(12.0).view(3, 4)
    alias = torch_internals.create_unowned_alias(tensor[1:, 1::2])
    alias += 100
    assert tensor[2].tolist() == [8, 109, 10, 111]
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(("enabled", "trace_count"), [(False, 2), (True, 1)])
def test_size_one_shares_the_dynamic_trace(enabled, trace_count):
    with torch_internals.trace_size_one_symbolically(enabled):
        assert count_traces(lambda x: x + 1, [torch.ones(n, 2) for n in (3, 5, 1)]) == trace_count


def test_static_tensor_is_not_traced_symbolically():
    inputs = [torch.ones(3), torch.ones(5)]
    for tensor in inputs:
        torch_internals.mark_static(tensor)
    shapes = []

    def record_shapes(graph, example_inputs):
        shapes.append(
            [node.meta["example_value"].shape for node in graph.graph.find_nodes(op="placeholder")]
        )
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=record_shapes, dynamic=True)
    for tensor in inputs:
        compiled(tensor)
    assert shapes == [[(3,)], [(5,)]]


def test_compiled_function_runs_while_another_thread_compiles():
    compiled = torch_internals.retry_after_concurrent_trace(
        torch.compile(lambda x: x + 1, backend="eager")
    )
    compiled(torch.ones(1))
    is_tracing = threading.Event()

    def trace_slowly(x):
        is_tracing.set()
        time.sleep(0.2)
        return x

    def compile_slowly(graph, example_inputs):
        make_fx(trace_slowly)(torch.ones(1))
        return graph

    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(
            torch.compile(lambda x: x * 2, backend=compile_slowly), torch.ones(1)
        )
        assert is_tracing.wait(60)
        assert compiled(torch.ones(1)) == other.result() == 2


def test_inductor_cache_directory_is_restored(tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    original = cache_dir()
    with torch_internals.use_inductor_cache_directory(os.fspath(tmp_path)):
        assert cache_dir() == os.fspath(tmp_path)
    assert cache_dir() == original


def test_ops_still_run_after_the_thread_helpers():
    torch_internals.initialize_fake_cuda_device_guard()
    torch_internals.release_openmp_threads()
    assert torch.ones(1 << 16).sum() == 1 << 16


@pytest.mark.gpu
def test_cublas_workspaces_are_released():
    matrix = torch.ones(64, 64, device="cuda")
    torch_internals.clear_cublas_workspaces()
    allocated_bytes = torch.cuda.memory_allocated()
    matrix @ matrix
    torch_internals.clear_cublas_workspaces()
    assert torch.cuda.memory_allocated() == allocated_bytes
