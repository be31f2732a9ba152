"""A model's forward pass through Inductor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hotloop.compat.torch_internals import maybe_mark_dynamic, trace_size_one_symbolically
from hotloop.layer_compilation import compile_layer_call
from hotloop.models import Batch, CausalLM

Model = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class CompiledCausalLM:
    """The forward pass of a `CausalLM`, in the same two parts."""

    hidden_states: Callable[[Batch], Tensor]
    last_logits: Callable[[Tensor, Batch], Tensor]

    def __call__(self, batch: Batch) -> Tensor:
        return self.last_logits(self.hidden_states(batch), batch)


def configure_tracing(model: Model) -> AbstractContextManager[object]:
    """Return a context in which one trace of a `CausalLM` also covers a size of 1.

    Other models get a separate trace for that size, because Inductor would fail on `x[1:]`.
    """
    return trace_size_one_symbolically(isinstance(model, CausalLM))


def compile_model(model: Model, fuse: bool, options: dict[str, Any], dynamic: bool) -> Model:
    """Compile `model` for any number of tokens and sequences if `dynamic`, or else for one shape.

    A `CausalLM` is compiled per layer. Any other model is traced whole.
    """
    from hotloop import passes  # imports Inductor

    # No step writes the weights of a `CausalLM`.
    options = passes.options(fuse, static_weights=isinstance(model, CausalLM)) | options
    if isinstance(model, CausalLM):  # its ops are already in the order that overlaps best
        options |= dict(reorder_for_locality=False, reorder_for_peak_memory=False)
    call_compiled = compile_layer_call(fullgraph=True, dynamic=False, options=options)

    def mark_dynamic(*values: Any) -> None:
        for value in values:
            if dynamic and isinstance(value, Tensor):
                maybe_mark_dynamic(value, 0)

    def forward(batch: Batch) -> Tensor:
        mark_dynamic(*batch)
        return call_compiled(model, batch)

    if not isinstance(model, CausalLM):
        return forward

    def compute_hidden_states(batch: Batch) -> Tensor:
        mark_dynamic(*batch)
        hidden_states = model.embed(batch)
        for layer in model.layers:
            mark_dynamic(hidden_states)
            hidden_states = call_compiled(layer, hidden_states, batch)
        return hidden_states

    return CompiledCausalLM(compute_hidden_states, model.last_logits)
