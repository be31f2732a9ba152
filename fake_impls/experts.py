"""Contracts of a mixture of experts: routing, the experts' GEMMs, and their weighted sum."""

import torch
from torch import Tensor

from hotloop.fake_impls.checks import FLOATS, INDICES, check, check_dense_rows
from hotloop.fake_impls.int8 import check_contiguous, check_input_quantization
from hotloop.fake_impls.layers import check_residual, get_output_width

MAX_EXPERTS = 1024
MAX_TOP_K = 32


def route_experts(
    logits: Tensor,
    top_k: int,
    slots: Tensor | None = None,
    scale: float = 1.0,
    renormalize: bool = False,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Return the fp32 weights and int32 ids [T, top_k] of each token's top experts.

    Experts are ordered by `logits` [T, E], highest first, ties by lowest id, NaN as -inf. A weight
    is `scale` times the expert's softmax probability, over the selected experts if `renormalize`.
    Experts form `groups` contiguous groups, and only the `top_groups` with the highest maximum are
    candidates. A token whose entry in `slots` [T] is negative is padding: its ids are -1 and its
    weights 0.
    """
    check("logits", logits, ("T", "E"), FLOATS)
    check_dense_rows("logits", logits)
    token_count, expert_count = logits.shape
    check("slots", slots, (token_count,), INDICES, logits.device)
    if not 0 < expert_count <= MAX_EXPERTS:
        raise ValueError(f"logits must have 1 to {MAX_EXPERTS} experts, got {expert_count}")
    if groups < 1 or expert_count % groups:
        raise ValueError(f"groups must divide the {expert_count} experts, got {groups}")
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups must be from 1 to {groups}, got {top_groups}")
    candidate_count = expert_count // groups * top_groups
    if not 1 <= top_k <= MAX_TOP_K or top_k > candidate_count:
        raise ValueError(
            f"top_k must be from 1 to {MAX_TOP_K}, and at most the "
            f"{candidate_count} candidate experts, got {top_k}"
        )
    weights = logits.new_empty(token_count, top_k, dtype=torch.float32)
    return weights, logits.new_empty(token_count, top_k, dtype=torch.int32)


def expert_linear(
    x: Tensor,
    ids: Tensor,
    weight: Tensor,
    gated: bool = False,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    input_offset: Tensor | None = None,
    int_bias: Tensor | None = None,
    levels: float = 127.0,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    settled: bool = False,
) -> Tensor:
    """Return `y[t, j] = x[t, j] @ weight[ids[t, j]].T`, then `silu_and_mul` of it if `gated`.

    `weight` is [E, N, K] and `ids` [T, top_k]. `x` is [T, top_k, K], or [T, K] if a token's experts
    share their input. A negative id reads no weights and gives zeros; one of E or more fails as
    PyTorch's indexing does.

    With `weight_scale` [E, N], `weight` is int8 and each expert is an `int8_linear` with its own
    entry of `input_scale` [E], `input_offset` [E] and `int_bias` [E, N]. The last three arguments
    are those of `fused_linear`.
    """
    check("x", x, ("T", "K") if x.dim() < 3 else ("T", "top_k", "K"), FLOATS)
    check_dense_rows("x", x)
    top_k = x.shape[1] if x.dim() == 3 else "top_k"
    check_contiguous("ids", ids, (x.shape[0], top_k), INDICES, x.device)
    dtype = x.dtype if weight_scale is None else torch.int8
    check_contiguous("weight", weight, ("E", "N", x.shape[-1]), (dtype,), x.device)
    if not 0 < weight.shape[0] <= MAX_EXPERTS:
        raise ValueError(f"weight must have 1 to {MAX_EXPERTS} experts, got {weight.shape[0]}")
    check_contiguous("weight_scale", weight_scale, weight.shape[:2], (torch.float32,), x.device)
    check_contiguous("int_bias", int_bias, weight.shape[:2], (torch.int32,), x.device)
    check_contiguous("norm_weight", norm_weight, (x.shape[-1],), FLOATS, x.device)
    check_input_quantization(x, input_scale, input_offset, levels, weight.shape[0])
    if weight_scale is None and (input_scale is not None or int_bias is not None):
        raise ValueError("input_scale and int_bias need an int8 weight and its weight_scale")
    return x.new_empty(*ids.shape, get_output_width("weight", weight.shape[1], gated))


def combine_experts(y: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
    """Return `residual + sum(weights[:, j] * y[:, j])` for `y` [T, top_k, N], as [T, N].

    The sum is in fp32, in the order of j, and is rounded to `y.dtype` before `residual` is added.
    """
    check("y", y, ("T", "top_k", "N"), FLOATS)
    check_dense_rows("y", y)
    token_count, top_k, hidden_size = y.shape
    if top_k > MAX_TOP_K:
        raise ValueError(f"y must have at most {MAX_TOP_K} experts per token, got {top_k}")
    check_contiguous("weights", weights, (token_count, top_k), (torch.float32,), y.device)
    out = y.new_empty(token_count, hidden_size)
    check_residual(residual, out)
    return out
