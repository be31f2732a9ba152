"""Load widths, pipelining and spills of the main kernels, which a compiler upgrade can change."""

from collections import Counter

import pytest

from compile_tests.main_kernels import CASES, compile_case

# Indices and scales take narrow loads, but operands must take 16-byte ones.
MIN_WIDE_LOAD_FRACTION = 0.75
# Attention runs at its register limit, and keeps up to two 64-bit values on the stack.
MAX_STACK_BYTES = 16


@pytest.mark.parametrize("case_name", CASES)
def test_loads_are_wide_and_registers_do_not_spill(case_name, run_in_subprocess):
    kernels = run_in_subprocess(compile_case, case_name)
    widths = Counter()
    for resources in kernels.values():
        assert resources.stack_bytes <= MAX_STACK_BYTES, kernels
        widths += resources.load_widths + resources.async_copy_widths
    loaded_bytes = sum(width * count for width, count in widths.items())
    assert 16 * widths[16] > MIN_WIDE_LOAD_FRACTION * loaded_bytes, kernels
    _, is_pipelined = CASES[case_name]
    if is_pipelined:
        assert any(resources.async_copy_widths[16] for resources in kernels.values()), kernels
