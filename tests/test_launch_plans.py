"""Launch plans: the addresses that they pass, and the layouts that they distinguish."""

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hotloop import ops
from hotloop.compat import torch_internals
from hotloop.ops import launch_cache
from hotloop.ops.launch import Call, DeviceProperties, Launch, get_device_properties
from hotloop.ops.plan import Plan
from hotloop.ops.tuning import enable_autotuning

GPU = DeviceProperties(90, 132, 227 << 10)


class RecordingKernel:
    """A fake Triton kernel of two parameters, which records its launches."""

    arg_names = ("a", "b")
    params = tuple(SimpleNamespace(name=name, default=None) for name in arg_names)

    def __init__(self):
        self.launches = []

    def warmup(self, **keywords):
        return SimpleNamespace(function=1, packed_metadata=(), run=self.run)

    def run(self, x, y, z, stream, function, metadata, _launch, _enter, _exit, a, b):
        self.launches.append(((x, y, z), stream, a, b))


def test_addresses_follow_the_arguments():
    kernel = RecordingKernel()

    def launch(gpu, out, x, ys):
        first_workspace, second_workspace = x.new_empty(100), x.new_empty(3)
        yield Launch(kernel, (2,), x[1:], (out, 5, (None, ys[1].view(torch.uint8)[3:])))
        yield Launch(kernel, (0, 4), x, x)
        yield Launch(kernel, (1, 3), first_workspace, second_workspace)

    def create_arguments():
        return torch.zeros(9)[1:], [torch.zeros(2), torch.zeros(4)]

    plan = Plan(launch, GPU, torch.device("cpu"), torch.empty(7), create_arguments())
    x, ys = create_arguments()
    out = plan.run([x, *ys], 77)
    first, (grid, _, first_workspace, second_workspace) = kernel.launches
    nested = out.data_ptr(), 5, (None, ys[1].data_ptr() + 3)
    assert first == ((2, 1, 1), 77, x.data_ptr() + 4, nested)
    assert (
        grid == (1, 3, 1)
        and second_workspace - first_workspace >= 400
        and first_workspace % 16 == second_workspace % 16 == 0
    )


def test_a_kernel_outlives_tritons_cache_and_its_plan():
    """Triton unloads a collected kernel, whose handle a captured graph may still hold."""

    class Compiled:
        function, packed_metadata, run = 1, (), print

    references = []

    class UncachedKernel(RecordingKernel):
        def warmup(self, **keywords):
            references.append(weakref.ref(compiled := Compiled()))
            return compiled

    def launch(gpu, out, x):
        yield Launch(UncachedKernel(), (1,), x, out)

    Plan(launch, GPU, torch.device("cpu"), torch.empty(1), [torch.empty(1)])
    gc.collect()
    assert references[0]() is not None


@pytest.mark.gpu
def test_threads_that_compile_one_specialization_all_get_a_loaded_kernel(device):
    thread_count, width = 4, 4243  # no other test compiles this width
    barrier = threading.Barrier(thread_count)
    inputs = [torch.randn(1 + index, 2 * width, device=device) for index in range(thread_count)]

    def call_together(x):
        barrier.wait()
        return ops.silu_and_mul(x)

    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(call_together, inputs))
    gc.collect()
    for x in inputs:
        expected = torch.nn.functional.silu(x[:, :width]) * x[:, width:]
        torch.testing.assert_close(ops.silu_and_mul(x), expected)


def test_fp_fusion_is_explicit():
    assert Launch(RecordingKernel(), (1,)).get_keywords(GPU)["enable_fp_fusion"] is True


def test_a_gpu_below_sm_80_is_rejected(monkeypatch):
    properties = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    with pytest.raises(RuntimeError, match=r"capability 8\.0 or newer, .*Tesla T4\) has 7\.5"):
        get_device_properties(torch.device("cuda", 63))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_calls_see_views_of_the_arguments(mode):
    def launch(gpu, out, x):
        workspace = x.new_empty(4)
        yield Call(torch.cat, [x[3:], x[:2]], out=workspace)
        yield Call(torch.Tensor.copy_, out.view(torch.int32), workspace.view(torch.int32))

    plan = Plan(launch, GPU, torch.device("cpu"), torch.empty(4), [torch.zeros(5)])
    x = torch.arange(9.0, requires_grad=True)[4:]
    with mode():
        out = plan.run([x], 0)
    assert out.tolist() == [7, 8, 4, 5] and not out.requires_grad


@pytest.fixture
def cache(monkeypatch):
    """A `LaunchCache` whose CUDA kernel takes CPU tensors, and returns the number of its plan."""
    numbers = itertools.count(1)

    def create_plan(self, args):
        number = next(numbers)
        return SimpleNamespace(device_index=0, run=lambda *_: number)

    monkeypatch.setattr(launch_cache.LaunchCache, "_create_plan", create_plan)
    monkeypatch.setattr(torch_internals, "get_current_device_index", lambda: 0)
    monkeypatch.setattr(torch_internals, "get_current_stream_handle", lambda _: 0)
    return launch_cache.LaunchCache(None, None, None, tuple, ())


def test_a_plan_serves_one_layout(cache):
    def create_calls():
        x, y = torch.zeros(4, 4), torch.zeros(4, 4)
        others = y.T, y.int(), y.view(2, 8), y.view(16), torch.zeros(17)[1:].view(4, 4), y[:3]
        lists = ([x], [x]), ([x, x], []), (x, [1, 2]), (x, [1, 3])
        return [(x, x), (x, None), (None, x), (x, x, 1), *lists, *((x, z) for z in others)]

    for _ in range(2):
        numbers = [cache.call_op(cache.run_cuda, args) for args in create_calls()]
        assert numbers == list(range(1, len(create_calls()) + 1))


class TensorSubclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "observer",
    [
        lambda: FlopCounterMode(display=False),
        lambda: torch.device("cpu"),
        lambda: torch.autograd.profiler.profile(use_kineto=False),
        enable_autotuning,
    ],
    ids=["dispatch mode", "function mode", "profiler", "tuning"],
)
def test_the_dispatcher_is_bypassed_only_if_nothing_observes_it(cache, observer):
    def dispatcher(*args):
        return "dispatched"

    x = torch.zeros(3)
    cache.run_cuda(x, [2])
    assert cache.call_op(dispatcher, (x, [2])) == 1
    with observer():
        assert cache.call_op(dispatcher, (x, [2])) == "dispatched"
    cache.run_cuda(subclass := x.as_subclass(TensorSubclass))
    assert cache.call_op(dispatcher, (subclass,)) == "dispatched"


def test_alternating_layouts_all_bypass_the_dispatcher(cache):
    small, large = torch.zeros(3), torch.zeros(5)
    assert [cache.run_cuda(x) for x in (small, large)] == [1, 2]
    assert [cache.call_op(None, (x,)) for x in (small, large, small)] == [1, 2, 1]


def test_a_cached_layout_on_a_cpu_does_not_disable_checks_of_others():
    x, weight = torch.randn(2, 8), torch.randn(4, 8)
    for _ in range(2):
        assert torch.equal(ops.linear(x, weight), torch.nn.functional.linear(x, weight))
    with pytest.raises(ValueError, match="weight must have shape"):
        ops.linear(x, weight.view(8, 4))
    with pytest.raises(TypeError, match="weight must have dtype"):
        ops.linear(x, weight.half())
    with pytest.raises(RuntimeError, match="argument 'bias'"):
        ops.linear(x, weight, {})


def test_no_tensor_is_in_a_reference_cycle():
    """Graph trees count a tensor that is alive after a capture as leaked."""

    def launch(gpu, out, x):
        yield Call(torch.cat, [x[1:], x[:1]], out=out)
        yield Launch(RecordingKernel(), (1,), x, (out, x))

    gc.disable()
    try:
        x, first = torch.zeros(4), torch.empty(4)
        plan = Plan(launch, GPU, torch.device("cpu"), first, [x])
        entry = launch_cache._LaunchCacheEntry(functools.partial(launch_cache._run_plan, plan), [x])
        references = [*map(weakref.ref, (x, first, plan.run([x], 0)))]
        del x, first
        assert entry and not any(reference() is not None for reference in references)
    finally:
        gc.enable()
