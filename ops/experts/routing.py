"""Top-k routing of tokens to experts."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import experts as fake
from hotloop.ops.experts import sample_inputs
from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.overlap import launch_dependents_and_wait
from hotloop.ops.registry import define


def _find_top_indices(values: Tensor, count: int) -> Tensor:
    """`topk` of each row, with ties broken by the lowest index."""
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def compute_route_experts(
    logits: Tensor,
    top_k: int,
    slots: Tensor | None,
    scale: float,
    renormalize: bool,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    keys = logits.masked_fill(logits.isnan(), -torch.inf)
    group_size = logits.shape[1] // groups
    group_max = keys.unflatten(1, (groups, group_size)).amax(2)
    group_ids = _find_top_indices(group_max, top_groups).sort(1).values
    offsets_in_group = torch.arange(group_size, device=logits.device)
    candidate_ids = (group_ids[:, :, None] * group_size + offsets_in_group).flatten(1)
    ids = candidate_ids.gather(1, _find_top_indices(keys.gather(1, candidate_ids), top_k))
    weights = logits.float().softmax(1).gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    weights = scale * weights
    if slots is not None:
        is_padding = slots[:, None] < 0
        weights = weights.masked_fill(is_padding, 0)
        ids = ids.masked_fill(is_padding, -1)
    return weights, ids.int()


@triton.jit
def _find_argmax(keys, mask, expert_ids):
    """Return the lowest id among the experts in `mask` that have the highest key."""
    max_key = tl.max(tl.where(mask, keys, -(2**31)))
    return tl.min(tl.where(mask & (keys == max_key), expert_ids, expert_ids.shape[0]))


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _route_experts_kernel(
    weights,
    ids,
    logits,
    logits_stride,
    slots,
    slots_stride,
    scale,
    EXPERT_COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    expert_ids = tl.arange(0, BLOCK_SIZE)
    is_candidate = expert_ids < EXPERT_COUNT
    launch_dependents_and_wait(PDL)
    is_valid = True if slots is None else tl.load(slots + token * slots_stride) >= 0
    x = tl.load(logits + token * logits_stride + expert_ids, is_candidate, -float("inf"))
    x = x.to(tl.float32)
    x_without_nan = tl.where(x == x, x, -float("inf"))
    # Order-preserving integer keys, with -0.0 equal to 0.0: a warp reduces them in one instruction.
    bits = x_without_nan.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    if TOP_GROUPS < GROUP_COUNT:
        GROUP_SIZE: tl.constexpr = EXPERT_COUNT // GROUP_COUNT
        group_ids = expert_ids // GROUP_SIZE
        is_excluded = is_candidate
        for _ in range(TOP_GROUPS):
            is_excluded &= group_ids != _find_argmax(keys, is_excluded, expert_ids) // GROUP_SIZE
        is_candidate &= ~is_excluded
    ranks = tl.full((BLOCK_SIZE,), TOP_K, tl.int32)  # `TOP_K` marks an unselected expert
    for rank in tl.static_range(TOP_K):
        selected_id = _find_argmax(keys, is_candidate & (ranks == TOP_K), expert_ids)
        ranks = tl.where(expert_ids == selected_id, rank, ranks)
    is_selected = ranks < TOP_K
    numerators = tl.exp(x - tl.max(x_without_nan))
    # Masked by a multiplication, so that a NaN logit propagates.
    denominator = tl.sum(numerators * is_selected if RENORMALIZE else numerators)
    tl.store(
        weights + token * TOP_K + ranks,
        tl.where(is_valid, numerators / denominator * scale, 0.0),
        is_selected,
    )
    tl.store(ids + token * TOP_K + ranks, tl.where(is_valid, expert_ids, -1), is_selected)


def launch_route_experts(
    gpu: DeviceProperties,
    outs: tuple[Tensor, Tensor],
    logits: Tensor,
    top_k: int,
    slots: Tensor | None,
    scale: float,
    renormalize: bool,
    groups: int,
    top_groups: int,
) -> Iterator[Launch]:
    weights, ids = outs
    token_count, expert_count = logits.shape
    yield Launch(
        _route_experts_kernel,
        (token_count,),
        weights=weights,
        ids=ids,
        logits=logits,
        logits_stride=logits.stride(0),
        slots=slots,
        slots_stride=None if slots is None else slots.stride(0),
        scale=float(scale),
        EXPERT_COUNT=expert_count,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        GROUP_COUNT=groups,
        TOP_GROUPS=top_groups,
        BLOCK_SIZE=max(triton.next_power_of_2(expert_count), 32),
        num_warps=1,
    )


route_experts = define(
    fake.route_experts,
    reference=compute_route_experts,
    launch=launch_route_experts,
    inputs=sample_inputs.create_route_experts_inputs,
    samples=sample_inputs.ROUTE_EXPERTS_SAMPLES,
    benchmarks=sample_inputs.ROUTE_EXPERTS_BENCHMARKS,
)
