"""Replay a decode step from a CUDA graph that is valid for one `generate` call.

No graph is replayed after its call, so none can refer to stale addresses or control flow if the
model changes. Capturing again takes about as long as one step without a graph.
"""

from collections import defaultdict
from collections.abc import Callable

import torch

from hotloop.cuda_graph import capture_cuda_graph, get_capture_stream

# The graphs of finished calls, by device. Each keeps its memory pool alive for reuse by a later
# capture, because a new pool per call would accumulate in PyTorch's caching allocator.
_UNUSED_GRAPHS: dict[torch.device, list[torch.cuda.CUDAGraph]] = defaultdict(list)


class GraphRunner[T]:
    """On a GPU, runs `step` eagerly once, then captures and replays it. On a CPU, calls `step`."""

    def __init__(self, step: Callable[[], T], device: torch.device) -> None:
        self._step = step
        self._device = device
        self._is_warmed_up = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self) -> T:
        """Return the result of one step. Each replay overwrites the previous replay's result."""
        if not self._is_warmed_up or self._device.type != "cuda":
            self._is_warmed_up = True
            return self._step()
        if self._graph is None:
            self._graph, self._result = self._capture_graph()
        self._graph.replay()
        return self._result

    def close(self) -> None:
        """Release the graph. A later `run` warms up and captures again."""
        if self._graph is not None:
            torch.cuda.current_stream(self._device).synchronize()
            del self._result
            _UNUSED_GRAPHS[self._device].append(self._graph)
        self._is_warmed_up = False
        self._graph = None

    def _capture_graph(self) -> tuple[torch.cuda.CUDAGraph, T]:
        try:
            unused_graph = _UNUSED_GRAPHS[self._device].pop()  # keeps the pool alive until return
        except IndexError:
            unused_graph = None
        pool = None if unused_graph is None else unused_graph.pool()
        return capture_cuda_graph(self._step, get_capture_stream(self._device), pool)
