"""The engine's limits and graph options, validated once."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

import torch

from hotloop.cache import KVPool
from hotloop.engine.sampling_params import check_integer

GRAPH_MODES = "eager", "piecewise", "full", "full_decode_only"


@dataclass(frozen=True)
class GraphConfig:
    mode: str = "eager"  # one of `GRAPH_MODES`
    capture_sizes: tuple[int, ...] | None = None
    fuse: bool = True
    static_kernels: bool = False


@dataclass(frozen=True)
class EngineConfig:
    max_batch_size: int
    max_step_tokens: int
    max_model_len: int | None
    max_length: (
        int  # tokens of one sequence: the smaller of `max_model_len` and the pool's capacity
    )
    graphs: GraphConfig


def create_graph_config(
    device: torch.device,
    graph_mode: str,
    capture_sizes: Iterable[int] | None,
    fuse: bool,
    static_kernels: bool,
) -> GraphConfig:
    """Validate the graph options, and resolve `graph_mode="auto"`."""
    if graph_mode not in ("auto", *GRAPH_MODES):
        raise ValueError(f"graph_mode must be auto, {', '.join(GRAPH_MODES)}, not {graph_mode!r}")
    sizes = None
    if capture_sizes is not None:
        sizes = tuple(check_integer("capture_sizes", size, 1) for size in capture_sizes)
        if not sizes:
            raise ValueError("capture_sizes must not be empty")
    if static_kernels and graph_mode == "eager":
        raise ValueError('static_kernels needs a graph_mode other than "eager"')
    if graph_mode == "auto":
        graph_mode = "full" if device.type == "cuda" or static_kernels else "eager"
    return GraphConfig(graph_mode, sizes, fuse, static_kernels)


def resolve_max_step_tokens(
    max_step_tokens: int | None, max_batch_size: int, device: torch.device
) -> int:
    if max_step_tokens is None:
        return max(max_batch_size, 8192 if device.type == "cuda" else 1024)
    return check_integer("max_step_tokens", max_step_tokens, max_batch_size)


def check_memory_utilization(value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"gpu_memory_utilization must be a number or None, not {value!r}")
    if not 0 < float(value) <= 1:
        raise ValueError(f"gpu_memory_utilization must be in (0, 1], got {value}")


def create_engine_config(
    pool: KVPool,
    max_batch_size: int,
    max_model_len: int | None,
    max_step_tokens: int | None,
    graphs: GraphConfig,
) -> EngineConfig:
    """Validate the limits, and fill in those that depend on `pool`."""
    max_batch_size = check_integer("max_batch_size", max_batch_size, 1)
    max_length = pool.pages * pool.page_size
    if max_model_len is not None:
        max_length = min(max_length, check_integer("max_model_len", max_model_len, 1))
    max_step_tokens = resolve_max_step_tokens(max_step_tokens, max_batch_size, pool.device)
    max_step_tokens = min(max_step_tokens, max_batch_size * max_length)
    return EngineConfig(max_batch_size, max_step_tokens, max_model_len, max_length, graphs)
