"""A fixture that runs a test on an op's reference and on its kernels."""

import pytest

from compile_tests.kernel_runner import run_kernels
from hotloop.ops.registry import REGISTRY


def run_reference(name, *args):
    return REGISTRY[name].run_reference(*args)


@pytest.fixture(params=[run_reference, run_kernels], ids=["reference", "kernels"])
def run_op(request):
    """A function of an op's name and its positional arguments."""
    return request.param
