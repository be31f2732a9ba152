"""Fuse RoPE with the preceding per-head norms and the following KV write."""

import operator
from collections import Counter
from typing import Any

from torch.fx import Graph, Node

from hotloop.compat.inductor_internals import AUTO_FUNCTIONALIZED
from hotloop.passes.nodes import (
    find_output,
    get_arguments,
    get_fake,
    insert_call,
    is_call_to,
    is_last_dim_contiguous,
    is_same_shape,
)
from hotloop.passes.op_patterns import OpPatternMatcher, hotloop_ops


def fuse_rope_writes(graph: Graph) -> Counter[str]:
    """Rewrite `graph`, and count the layers that were fused into `rope_write_kv` calls."""
    fused_counts: Counter[str] = Counter()
    matcher = OpPatternMatcher()
    for rope in graph.find_nodes(op="call_function", target=hotloop_ops.rope.default):
        q, k = find_output(rope, 0), find_output(rope, 1)
        write = None if k is None else _find_fusible_write(k)
        # The fused call replaces the write, so every user of `q` must come after it.
        if q is None or write is None or any(user <= write for user in q.users):
            continue
        kwargs: dict[str, Any] = dict(write.kwargs) | get_arguments(rope)
        for name in "q", "k":
            norm = matcher.match_norm(kwargs[name]) if len(kwargs[name].users) == 1 else None
            # The fused op has one `eps` for both norms.
            if norm is not None and kwargs.get("eps", norm.eps) == norm.eps:
                kwargs |= {"eps": norm.eps, name: norm.x, f"{name}_weight": norm.weight}
                fused_counts["rms_norm"] += 1
        kwargs = dict(q_weight=None, k_weight=None, eps=0.0) | kwargs
        fused = insert_call(write, AUTO_FUNCTIONALIZED, hotloop_ops.rope_write_kv.default, **kwargs)
        q.replace_all_uses_with(insert_call(write, operator.getitem, fused, 0))
        write.replace_all_uses_with(fused)
        graph.erase_node(write)
        fused_counts.update(rope=1, write_kv=1)
    graph.eliminate_dead_code()
    return fused_counts


def _find_fusible_write(k: Node) -> Node | None:
    """Return the `write_kv` that is the only user of `k`, if `rope_write_kv` accepts its `v`."""
    write = next(iter(k.users))
    if (
        len(k.users) > 1
        or not is_call_to(write, AUTO_FUNCTIONALIZED)
        or write.args[0] != hotloop_ops.write_kv.default
        or write.kwargs["k"] is not k
    ):
        return None
    v: Any = write.kwargs["v"]
    if v is k or not is_last_dim_contiguous(v):
        return None
    return write if is_same_shape(get_fake(v).shape, get_fake(k).shape) else None
