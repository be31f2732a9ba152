"""Triton's compiler on each op, without a GPU. It rejects much that the interpreter accepts."""

import pytest

from compile_tests import subprocess_checks
from compile_tests.offline import GPUS


@pytest.mark.parametrize("capability", GPUS, ids="sm_{}".format)
def test_compiles_to_machine_code(op, capability, run_in_subprocess):
    run_in_subprocess(subprocess_checks.compile_fully, op.name, capability)


def test_every_sample_compiles_to_triton_ir(op, sample, run_in_subprocess):
    for capability in 80, 90:
        run_in_subprocess(subprocess_checks.compile_to_triton_ir, op.name, sample, capability)


def test_batch_sizes_share_compilations(op, run_in_subprocess):
    """Size classes are fine if a warm-up at the powers of two compiles them all."""
    warm_up_sizes, other_sizes = [1, 2, 4, 8, 16, 32, 64], [3, 5, 7, 9, 12, 17, 24, 33, 48, 63]
    batch_sizes_by_kernel = run_in_subprocess(
        subprocess_checks.find_compiling_batch_sizes, op.name, warm_up_sizes + other_sizes
    )
    late_compilations = {
        kernel: sizes
        for kernel, sizes in batch_sizes_by_kernel.items()
        if set(sizes) - set(warm_up_sizes)
    }
    assert not late_compilations, "these kernels compile at these numbers of rows"
