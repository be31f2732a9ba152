"""Mixtures of experts."""

from hotloop.ops.experts.combine import combine_experts
from hotloop.ops.experts.linear import expert_linear
from hotloop.ops.experts.routing import route_experts

__all__ = ["combine_experts", "expert_linear", "route_experts"]
