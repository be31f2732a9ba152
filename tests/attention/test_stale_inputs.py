"""The attention and KV kernels use no value that they load before their own PDL wait.

In Triton's interpreter, the inputs hold stale values from the start of each program to its wait.
"""

import dataclasses
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpreterBuilder

from compile_tests.compare import assert_matches
from compile_tests.kernel_runner import INTERPRETER_GPU, run_kernels
from compile_tests.op_arguments import (
    clone_arguments,
    create_arguments,
    get_mutated_arguments,
    get_tensors,
    name_arguments,
)
from hotloop.ops.registry import REGISTRY
from tests.attention.cases import create_case

pytestmark = pytest.mark.skipif(
    not triton.knobs.runtime.interpret, reason="instruments Triton's interpreter"
)

PDL_GPU = dataclasses.replace(INTERPRETER_GPU, capability=90, sm_count=4)
CASES = {
    "decode": ("paged_attention", "typical", {}),
    "mixed": ("paged_attention", "mixed_padded", dict(seq_lens=(70, 140, 0, 20))),
    "latent": ("mla_attention", "typical", {}),
    "mla_write_kv": ("mla_write_kv", "fp8_pool", dict(fp8=False)),
    "write_kv": ("write_kv", "bf16_unscaled_flat", {}),
    "rope": ("rope", "typical", {}),
    "rope_write_kv": ("rope_write_kv", "typical", {}),
    "gather_pages": ("gather_pages", "typical", {}),
    "scatter_pages": ("scatter_pages", "typical", {}),
}


class StaleInputs:
    """Replaces the values of `inputs` while a program has not waited."""

    def __init__(self, inputs, stale_index):
        self._inputs = inputs
        self._final_values = [tensor.clone() for tensor in inputs]
        self._stale_index = stale_index
        self.wait_count = 0
        self.has_waited = True

    def start_program(self):
        assert self.has_waited, "a program exited without its PDL wait"
        self.has_waited = False
        for tensor in self._inputs:
            tensor.fill_(torch.nan if tensor.is_floating_point() else self._stale_index)

    def wait(self):
        self.has_waited = True
        self.wait_count += 1
        for tensor, final_value in zip(self._inputs, self._final_values, strict=True):
            tensor.copy_(final_value)


def check_assertion(condition, message):
    """The interpreter skips `tl.device_assert`."""
    assert condition.handle.data.all(), message


def instrument_interpreter(monkeypatch, stale_inputs):
    set_grid_index = InterpreterBuilder.set_grid_idx

    def start_program(builder, *program_ids):
        stale_inputs.start_program()
        set_grid_index(builder, *program_ids)

    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", start_program)
    monkeypatch.setattr(tl, "device_assert", check_assertion)
    monkeypatch.setattr(tl, "inline_asm_elementwise", lambda *args, **kwargs: None)  # prefetches
    replacements = dict(gdc_wait=stale_inputs.wait, gdc_launch_dependents=lambda: None)
    for module in [module for name, module in sys.modules.items() if "hotloop.ops." in name]:
        for name in replacements.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, replacements[name])


@pytest.mark.parametrize("stale_index", [0, 1 << 30])
@pytest.mark.parametrize("case_name", CASES)
def test_values_loaded_before_the_wait_do_not_change_the_result(
    monkeypatch, device, case_name, stale_index
):
    name, sample, changes = CASES[case_name]
    op = REGISTRY[name]
    args = create_arguments(op, device, sample, **changes)
    reference_args = clone_arguments(args)
    expected = op.run_reference(*reference_args)
    inputs = [value for key, value in name_arguments(op, args).items() if key not in op.mutates]
    stale_inputs = StaleInputs(get_tensors(inputs), stale_index)
    instrument_interpreter(monkeypatch, stale_inputs)

    actual = run_kernels(name, *args, gpu=PDL_GPU)

    assert stale_inputs.has_waited and stale_inputs.wait_count > 0
    assert_matches(actual, expected)
    assert_matches(get_mutated_arguments(op, args), get_mutated_arguments(op, reference_args))


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("block_table", (0, 3), -1),
        ("block_table", (0, 519), 10**6),
        ("seq_lens", 0, 522),
        ("query_starts", 1, 2),
    ],
)
def test_invalid_metadata_fails_an_assertion_after_the_wait(
    monkeypatch, device, name, index, value
):
    case = create_case(device, seq_lens=(520,), query_counts=(1,), heads=(1, 1), page_size=1)
    getattr(case, name)[index] = value
    metadata = [case.block_table, case.seq_lens, case.query_starts]
    instrument_interpreter(monkeypatch, StaleInputs(metadata, stale_index=0))
    with pytest.raises(InterpreterError, match=f"{name} (is|decreases)"):
        run_kernels(*case.get_call(), gpu=PDL_GPU)
