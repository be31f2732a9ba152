"""DTensor rules that shard the KV and attention ops over heads. Importing registers them.

`register_sharding` would let DTensor redistribute a cache, and the op would then write to a
temporary copy. Here the cache determines the placements, and is never redistributed.
"""

import functools
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hotloop import ops  # noqa: F401  (fills the registry)
from hotloop.ops.registry import REGISTRY, Op

# For each op, the argument whose placements determine those of all others. An MLA cache has one
# head, so it is replicated.
_PRIMARY_ARGUMENTS = {
    "write_kv": "k_cache",
    "rope_write_kv": "k_cache",
    "paged_attention": "k_cache",
    "mla_attention": "q",
    "gather_pages": "k_layers",
    "scatter_pages": "k_layers",
}
# Ops write to these, or they are too large to copy.
_NON_REDISTRIBUTABLE_ARGUMENTS = (
    "k_cache",
    "v_cache",
    "cache",
    "k_layers",
    "v_layers",
    "k_pages",
    "v_pages",
    "saturated",
)
_RANK_TAG_PATTERN = re.compile(r":hotloop-rank-\d+")


def _get_head_placement(name: str, tensor: Tensor, arguments: dict[str, Any]) -> Placement:
    """Return the placement of argument `name` along a mesh dimension that shards the heads."""
    if name in ("q", "k", "v"):
        return Shard(1)
    if name in ("k_cache", "v_cache"):
        return Shard(tensor.dim() - 2)
    if name in ("k_pages", "v_pages"):
        return Shard(3)
    if name in ("k_layers", "v_layers"):
        return Shard(tensor.dim() - arguments["k_pages"].dim() + 3)
    if name in ("k_scale", "v_scale") and tensor.numel() > 1:
        return Shard(0)
    return Partial() if name == "saturated" else Replicate()


def _add_rank_to_compile_cache_key() -> None:
    """Keep ranks from loading each other's compiled graphs.

    A graph that redistributes contains its rank's slice offsets, but torch's cache key tells ranks
    apart only by device name, which they can share. Dynamo runs `_dispatch_op` while it traces, and
    so before the cache lookup.
    """
    user_tag = _RANK_TAG_PATTERN.sub("", torch.compiler.config.cache_key_tag)
    torch.compiler.config.cache_key_tag = f"{user_tag}:hotloop-rank-{dist.get_rank()}"


def _dispatch_op(
    op: Op, subclass: type, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
) -> Any:
    """Run `op` on this rank's shards. The other parameters are those of `__torch_dispatch__`."""
    arguments = inspect.signature(op.fake).bind(*args, **kwargs).arguments
    primary_name = _PRIMARY_ARGUMENTS[op.name]
    primary = arguments[primary_name]
    if isinstance(primary, list | tuple) and primary:
        primary = primary[0]
    if not isinstance(primary, DTensor):
        raise TypeError(f"{primary_name} must be a DTensor, because another argument is one")
    mesh = primary.device_mesh
    head_shard = _get_head_placement(primary_name, primary, arguments)
    if not set(primary.placements) <= {head_shard, Replicate()}:
        raise ValueError(
            f"{primary_name} must be replicated or sharded over its heads, as {head_shard!r}, "
            f"got {primary.placements}"
        )
    head_mesh_dims = [dim for dim in range(mesh.ndim) if primary.placements[dim] == head_shard]
    shard_count = math.prod(mesh.size(dim) for dim in head_mesh_dims)

    def expand_placement(head_placement: Placement) -> tuple[Placement, ...]:
        return tuple(
            head_placement if dim in head_mesh_dims else Replicate() for dim in range(mesh.ndim)
        )

    def get_local_value(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [get_local_value(name, element) for element in value]
        if not isinstance(value, DTensor):
            return value
        if value.device_mesh != mesh:
            raise ValueError(f"{name} must be on the device mesh of {primary_name}")
        head_placement = _get_head_placement(name, value, arguments)
        if isinstance(head_placement, Shard) and value.shape[head_placement.dim] % shard_count:
            raise ValueError(
                f"{name} has {value.shape[head_placement.dim]} heads, "
                f"which is not divisible by {shard_count} ranks"
            )
        expected = expand_placement(head_placement)
        if value.placements != expected:
            if name in _NON_REDISTRIBUTABLE_ARGUMENTS:
                raise ValueError(f"{name} must have placements {expected}, got {value.placements}")
            _add_rank_to_compile_cache_key()
            value = value.redistribute(mesh, expected)
        with torch.no_grad():  # otherwise `to_local` returns a view, not the local tensor itself
            return value.to_local()

    # The primary argument is validated first, so that an error in it is not attributed to another.
    names = sorted(arguments, key=lambda name: name != primary_name)
    output = function(**{name: get_local_value(name, arguments[name]) for name in names})
    return None if output is None else DTensor.from_local(output, mesh, expand_placement(Shard(1)))


def _register_rules() -> None:
    for name in _PRIMARY_ARGUMENTS:
        op = REGISTRY[name]
        rule = functools.partial(_dispatch_op, op)
        torch.library.register_torch_dispatch(op.overload, DTensor, rule)


_register_rules()
