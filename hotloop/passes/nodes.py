"""Inspect and insert nodes in a functional ATen graph, as Inductor's post-grad passes see it."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from hotloop.compat import inductor_internals


def get_fake(node: Node) -> Any:
    """Return the fake tensor, or the tuple of them, that describes the output of `node`."""
    return node.meta["val"]


def is_call_to(node: Any, target: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target == target


def get_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of an op's node by name, in schema order and including defaults."""
    defaults = inductor_internals.get_argument_defaults(node.target)
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def find_output(node: Node, index: int) -> Node | None:
    """Return the `getitem` node for output `index` of `node`, or None if that output is unused."""
    for user in node.users:
        if is_call_to(user, operator.getitem) and user.args[1] == index and user.users:
            return user
    return None


def is_same_shape(a: Any, b: Any) -> bool:
    """Return whether two shapes are equal for every input. This adds no guard."""
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def is_last_dim_contiguous(node: Any) -> bool:
    tensor = get_fake(node) if isinstance(node, Node) else None
    return (
        isinstance(tensor, Tensor)
        and tensor.dim() > 0
        and statically_known_true(tensor.stride(-1) == 1)
    )


def insert_call(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Insert a call in front of `before`, with the fake values that Inductor's lowering reads."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), get_fake)
    with (
        inductor_internals.get_fake_mode([get_fake(source) for source in node.all_input_nodes]),
        torch.no_grad(),
    ):
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    if target is not operator.getitem:
        inductor_internals.require_exact_input_strides(node, fake_args, fake_kwargs)
    return node
