"""Match linear layers, norms and gated activations that are written with hotloop's unfused ops."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from hotloop import ops  # noqa: F401  (registers `torch.ops.hotloop`)
from hotloop.passes.nodes import get_arguments, is_call_to

hotloop_ops = torch.ops.hotloop


@dataclass(frozen=True)
class Projection:
    """The arguments of a `fused_linear` call to insert, except for its norm."""

    x: Node
    replaced_users: tuple[Node, ...]  # the users of `x` that the call replaces
    weights: tuple[Node, ...]
    biases: tuple[Node, ...]
    out_dtype: torch.dtype | None = None
    gated: bool = False
    residual: Node | None = None


@dataclass(frozen=True)
class Norm:
    x: Node
    weight: Node
    eps: float


class OpPatternMatcher:
    """Each method describes the layer whose output is `node`, or returns None."""

    def match_projection(self, node: Node) -> Projection | None:
        if not is_call_to(node, hotloop_ops.linear.default):
            return None
        x, weight, bias, out_dtype = get_arguments(node).values()
        biases = () if bias is None else (bias,)
        return Projection(x, (node,), (weight,), biases, out_dtype)

    def match_norm(self, node: Node) -> Norm | None:
        if not is_call_to(node, hotloop_ops.rms_norm.default):
            return None
        return Norm(**get_arguments(node))

    def match_gated_silu(self, node: Node) -> tuple[Node, ...] | None:
        """Return the gate and up inputs, or one node with both, if they have no other user."""
        if not is_call_to(node, hotloop_ops.silu_and_mul.default):
            return None
        gate_up = get_arguments(node)["x"]
        return (gate_up,) if len(gate_up.users) == 1 else None
