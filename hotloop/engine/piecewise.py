"""Piecewise capture: a CUDA graph for each stretch of a forward pass between attention calls."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from hotloop.compat.torch_internals import TorchDispatchMode, create_unowned_alias, tree_map_only

_ATTENTION_OPS = "hotloop::paged_attention", "hotloop::mla_attention"


class Graph(Protocol):
    def replay(self) -> None: ...


# Returns a context that captures one graph. All graphs share a memory pool.
OpenCapture = Callable[[], AbstractContextManager[Graph]]
Replay = Callable[[], object]


def capture_piecewise[T](run: Callable[[], T], open_capture: OpenCapture) -> tuple[list[Replay], T]:
    """Capture `run`, and return the calls that replay it, in order, with its result."""
    with contextlib.ExitStack() as current_capture:
        splitter = _AttentionSplitter(open_capture, current_capture)
        splitter.begin_graph()
        with splitter:
            result = run()
    return splitter.replays, result


class _AttentionSplitter(TorchDispatchMode):
    """At each attention op, ends the current graph, records an eager call, and begins another."""

    def __init__(self, open_capture: OpenCapture, current_capture: contextlib.ExitStack) -> None:
        super().__init__()
        self.replays: list[Replay] = []
        self._open_capture = open_capture
        self._current_capture = current_capture

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Run compiled code as it is. Its calls to custom ops still pass through this mode."""
        return True

    def begin_graph(self) -> None:
        graph = self._current_capture.enter_context(self._open_capture())
        self.replays.append(graph.replay)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.name() not in _ATTENTION_OPS:
            return op(*args, **kwargs)
        self._current_capture.close()
        # The graphs replay in capture order, so each argument's memory holds the same value at
        # this point of every replay. Owning it would keep later layers from reusing it.
        call_args, call_kwargs = tree_map_only(Tensor, create_unowned_alias, (args, kwargs))
        # The op must not run yet: a capture computes nothing, so its arguments are uninitialized.
        meta_args, meta_kwargs = tree_map_only(Tensor, _create_meta_tensor, (args, kwargs))
        meta_output = op(*meta_args, **meta_kwargs)

        def run_attention() -> None:
            output_alias.copy_(op(*call_args, **call_kwargs))

        self.replays.append(run_attention)
        self.begin_graph()
        output = torch.empty_like(meta_output, device=args[0].device)  # in the graphs' memory pool
        output_alias = create_unowned_alias(output)
        return output


def _create_meta_tensor(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
