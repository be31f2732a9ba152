"""The parts of tests that run in a new process, with Triton's compiler and not its interpreter."""

import contextlib
from collections import defaultdict
from unittest import mock

import torch
import triton
from torch._dynamo.testing import CompileCounter
from triton.backends.nvidia.compiler import CUDABackend

from compile_tests.compare import assert_matches
from compile_tests.offline import GPUS, compile_launch, compile_op, get_launches
from compile_tests.op_arguments import (
    OpModule,
    clone_arguments,
    compute_eager_results,
    create_arguments,
    get_mutated_arguments,
    get_tensors,
)
from hotloop.ops.registry import REGISTRY

CPU = torch.device("cpu")


class FrontEndAccepted(Exception):
    """Triton's front end has accepted a kernel."""


@contextlib.contextmanager
def convert_errors(name, sample, capability, args):
    """Turn errors into picklable ones. Only e4m3 on sm_80 may be rejected."""
    try:
        yield
    except Exception as error:
        has_e4m3 = any(tensor.dtype == torch.float8_e4m3fn for tensor in get_tensors(args))
        if not (capability < 89 and has_e4m3 and "compute capability 8.9" in str(error)):
            raise AssertionError(f"{name}, {sample}, sm_{capability}: {error!r}") from error


def compile_fully(name, capability):
    """Compile the first sample that the GPU supports."""
    op = REGISTRY[name]
    for sample in op.samples:
        args = create_arguments(op, CPU, sample)
        with convert_errors(name, sample, capability, args):
            return [kernel.name for kernel in compile_op(op, args, GPUS[capability])]
    raise AssertionError(f"{name} has no sample that runs on sm_{capability}")


def compile_to_triton_ir(name, sample, capability):
    op, gpu = REGISTRY[name], GPUS[capability]
    args = create_arguments(op, CPU, sample)
    with (
        mock.patch.object(CUDABackend, "make_ttir", side_effect=FrontEndAccepted),
        convert_errors(name, sample, capability, args),
    ):
        for step in get_launches(op, args, gpu):
            with contextlib.suppress(FrontEndAccepted):
                compile_launch(step, gpu)


def find_compiling_batch_sizes(name, batch_sizes):
    """For each kernel, the batch sizes that would compile it again, taken in the order given."""
    op, gpu = REGISTRY[name], GPUS[90]
    seen, batch_sizes_by_kernel = set(), defaultdict(set)

    def record_compilation(kernel, key, *_):
        if (kernel.__name__, key) not in seen:
            seen.add((kernel.__name__, key))
            batch_sizes_by_kernel[kernel.__name__].add(rows)

    with mock.patch.object(triton.JITFunction, "_do_compile", record_compilation):
        for rows in batch_sizes:
            for step in get_launches(op, create_arguments(op, CPU, rows=rows), gpu):
                compile_launch(step, gpu)
    return {kernel: sorted(sizes) for kernel, sizes in batch_sizes_by_kernel.items()}


def count_graphs_of_first_call(name, device):
    """Call the op for the first time, with every size symbolic. Return the number of graphs."""
    op, counter = REGISTRY[name], CompileCounter()
    args = create_arguments(op, device)
    before = clone_arguments(args)
    torch.compiler.reset()
    compiled = torch.compile(OpModule(name, args), fullgraph=True, dynamic=True, backend=counter)
    try:
        out = compiled(*get_tensors(args))
    except Exception as error:  # Dynamo's errors cannot be pickled
        raise AssertionError(str(error)) from error
    assert_matches(
        get_tensors((out, get_mutated_arguments(op, args))),
        compute_eager_results(op, before),
        exact=True,
    )
    return counter.frame_count
