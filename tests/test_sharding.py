"""The DTensor rules, in processes that communicate over the loopback interface."""

import functools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.utils._pytree import tree_map_only

import hotloop.sharding  # noqa: F401
from compile_tests.compare import assert_matches
from compile_tests.op_arguments import (
    clone_arguments,
    create_arguments,
    get_mutated_arguments,
    get_tensors,
    name_arguments,
)
from hotloop import ops
from hotloop.ops.registry import REGISTRY

CACHE_HEAD_DIMS = dict(k_cache=-2, v_cache=-2)
PAGE_COPY_HEAD_DIMS = dict(k_layers=-2, v_layers=-2, k_pages=3, v_pages=3)
FP8_VARIANT = dict(stored=torch.float8_e4m3fn, scales=(2,))
# An op, the variant of its inputs, and the dimension to shard by argument. Others are replicated.
WRITE_KV_CASE = "write_kv", FP8_VARIANT, dict(k=1, v=1, **CACHE_HEAD_DIMS)
ATTENTION_CASE = "paged_attention", FP8_VARIANT, dict(q=1, k_scale=0, **CACHE_HEAD_DIMS)
CASES = [
    WRITE_KV_CASE,
    ("write_kv", dict(form="pool", fused=True), dict(k=0, **CACHE_HEAD_DIMS)),
    ("write_kv", dict(form="latent", heads=1), dict(k=2)),
    ("rope_write_kv", FP8_VARIANT, dict(q=1, k=1, v=1, **CACHE_HEAD_DIMS)),
    ATTENTION_CASE,
    ("paged_attention", dict(pool=True), CACHE_HEAD_DIMS),
    ("mla_attention", {}, dict(q=1)),
    ("gather_pages", {}, PAGE_COPY_HEAD_DIMS),
    ("scatter_pages", dict(form="stacked"), PAGE_COPY_HEAD_DIMS),
]


def make_dtensor(tensor, mesh, shard_dim=None):
    """Shard over the mesh's last dimension without communication, as Gloo cannot send FP8."""
    placements = [Replicate()] * mesh.ndim
    if shard_dim is not None:
        placements[-1] = Shard(shard_dim % tensor.dim())
        tensor = tensor.chunk(mesh.size(-1), shard_dim)[mesh.get_coordinate()[-1]].contiguous()
    return DTensor.from_local(tensor.clone(), mesh, placements)


def distribute_arguments(op, args, mesh, shard_dims):
    distributed = {}
    for name, value in name_arguments(op, args).items():
        distribute = functools.partial(make_dtensor, mesh=mesh, shard_dim=shard_dims.get(name))
        distributed[name] = tree_map_only(torch.Tensor, distribute, value)
    return distributed


def check_case(name, variant, shard_dims, mesh, compiled=False):
    op = REGISTRY[name]
    args = create_arguments(op, torch.device(mesh.device_type), rows=4, **variant)
    actual_args = list(distribute_arguments(op, clone_arguments(args), mesh, shard_dims).values())
    function = getattr(ops, name)
    if compiled:
        function = torch.compile(function, fullgraph=True)
    output = function(*actual_args)
    assert_matches(None if output is None else output.full_tensor(), op.overload(*args))
    expected_args = list(distribute_arguments(op, args, mesh, shard_dims).values())
    actual = [tensor.to_local() for tensor in get_tensors(get_mutated_arguments(op, actual_args))]
    expected = [
        tensor.to_local() for tensor in get_tensors(get_mutated_arguments(op, expected_args))
    ]
    assert_matches(actual, expected, op.exact)


def check_invalid_placements(mesh):
    op = REGISTRY["write_kv"]

    def assert_rejected(error, message, shard_dims, heads=2, **overrides):
        args = create_arguments(op, torch.device("cpu"), heads=heads)
        kwargs = distribute_arguments(op, args, mesh, shard_dims) | overrides
        with pytest.raises(error, match=message):
            ops.write_kv(**kwargs)
        assert not kwargs["v_cache"].to_local().float().any()

    assert_rejected(ValueError, "k_cache must be replicated or sharded", dict(k_cache=0, v_cache=0))
    assert_rejected(ValueError, "v_cache must have placements", dict(k_cache=-2))
    assert_rejected(ValueError, "v_cache must have placements", dict(v_cache=-2))
    assert_rejected(TypeError, "k_cache must be a DTensor", {}, k_cache=torch.zeros(8, 16, 2, 32))
    counter = make_dtensor(torch.tensor(0), mesh)
    assert_rejected(ValueError, "saturated must have", CACHE_HEAD_DIMS, saturated=counter)
    uneven_cache = make_dtensor(torch.zeros(8, 16, 3, 32), mesh).redistribute(mesh, [Shard(2)])
    assert_rejected(ValueError, "k_cache has 3 heads", {}, heads=3, k_cache=uneven_cache)


def check_partial_counter(mesh):
    op = REGISTRY["write_kv"]
    device = torch.device(mesh.device_type)
    args = create_arguments(op, device, counted=True)
    name_arguments(op, args)["k_scale"].fill_(1e-3)
    counter = DTensor.from_local(torch.tensor(0, device=device), mesh, [Partial()])
    ops.write_kv(**distribute_arguments(op, args, mesh, CACHE_HEAD_DIMS) | dict(saturated=counter))
    ops.write_kv(*args)
    assert counter.full_tensor() == name_arguments(op, args)["saturated"] > 0


def check_warm_compile_cache(mesh):
    """Each rank slices its own heads from replicated `k` and `v`, whichever rank compiled first."""
    for compiling_rank in range(mesh.size()):
        torch.compiler.reset()
        if compiling_rank == mesh.get_rank():
            torch.compiler.config.cache_key_tag = "user"  # tracing must add the rank again
            check_case("write_kv", {}, CACHE_HEAD_DIMS, mesh, compiled=True)
            assert torch.compiler.config.cache_key_tag.startswith("user")
        dist.barrier()


def run_worker(rank, world_size, device_type, init_method):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method, timedelta(seconds=300), world_size, rank)
    ranks = list(range(world_size))
    mesh = DeviceMesh(device_type, ranks)
    for case in CASES:
        check_case(*case, mesh)
    for case in WRITE_KV_CASE, ATTENTION_CASE:
        check_case(*case, DeviceMesh(device_type, [ranks]))
        check_case(*case, mesh, compiled=True)
    check_partial_counter(mesh)
    if world_size > 1:
        check_warm_compile_cache(mesh)
        check_invalid_placements(mesh)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("world_size", "device_type"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)]
)
def test_sharded_ops_match_unsharded_ops(world_size, device_type, tmp_path):
    init_method = (tmp_path / "store").as_uri()
    torch.multiprocessing.spawn(run_worker, (world_size, device_type, init_method), world_size)
