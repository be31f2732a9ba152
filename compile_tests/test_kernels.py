"""Kernels against references, on every sample."""

import pytest
import torch

from compile_tests.compare import assert_matches, view_bits
from compile_tests.kernel_runner import run_kernels
from compile_tests.op_arguments import (
    clone_arguments,
    create_arguments,
    get_mutated_arguments,
    get_tensors,
    name_arguments,
    view_storage_bytes,
)


def get_layouts(out):
    """Strides that address nothing, in an empty tensor or a dimension of one, are left out."""
    return [
        (t.shape, t.dtype, [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
        if t.numel()
        else (t.shape, t.dtype)
        for t in get_tensors(out)
    ]


def assert_only_declared_writes(op, before, after):
    """Every other byte is as it was, those between the rows of a strided argument included."""
    allowed = clone_arguments(before)
    for old, new in zip(
        get_tensors(get_mutated_arguments(op, allowed)),
        get_tensors(get_mutated_arguments(op, after)),
        strict=True,
    ):
        view_bits(old).copy_(view_bits(new))
    for name, arg in name_arguments(op, after).items():
        for new, old in zip(
            get_tensors(arg), get_tensors(name_arguments(op, allowed)[name]), strict=True
        ):
            assert torch.equal(view_storage_bytes(new), view_storage_bytes(old)), (
                f"stray write in {name}"
            )


def test_kernel_matches_reference(op, sample, device):
    before = create_arguments(op, device, sample)
    kernel_args, reference_args = clone_arguments(before), clone_arguments(before)
    expected = op.run_reference(*reference_args)
    actual = run_kernels(op.name, *kernel_args)
    if device.type == "cuda":
        torch.cuda.synchronize()  # a kernel may write to pinned memory

    assert_matches(actual, expected, op.exact)
    for name in op.mutates:
        assert_matches(
            name_arguments(op, kernel_args)[name],
            name_arguments(op, reference_args)[name],
            op.exact,
            name,
        )
    assert_only_declared_writes(op, before, kernel_args)
    assert_only_declared_writes(op, before, reference_args)
    assert get_layouts(actual) == get_layouts(expected) == get_layouts(op.fake(*before))


@pytest.mark.parametrize(
    ("actual", "expected", "exact"),
    [
        ([1.0, 1.06], [1.0, 1.0], False),
        ([torch.nan], [1.0], False),
        ([1.0], [torch.nan], False),
        ([-3e38], [-torch.inf], False),
        ([2.0, -torch.inf], [1.0, -torch.inf], False),
        ([0.0], [-0.0], True),
        ([1.0078125], [1.0], True),
    ],
)
def test_comparison_can_fail(actual, expected, exact):
    with pytest.raises(AssertionError, match="elements differ"):
        assert_matches(*torch.tensor([actual, expected], dtype=torch.bfloat16), exact)
