import pytest
import torch

from compile_tests.kernel_runner import run_kernels


@pytest.fixture(params=["reference", "kernel"])
def run_op(request, device):
    """`run_op(name, *args)` with CPU tensors, through the reference and through the kernels."""

    def run_reference(name, *args):
        return getattr(torch.ops.hotloop, name)(*args)

    def run_on_device(name, *args):
        args = [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]
        out = run_kernels(name, *args)
        return tuple(tensor.cpu() for tensor in out) if isinstance(out, tuple) else out.cpu()

    return run_reference if request.param == "reference" else run_on_device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def native_device(request):
    """A device on which the ops run without Triton's interpreter."""
    return request.param
