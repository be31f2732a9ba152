"""Measure the shared memory of attention kernels without a GPU, and without generating code."""

from unittest import mock

import torch
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options

from compile_tests import offline
from hotloop.ops.registry import REGISTRY


class AllocationFinished(Exception):
    """Stops a compilation. Its arguments are shared memory bytes and tensor memory columns."""


def allocate_shared_memory(backend, module, metadata, options, capability):
    """Run the passes of `CUDABackend.make_llir` up to the allocation of shared memory."""
    ptx_version = get_ptx_version_from_options(options, capability)
    pass_manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(pass_manager)
    passes.convert.add_scf_to_cf(pass_manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(pass_manager, capability, ptx_version)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(pass_manager)
    pass_manager.run(module, "allocate_shared_memory")
    raise AllocationFinished(
        module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size")
    )


def measure_launch(launch, gpu):
    with mock.patch.object(CUDABackend, "make_llir", allocate_shared_memory):
        try:
            metadata = offline.compile_launch(launch, gpu).metadata  # from Triton's cache
            return metadata.shared, metadata.tmem_size
        except AllocationFinished as finished:
            return finished.args


def measure_op(capability, name, options):
    """Return the shared memory and tensor memory of the prefill kernel and the decode kernel."""
    op, gpu = REGISTRY[name], offline.GPUS[capability]
    args = op.inputs(torch.device("meta"), rows=8, query_counts=(5,), **options)
    prefill, decode, _ = offline.get_launches(op, args, gpu)
    return [measure_launch(prefill, gpu), measure_launch(decode, gpu)]
