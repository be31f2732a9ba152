"""What only a new process can show: the effects of the import, and lazy set-up in a first call."""

import subprocess
import sys
from pathlib import Path

from compile_tests import subprocess_checks

IMPORT = """
import os, sys, torch, triton

def settings():
    backends = torch.backends
    return (
        dict(os.environ), torch.get_default_dtype(), torch.get_default_device(),
        torch.is_grad_enabled(), torch.get_num_threads(), torch.get_rng_state().tolist(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        backends.cudnn.allow_tf32, backends.cudnn.benchmark,
    )

before, loaded = settings(), set(sys.modules)
from hotloop import ops

assert settings() == before
assert not torch.cuda.is_initialized()
new = set(sys.modules) - loaded
packages = {name.partition(".")[0] for name in new} - sys.stdlib_module_names
assert packages <= {"hotloop", "torch", "triton"}, packages
# The compilers take seconds to import, and their settings cannot change while they are absent.
heavy = {"torch._dynamo", "torch._inductor", "hotloop.engine", "hotloop.models", "hotloop.passes"}
assert not new & heavy, new & heavy
"""


def test_import_has_no_side_effects():
    root = Path(__file__).parents[1]
    process = subprocess.run(
        [sys.executable, "-c", IMPORT], cwd=root, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_first_call_can_be_under_fullgraph(op, device, run_in_subprocess):
    assert run_in_subprocess(subprocess_checks.count_graphs_of_first_call, op.name, device) == 1
