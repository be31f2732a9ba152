"""The one comparison of results with a reference's, and the one table of tolerances."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# The error allowed in an element is a * |expected| + b * (RMS of its row) + c. The second term is
# for sums, whose rounding error follows the size of their terms and not that of the result.
TOLERANCES = {
    torch.float32: (1e-5, 1e-5, 1e-5),
    torch.float16: (2**-9, 2**-9, 1e-5),
    torch.bfloat16: (2**-6, 2**-6, 1e-5),
    # One step of the format, on top of an error in the bf16 value that was stored.
    torch.float8_e4m3fn: (2**-3, 2**-6, 2**-9),
    torch.float8_e5m2: (2**-2, 2**-6, 2**-16),
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def view_bits(tensor):
    return tensor.view(_INTEGERS[tensor.itemsize])


def _compare_elements(actual, expected, exact):
    same = view_bits(actual) == view_bits(expected)
    if not expected.is_floating_point():
        return same
    actual_values, expected_values = actual.double(), expected.double()
    same |= actual_values.isnan() & expected_values.isnan()
    if exact:
        return same
    relative, row_relative, absolute = TOLERANCES[expected.dtype]
    magnitude = expected_values.abs().nan_to_num(0, 0)
    row_rms = magnitude.square().mean(-1, keepdim=True).sqrt()
    return same | (
        (actual_values - expected_values).abs()
        <= relative * magnitude + row_relative * row_rms + absolute
    )


def assert_matches(actual, expected, exact=False, name="result"):
    """Compare tensors, or pytrees of them. Integers and `exact` floats must have the same bits.

    Any NaN matches any other.
    """
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    for index, (result, reference) in enumerate(pairs):
        label = f"{name}[{index}]"
        if not isinstance(reference, Tensor):
            assert result == reference, f"{label} is {result}, expected {reference}"
            continue
        assert (result.shape, result.dtype) == (reference.shape, reference.dtype), (
            f"{label} is {result.dtype} {list(result.shape)}, "
            f"expected {reference.dtype} {list(reference.shape)}"
        )
        mismatch = ~_compare_elements(result.detach(), reference.detach().to(result.device), exact)
        if mismatch.any():
            first = tuple(mismatch.nonzero()[0].tolist())
            raise AssertionError(
                f"{label}: {int(mismatch.sum())} of {mismatch.numel()} elements differ, first at "
                f"{first}: {result[first].item()}, expected {reference[first].item()}"
            )
