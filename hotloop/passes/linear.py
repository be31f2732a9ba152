"""Fuse each projection with the preceding norm, and the following activation or residual add."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from hotloop.fake_impls.layers import MAX_WEIGHTS
from hotloop.passes.nodes import (
    find_output,
    get_arguments,
    get_fake,
    insert_call,
    is_call_to,
    is_last_dim_contiguous,
    is_same_shape,
)
from hotloop.passes.op_patterns import OpPatternMatcher, Projection, hotloop_ops

aten = torch.ops.aten


def fuse_linears(graph: Graph, matcher: OpPatternMatcher, static_weights: bool) -> Counter[str]:
    """Rewrite `graph`, and count the layers that were fused into `fused_linear` calls."""
    _decompose_add_rms_norms(graph, matcher)
    projections = _find_projections(graph, matcher)
    fused_counts: Counter[str] = Counter()
    downstream_nodes = _find_downstream_nodes(graph, projections)
    # In reverse order, so that no node that a projection refers to has been replaced yet.
    for nodes in reversed(_group_projections(projections)):
        projection = _merge_projections([projections[node] for node in nodes])
        x = projection.x
        parameters = [*projection.weights, *projection.biases]
        norm = matcher.match_norm(x) if set(x.users) <= set(projection.replaced_users) else None
        if norm:
            x = norm.x
            parameters.append(norm.weight)
        prior_writes_finished = static_weights or x in downstream_nodes
        settled = prior_writes_finished and all(map(_is_read_only_input, parameters))
        fused = insert_call(
            nodes[0],
            hotloop_ops.fused_linear.default,
            x,
            list(projection.weights),
            list(projection.biases) or None,
            projection.out_dtype,
            norm.weight if norm else None,
            norm.eps if norm else 0.0,
            projection.gated,
            projection.residual,
            settled,
        )
        _replace_uses_with_slices(nodes, fused)
        fused_counts["linear"] += len(projection.weights)
        if norm:
            fused_counts["rms_norm"] += 1
        if projection.gated:
            fused_counts["silu_and_mul"] += 1
        if projection.residual is not None:
            fused_counts["residual"] += 1
    graph.eliminate_dead_code()
    return fused_counts


def _decompose_add_rms_norms(graph: Graph, matcher: OpPatternMatcher) -> None:
    """Split each `add_rms_norm` after a projection, so that the adjacent GEMMs can absorb it."""
    for node in graph.find_nodes(op="call_function", target=hotloop_ops.add_rms_norm.default):
        x, residual, weight, eps = get_arguments(node).values()
        if not any(matcher.match_projection(n) and len(n.users) == 1 for n in (x, residual)):
            continue
        add = insert_call(node, aten.add.Tensor, x, residual)
        if not get_fake(add).is_contiguous():
            continue
        norm = insert_call(node, hotloop_ops.rms_norm.default, add, weight, eps)
        for index, replacement in enumerate((norm, add)):
            if output := find_output(node, index):
                output.replace_all_uses_with(replacement)
    graph.eliminate_dead_code()


def _find_projections(graph: Graph, matcher: OpPatternMatcher) -> dict[Node, Projection]:
    """Return each projection with its epilogue, keyed by its output node, in graph order."""
    projections: dict[Node, Projection] = {}
    for node in graph.nodes:
        if projection := matcher.match_projection(node):
            projections[node] = projection
        elif inputs := matcher.match_gated_silu(node):
            keys = {_get_merge_key(projections.get(input_node)) for input_node in inputs}
            if len(keys) == 1 and None not in keys:
                merged = _merge_projections([projections.pop(input_node) for input_node in inputs])
                projections[node] = replace(merged, gated=True)
        elif is_call_to(node, aten.add.Tensor) and get_arguments(node)["alpha"] == 1:
            left, right = node.args[:2]
            for gemm_output, residual in (left, right), (right, left):
                if (
                    gemm_output in projections
                    and projections[gemm_output].residual is None
                    and _can_fuse_residual(node, gemm_output, residual)
                ):
                    projections[node] = replace(projections.pop(gemm_output), residual=residual)
                    break
    return projections


def _can_fuse_residual(add: Node, gemm_output: Node, residual: Node) -> bool:
    return (
        len(gemm_output.users) == 1
        and residual is not gemm_output
        and is_last_dim_contiguous(residual)
        and is_same_shape(get_fake(residual).shape, get_fake(gemm_output).shape)
        and get_fake(residual).dtype == get_fake(gemm_output).dtype
        and get_fake(add).is_contiguous()
    )


def _get_merge_key(projection: Projection | None) -> Hashable:
    """Projections with equal keys can share a call. One with an epilogue has the key None."""
    if projection is None or projection.gated or projection.residual is not None:
        return None
    return projection.x, len(projection.biases), projection.out_dtype


def _merge_projections(projections: Sequence[Projection]) -> Projection:
    return replace(
        projections[0],
        replaced_users=tuple(user for p in projections for user in p.replaced_users),
        weights=tuple(weight for p in projections for weight in p.weights),
        biases=tuple(bias for p in projections for bias in p.biases),
    )


def _group_projections(projections: dict[Node, Projection]) -> list[list[Node]]:
    """Group the projections that one call can compute, such as separate ones for Q, K and V."""
    groups: list[list[Node]] = []
    latest_groups: dict[Hashable, list[Node]] = {}
    for node, projection in projections.items():
        # The call is inserted at the group's first node, where only graph inputs surely exist.
        parameters = (*projection.weights, *projection.biases)
        is_movable = all(parameter.op == "placeholder" for parameter in parameters)
        key = _get_merge_key(projection) if is_movable else None
        if key is None or key not in latest_groups or len(latest_groups[key]) == MAX_WEIGHTS:
            latest_groups[key] = []
            groups.append(latest_groups[key])
        latest_groups[key].append(node)
    return groups


def _replace_uses_with_slices(nodes: Sequence[Node], fused: Node) -> None:
    """Replace each of `nodes` with its columns of `fused`, keeping its contiguous layout."""
    if len(nodes) == 1:
        nodes[0].replace_all_uses_with(fused)
        return
    start = 0
    for node in nodes:
        stop = start + get_fake(node).shape[-1]
        columns = insert_call(node, aten.slice.Tensor, fused, -1, start, stop)
        clone = insert_call(
            node, aten.clone.default, columns, memory_format=torch.contiguous_format
        )
        node.replace_all_uses_with(clone)
        start = stop


def _is_read_only_input(node: Node) -> bool:
    return node.op == "placeholder" and not any(
        is_call_to(user, aten.copy_.default) and user.args[0] is node for user in node.users
    )


def _find_downstream_nodes(graph: Graph, projections: Iterable[Node]) -> set[Node]:
    """Return `projections` and the nodes that depend on any of them.

    The first projection on any path lets no later kernel start until all work enqueued before the
    graph has finished. Later projections can therefore load read-only inputs before the PDL wait.
    """
    nodes = set(projections)
    for node in graph.nodes:
        if not nodes.isdisjoint(node.all_input_nodes):
            nodes.add(node)
    return nodes
