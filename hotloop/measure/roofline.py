"""The bandwidth bound of a call: the bytes that it moves, at this machine's measured bandwidth."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.compat.torch_internals import tree_leaves
from hotloop.measure.timing import WORKING_SET_BYTES, measure_graph_us, measure_wall_us
from hotloop.ops.registry import Op


def collect_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def compute_traffic_bytes(op: Op, args: Sequence[Any]) -> int:
    """Return the minimum number of bytes that the call reads and writes."""
    if op.traffic is not None:
        return op.traffic(*args)
    return sum(tensor.nbytes for tensor in collect_tensors((args, op.fake(*args))))


@functools.cache
def measure_memory_bandwidth(device: torch.device) -> float:
    """Return the read bandwidth of the device's memory, in bytes per microsecond."""
    data = torch.ones(WORKING_SET_BYTES, dtype=torch.float32, device=device)
    if device.type == "cuda":
        return data.nbytes / min(measure_graph_us(lambda _: data.sum()))
    return data.nbytes / min(measure_wall_us(lambda _: data.sum(), 1) for _ in range(3))


@functools.cache
def measure_host_link_bandwidth(device: torch.device) -> float:
    """Return the faster direction's bandwidth between host and device, in bytes per microsecond."""
    host_data = torch.empty(WORKING_SET_BYTES, dtype=torch.uint8, pin_memory=True)
    device_data = torch.empty_like(host_data, device=device)
    copies = [lambda _: host_data.copy_(device_data), lambda _: device_data.copy_(host_data)]
    return host_data.nbytes / min(measure_wall_us(copy, 1) for copy in copies * 3)


def compute_bandwidth_bound_us(op: Op, args: Sequence[Any], device: torch.device) -> float:
    traffic_bytes = compute_traffic_bytes(op, args)
    if device.type == "cuda" and any(tensor.is_pinned() for tensor in collect_tensors(args)):
        # A copy reads and writes each byte, and only one of the two accesses crosses the link.
        return traffic_bytes / 2 / measure_host_link_bandwidth(device)
    return traffic_bytes / measure_memory_bandwidth(device)
