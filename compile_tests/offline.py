"""Compile ops without a GPU, and report each kernel's registers, spills and load widths.

python -m compile_tests.offline [--gpus 80 90 100] [--benchmarks] [OP ...]
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from hotloop.compat.torch_internals import tree_map_only
from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.plan import make_meta_tensor
from hotloop.ops.registry import REGISTRY

GPUS = {
    capability: DeviceProperties(capability, sm_count, shared_kib << 10)
    for capability, sm_count, shared_kib in [
        (80, 108, 163),
        (86, 82, 99),
        (89, 128, 99),
        (90, 132, 227),
        (100, 148, 227),
        (120, 170, 99),
    ]
}

_GLOBAL_LOAD = re.compile(r"\bld\.(?:volatile\.)?global\S*?(?:\.v(\d))?\.[a-z](\d+)\s")
_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)")


class OfflineDriver:
    """Enough of a Triton driver to compile. Triton caches kernels per device."""

    def __init__(self, gpu):
        self.gpu = gpu

    def get_current_device(self):
        return self

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.gpu.capability, 32)


class KernelResources(NamedTuple):
    registers: int
    stack_bytes: int  # spills appear here
    shared_bytes: int
    load_widths: Counter  # the number of global load instructions of each width in bytes
    async_copy_widths: Counter  # the same for `cp.async`, which a software pipeline uses


def get_launches(op, args, gpu):
    """Return the kernel launches that the call would make on `gpu`."""
    triton.runtime.driver.set_active(OfflineDriver(gpu))
    args = op.fill_defaults(args)
    out, args = tree_map_only(torch.Tensor, make_meta_tensor, (op.fake(*args), args))
    commands = op.launch(gpu, out, *args)
    return [command for command in commands if isinstance(command, Launch) and all(command.grid)]


def compile_launch(launch, gpu):
    return launch.kernel.warmup(grid=launch.grid, **launch.get_keywords(gpu))


def compile_op(op, args, gpu):
    """Compile every kernel that the call would launch on `gpu`."""
    kernels = [compile_launch(launch, gpu) for launch in get_launches(op, args, gpu)]
    for kernel in kernels:
        assert kernel.metadata.shared <= gpu.shared_memory, f"{kernel.name}: too much shared memory"
        if kernel.metadata.launch_pdl:
            assert "griddepcontrol.wait" in kernel.asm["ptx"], f"{kernel.name}: no await_inputs"
    return kernels


def get_kernel_resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    ptx = kernel.asm["ptx"]
    loads = _GLOBAL_LOAD.findall(ptx)
    return KernelResources(
        registers=int(usage[1]),
        stack_bytes=int(usage[2]),
        shared_bytes=kernel.metadata.shared,
        load_widths=Counter(int(lanes or 1) * int(bits) // 8 for lanes, bits in loads),
        async_copy_widths=Counter(int(width, 0) for width in _ASYNC_COPY.findall(ptx)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", default=list(REGISTRY))
    parser.add_argument("--gpus", type=int, nargs="+", choices=GPUS, default=[90])
    parser.add_argument("--benchmarks", action="store_true", help="real shapes, not test samples")
    options = parser.parse_args()
    for op in map(REGISTRY.get, options.ops):
        for name, sample in (op.benchmarks if options.benchmarks else op.samples).items():
            args = op.inputs(torch.device("cpu"), **sample)
            for capability in options.gpus:
                for kernel in compile_op(op, args, GPUS[capability]):
                    resources = get_kernel_resources(kernel)
                    print(op.name, name, f"sm_{capability}", kernel.name, resources)


if __name__ == "__main__":
    main()
