"""Match layers that are written in plain PyTorch, after Inductor's decomposition to ATen ops."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from hotloop.compat import inductor_internals
from hotloop.compat.inductor_internals import CallFunction, KeywordArg, PatternExpr
from hotloop.fake_impls.checks import FLOATS
from hotloop.fake_impls.layers import MAX_NORM_WIDTH
from hotloop.ops.gemm.heuristics import FEW_ROWS
from hotloop.passes.nodes import (
    get_arguments,
    get_fake,
    is_call_to,
    is_last_dim_contiguous,
    is_same_shape,
)
from hotloop.passes.op_patterns import Norm, OpPatternMatcher, Projection

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
_MUL = aten.mul.Tensor
_ADD = aten.add.Tensor


def _build_upcast(name: str, has_cast: bool, user_count: int = 1) -> PatternExpr:
    """Capture an input as `name`. An fp32 graph has no casts."""
    x = KeywordArg(name)
    return CallFunction(_CAST, x, torch.float32, _users=user_count) if has_cast else x


def _build_downcast(x: PatternExpr, has_cast: bool) -> PatternExpr:
    return CallFunction(_CAST, x, KeywordArg("dtype")) if has_cast else x


def _build_gemm_patterns() -> Iterator[PatternExpr]:
    x = KeywordArg("x")
    transposed_weight = KeywordArg("transposed_weight")
    yield CallFunction(aten.mm.default, x, transposed_weight)
    yield CallFunction(aten.addmm.default, KeywordArg("bias"), x, transposed_weight)
    # Inductor decomposes a GEMV like this under `coordinate_descent_tuning` ("max-autotune").
    elementwise_product = CallFunction(
        _MUL,
        CallFunction(aten.unsqueeze.default, _build_upcast("x", has_cast=True), 2),
        CallFunction(aten.unsqueeze.default, _build_upcast("transposed_weight", has_cast=True), 0),
    )
    reduction = CallFunction(aten.sum.dim_IntList, elementwise_product, [1])
    yield _build_downcast(reduction, has_cast=True)


def _build_norm_patterns() -> Iterator[PatternExpr]:
    for has_cast in True, False:
        x = _build_upcast("x", has_cast, user_count=2)
        for square in CallFunction(aten.pow.Tensor_Scalar, x, 2), CallFunction(_MUL, x, x):
            mean_square = CallFunction(aten.mean.dim, square, KeywordArg("dims"), True)
            variance = CallFunction(_ADD, mean_square, KeywordArg("eps"))
            inverse_rms = CallFunction(aten.rsqrt.default, variance)
            normalized = _build_downcast(CallFunction(_MUL, x, inverse_rms), has_cast)
            for operands in itertools.permutations((normalized, KeywordArg("weight"))):
                yield CallFunction(_MUL, *operands)


def _build_gated_silu_patterns() -> Iterator[PatternExpr]:
    for has_cast in True, False:
        gate = _build_upcast("gate", has_cast, user_count=2)
        exponential = CallFunction(aten.exp.default, CallFunction(aten.neg.default, gate))
        denominator = CallFunction(_ADD, exponential, 1)
        silu = _build_downcast(CallFunction(aten.div.Tensor, gate, denominator), has_cast)
        for operands in itertools.permutations((silu, KeywordArg("up"))):
            yield CallFunction(_MUL, *operands)


def _match_first_pattern(patterns: Sequence[PatternExpr], node: Node) -> dict[str, Any] | None:
    """Return the captures of the first pattern that ends at `node`."""
    for pattern in patterns:
        if match := inductor_internals.match_pattern(pattern, node):
            # A pattern ignores keyword arguments that it does not name, such as an add's `alpha`.
            has_kwargs = any(matched_node.kwargs for matched_node in match.nodes)
            return None if has_kwargs else match.kwargs
    return None


class AtenPatternMatcher(OpPatternMatcher):
    """Also matches `nn.Linear`, and RMSNorm and gated MLPs as in transformers and gpt-fast."""

    def __init__(self) -> None:
        self._gemm_patterns = list(_build_gemm_patterns())
        self._norm_patterns = list(_build_norm_patterns())
        self._gated_silu_patterns = list(_build_gated_silu_patterns())

    def match_projection(self, node: Node) -> Projection | None:
        # With more than two input dimensions, `linear` is a GEMM between two reshapes.
        gemm: Any = node.args[0] if is_call_to(node, aten.reshape.default) else node
        captures = _match_first_pattern(self._gemm_patterns, gemm)
        if captures is None:
            return super().match_projection(node)
        transpose = captures["transposed_weight"]
        if not is_call_to(transpose, aten.permute.default) or list(transpose.args[1]) != [1, 0]:
            return None
        weight = transpose.args[0]
        x = captures["x"]
        replaced_users = _find_gemm_users(x, gemm)
        if _is_between_reshapes(x, gemm):
            if node is gemm:
                return None  # the following reshape is the layer's output
            replaced_users = (x,)
            x = x.args[0]
        elif node is not gemm:
            return None
        biases = (captures["bias"],) if "bias" in captures else ()
        bias_shape = get_fake(weight).shape[:1]
        is_fusible = (
            all(_is_valid_operand(operand, node) for operand in (x, weight, *biases))
            and all(is_same_shape(get_fake(bias).shape, bias_shape) for bias in biases)
            and _should_replace_gemm(get_fake(captures["x"]))
        )
        return Projection(x, replaced_users, (weight,), biases) if is_fusible else None

    def match_norm(self, node: Node) -> Norm | None:
        captures = _match_first_pattern(self._norm_patterns, node)
        if captures is None:
            return super().match_norm(node)
        norm = Norm(captures["x"], captures["weight"], captures["eps"])
        if not all(_is_valid_operand(operand, node) for operand in (norm.x, norm.weight)):
            return None
        shape = get_fake(norm.x).shape
        is_fusible = (
            _computes_in_fp32(captures, norm.x)
            and isinstance(norm.eps, float)
            and list(captures["dims"] or ()) in ([-1], [len(shape) - 1])
            and is_same_shape(get_fake(norm.weight).shape, shape[-1:])
            and 0 < _get_traced_size(shape[-1]) <= MAX_NORM_WIDTH
        )
        return norm if is_fusible else None

    def match_gated_silu(self, node: Node) -> tuple[Node, ...] | None:
        captures = _match_first_pattern(self._gated_silu_patterns, node)
        if captures is None:
            return super().match_gated_silu(node)
        gate, up = captures["gate"], captures["up"]
        # The pattern uses `gate` once, in its upcast, or else in both `neg` and `div`.
        gate_user_count = 1 if "dtype" in captures else 2
        is_fusible = (
            is_last_dim_contiguous(up)
            and is_same_shape(get_fake(gate).shape, get_fake(up).shape)
            and _computes_in_fp32(captures, gate)
            and len(up.users) == 1
            and len(gate.users) == gate_user_count
        )
        if not is_fusible:
            return None
        gate_up = _find_chunked_input(gate, up)
        return (gate, up) if gate_up is None else (gate_up,)


def _is_valid_operand(operand: Any, output: Node) -> bool:
    return (
        is_last_dim_contiguous(operand)
        and get_fake(operand).dtype == get_fake(output).dtype
        and get_fake(operand).device == get_fake(output).device
    )


def _computes_in_fp32(captures: dict[str, Any], x: Node) -> bool:
    """Return whether the matched nodes compute in fp32, and round to the dtype of `x`."""
    return captures.get("dtype", torch.float32) == get_fake(x).dtype


def _find_gemm_users(x: Node, gemm: Node) -> tuple[Node, ...]:
    """Return the users of `x` that belong to `gemm`: the GEMM itself, or its initial upcast."""
    return tuple(user for user in x.users if user is gemm or is_call_to(user, _CAST))


def _is_between_reshapes(x: Node, gemm: Node) -> bool:
    """Return whether `x` flattens leading dimensions that the only user of `gemm` restores."""
    user = next(iter(gemm.users))
    if (
        len(gemm.users) > 1
        or not is_call_to(x, aten.reshape.default)
        or not is_call_to(user, aten.reshape.default)
    ):
        return False
    input_shape = get_fake(x.all_input_nodes[0]).shape
    output_shape = get_fake(user).shape
    restores_input_dims = is_same_shape(input_shape, (*output_shape[:-1], get_fake(x).shape[1]))
    return restores_input_dims and is_same_shape(output_shape[-1:], get_fake(gemm).shape[1:])


def _find_chunked_input(gate: Node, up: Node) -> Node | None:
    """Return the node that `chunk(2, -1)` split into `gate` and `up`, if it has no other user."""
    split: Any = gate.args[0] if is_call_to(gate, operator.getitem) else None
    if not is_call_to(split, aten.split.Tensor) or gate.args != (split, 0) or up.args != (split, 1):
        return None
    gate_up, _, dim = get_arguments(split).values()
    has_two_chunks = len(get_fake(split)) == len(split.users) == 2
    splits_last_dim = dim in (-1, get_fake(gate_up).dim() - 1)
    return gate_up if has_two_chunks and splits_last_dim and len(gate_up.users) == 1 else None


def _get_traced_size(size: int | torch.SymInt) -> float:
    """A data-dependent size is treated as exceeding every limit."""
    hint = inductor_internals.get_size_hint(size)
    return math.inf if hint is None else hint


def _should_replace_gemm(x: torch.Tensor) -> bool:
    """Return whether `fused_linear` is faster than Inductor's GEMM for the input `x` [M, K].

    On a CPU, the same row limit applies, so that the graph matches the GPU's.
    """
    m, k = map(_get_traced_size, x.shape)
    if m > FEW_ROWS or x.dtype not in FLOATS:
        return False
    if x.is_cuda:
        return x.itemsize == 2 and k % 16 == 0
    return x.is_cpu
