"""Per-layer compilation: all layers share a trace, so compile time is independent of depth."""

from collections.abc import Callable
from typing import Any

import torch

from hotloop.compat.torch_internals import retry_after_concurrent_trace


def compile_layer_call(**compile_options: Any) -> Callable[..., Any]:
    """Return `call(layer, *args, **kwargs)`, compiled by `torch.compile(**compile_options)`.

    Layers that differ only in their tensors reuse one trace. Create one `call` per model.
    """

    def call(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return layer(*args, **kwargs)

    # Dynamo stores graphs, and counts them against its recompile limit, per code object. With a
    # copy of the code object, each model has its own limit and its graphs are freed with it.
    call.__code__ = call.__code__.replace()
    return retry_after_concurrent_trace(torch.compile(call, **compile_options))
