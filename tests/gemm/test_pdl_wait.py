"""What the kernels access before their PDL wait, traced in Triton's interpreter."""

import dataclasses
import inspect
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from compile_tests.kernel_runner import INTERPRETER_GPU, run_kernels
from hotloop.ops.registry import REGISTRY

pytestmark = pytest.mark.skipif(
    not triton.knobs.runtime.interpret, reason="traces Triton's interpreter"
)

PDL_GPU = dataclasses.replace(INTERPRETER_GPU, capability=90)
SETTLED_ARGUMENTS = {"weight", "weights", "bias", "biases", "norm_weight"}
# Samples that together reach every kernel.
SAMPLE_NAMES = {
    "add_rms_norm": ["typical"],
    "combine_experts": ["typical"],
    "expert_linear": ["typical", "gemv", "gemv_static", "static_fp16", "one_expert"],
    "fused_linear": ["stacked_bias", "pipelined", "unaligned"],
    "head_linear": ["typical"],
    "int8_linear": ["fused", "gemv_fused_static"],
    "route_experts": ["typical"],
    "silu_and_mul": ["typical"],
}
CASES = [(name, sample) for name, samples in SAMPLE_NAMES.items() for sample in samples]


@dataclasses.dataclass
class Trace:
    has_waited: bool = True
    program_count: int = 0
    early_loads: list = dataclasses.field(default_factory=list)  # (addresses, is_volatile)


@pytest.fixture
def trace(monkeypatch):
    """Record the loads before each program's wait, and fail on a store or an exit before it."""
    trace = Trace()
    set_grid_index = InterpreterBuilder.set_grid_idx
    create_load = InterpreterBuilder.create_masked_load
    create_store = InterpreterBuilder.create_masked_store

    def start_program(builder, *program_ids):
        assert trace.has_waited, "a program exited without its PDL wait"
        trace.has_waited = False
        trace.program_count += 1
        set_grid_index(builder, *program_ids)

    def trace_load(builder, pointers, mask, *options):
        if not trace.has_waited:
            trace.early_loads.append((pointers.data[mask.data.astype(bool)], options[-1]))
        return create_load(builder, pointers, mask, *options)

    def check_store(*args):
        assert trace.has_waited, "a program stored before its PDL wait"
        return create_store(*args)

    def record_wait():
        trace.has_waited = True

    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", start_program)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", trace_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", check_store)
    monkeypatch.setattr(tl, "inline_asm_elementwise", lambda *args, **kwargs: None)  # prefetches
    for name, module in list(sys.modules.items()):
        if name.startswith("hotloop.ops."):
            if hasattr(module, "gdc_wait"):
                monkeypatch.setattr(module, "gdc_wait", record_wait)
            if hasattr(module, "gdc_launch_dependents"):
                monkeypatch.setattr(module, "gdc_launch_dependents", lambda: None)
    return trace


def find_argument_name(arguments, address):
    for name, argument in arguments.items():
        for tensor in filter(torch.is_tensor, tree_leaves(argument)):
            storage = tensor.untyped_storage()
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return name
    return "workspace"


@pytest.mark.parametrize("settled", [False, True], ids=["unsettled", "settled"])
@pytest.mark.parametrize(("name", "sample"), CASES)
def test_only_settled_arguments_are_loaded_before_the_wait(trace, device, name, sample, settled):
    op = REGISTRY[name]
    bound = inspect.signature(op.fake).bind(*op.inputs(device, **op.samples[sample]))
    bound.apply_defaults()
    arguments = bound.arguments
    allowed_names = set()
    if "settled" in arguments:
        arguments["settled"] = settled
        allowed_names = SETTLED_ARGUMENTS if settled else set()

    run_kernels(name, *arguments.values(), gpu=PDL_GPU)

    assert trace.program_count > 0 and trace.has_waited
    for addresses, is_volatile in trace.early_loads:
        if addresses.size:
            argument_name = find_argument_name(arguments, int(addresses.min()))
            is_speculative = is_volatile and argument_name == "ids"
            assert is_speculative or argument_name in allowed_names
