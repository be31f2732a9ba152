"""Times one benchmark case of an op, and of its reference, in each call mode."""

import itertools
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hotloop import ops
from hotloop.measure.roofline import (
    collect_tensors,
    compute_bandwidth_bound_us,
    compute_traffic_bytes,
)
from hotloop.measure.timing import Call, compute_set_count, measure_graph_us, measure_wall_us
from hotloop.ops.registry import Op


class CallMode(NamedTuple):
    entry_point: str
    use_cuda_graph: bool = False  # time a CUDA graph of the calls instead of a Python loop


CALL_MODES = {
    "replayed": CallMode("wrapper", use_cuda_graph=True),
    "wrapper": CallMode("wrapper"),
    "torch.ops": CallMode("torch.ops"),
    "compiled": CallMode("compiled"),
    "reference": CallMode("reference"),
    "compiled-reference": CallMode("compiled-reference"),
    "replayed-compiled-reference": CallMode("compiled-reference", use_cuda_graph=True),
}

_MAX_INPUT_BYTES = 1 << 30  # each input set has its own KV cache, even if a call reads little of it
_LOOP_DURATION_US = 10_000
_LOOP_COUNT = 5

InputSets = list[tuple[Any, ...]]


def get_available_modes(device: torch.device) -> list[str]:
    is_cuda = device.type == "cuda"
    return [name for name, mode in CALL_MODES.items() if is_cuda or not mode.use_cuda_graph]


@torch.no_grad()
def measure_case(
    op: Op, case: Mapping[str, Any], device: torch.device, mode_names: Sequence[str]
) -> dict[str, float | None]:
    """Return the bytes moved, then the bandwidth bound ("floor") and each mode's microseconds.

    A reference that synchronizes with the host cannot be captured, so its replayed time is None.
    """
    torch.compiler.reset()  # each case recompiles, which would reach Dynamo's recompile limit
    input_sets = _create_input_sets(op, case, device)
    row: dict[str, float | None] = {
        "bytes": compute_traffic_bytes(op, input_sets[0]),
        "floor": compute_bandwidth_bound_us(op, input_sets[0], device),
    }
    for name in mode_names:
        mode = CALL_MODES[name]
        function = _get_entry_point(op, mode.entry_point)
        row[name] = _measure_function(function, input_sets, mode.use_cuda_graph)
    return row


def _create_input_sets(op: Op, case: Mapping[str, Any], device: torch.device) -> InputSets:
    torch.manual_seed(0)
    first_set = op.fill_defaults(op.inputs(device, **case))
    allocated_bytes = sum(tensor.nbytes for tensor in collect_tensors(first_set))
    set_count = min(
        compute_set_count(compute_traffic_bytes(op, first_set)),
        _MAX_INPUT_BYTES // max(allocated_bytes, 1),
    )
    return [first_set, *(op.fill_defaults(op.inputs(device, **case)) for _ in range(set_count - 1))]


def _get_entry_point(op: Op, name: str) -> Callable[..., Any]:
    wrapper = getattr(ops, op.name)
    if name == "compiled":
        return torch.compile(wrapper, fullgraph=True, dynamic=False)
    if name == "compiled-reference":
        return torch.compile(op.reference, dynamic=False)
    return {"wrapper": wrapper, "torch.ops": op.overload, "reference": op.reference}[name]


def _measure_function(
    function: Callable[..., Any], input_sets: InputSets, use_cuda_graph: bool
) -> float | None:
    def call(set_index: int) -> Any:
        return function(*input_sets[set_index])

    set_count = len(input_sets)
    for set_index in range(set_count):  # a reference with data-dependent shapes may recompile
        call(set_index)
    if not use_cuda_graph:
        return _measure_loop_us(call, set_count)
    if _has_host_synchronization(call):
        return None
    return statistics.median(measure_graph_us(call, set_count))


def _measure_loop_us(call: Call, set_count: int) -> float:
    """Return the median of several loops. Each continues the previous loop's cycle of sets."""
    call_count = max(1, int(_LOOP_DURATION_US / measure_wall_us(call, 1)))
    call_indices = itertools.count(1)
    return statistics.median(
        measure_wall_us(lambda _: call(next(call_indices) % set_count), call_count)
        for _ in range(_LOOP_COUNT)
    )


def _has_host_synchronization(call: Call) -> bool:
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        call(0)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False
