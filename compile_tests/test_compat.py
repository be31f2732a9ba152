"""The behavior of private torch and Triton APIs that the ops rely on."""

import inspect

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode
from triton.compiler import CompiledKernel

from hotloop import ops
from hotloop.compat import torch_internals
from hotloop.ops import view_mutation


def test_autograd_and_autocast_are_disabled():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.inference_mode():
        inference_tensor = torch.zeros(2, 2)
    with (
        torch.autocast("cpu"),
        torch_internals.disable_autograd(),
        torch_internals.disable_autocast(),
    ):
        product = x @ x
        inference_tensor.copy_(product)
    assert product.dtype == torch.float32 and not product.requires_grad


def test_observers_of_the_dispatcher_are_detected():
    assert not torch_internals.is_dispatcher_observed()
    profile = torch.autograd.profiler.profile(use_kineto=False)
    for observer in torch.device("cpu"), FlopCounterMode(display=False), profile:
        with observer:
            assert torch_internals.is_dispatcher_observed(), observer


def test_a_tensor_guard_compares_layouts_and_dispatch_keys():
    x = torch.zeros(4, 4)
    guard = torch_internals.create_tensor_guard([x])
    assert guard(torch.ones(4, 4))
    assert not any(map(guard, [x.T, x[:3], x.int(), x.to("meta"), x.neg()._neg_view()]))


def test_mutated_arguments_come_from_the_schema():
    mutated = torch_internals.get_mutated_arguments(torch.ops.hotloop.write_kv.default)
    assert mutated == {2: "k_cache", 3: "v_cache", 8: "saturated"}


def test_producers_come_from_the_graph_being_traced():
    producers = []

    def trace(x):
        producers.extend(torch_internals.get_producer_ops(x.clone().neg()))
        return x

    make_fx(trace)(torch.ones(1))
    assert producers == [torch.ops.aten.neg, torch.ops.aten.clone]


@pytest.mark.usefixtures("fresh_compiler")
def test_graph_inputs_are_found_during_functionalization(monkeypatch):
    shapes = set()

    def record_inputs():
        inputs = torch_internals.get_graph_inputs()
        shapes.add(frozenset(tuple(tensor.shape) for tensor in inputs))
        return inputs

    def write_view(k, pool, slots):
        ops.write_kv(k, None, pool[1], None, slots)

    monkeypatch.setattr(view_mutation, "get_graph_inputs", record_inputs)
    compiled = torch.compile(write_view, backend="aot_eager", fullgraph=True)
    compiled(torch.ones(1, 1, 8), torch.zeros(2, 4, 1, 8), torch.tensor([1]))
    assert shapes == {frozenset({(1, 1, 8), (2, 4, 1, 8), (1,)})}


def test_missing_graph_inputs_are_an_error():
    with pytest.raises(RuntimeError, match="inputs were not found"):
        torch_internals.get_graph_inputs()


def test_tritons_launcher_takes_the_arguments_that_plans_pass():
    source = "".join(inspect.getsource(CompiledKernel.__getitem__).split())
    expected = (
        "self.run(grid[0],grid[1],grid[2],stream,self.function,self.packed_metadata,"
        "launch_metadata,knobs.runtime.launch_enter_hook,knobs.runtime.launch_exit_hook,*args)"
    )
    assert expected in source


@pytest.mark.gpu
def test_the_current_device_and_stream_match_the_public_api(device):
    with torch.cuda.stream(torch.cuda.Stream(device)):
        expected = torch.cuda.current_stream().cuda_stream
        assert torch_internals.get_current_stream_handle(device.index) == expected
    assert torch_internals.get_current_device_index() == torch.cuda.current_device()
