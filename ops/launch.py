"""The launcher API: the GPU's properties, and the commands that a launcher yields.

A launcher is a generator `launch(gpu, out, *arguments)`. It sees meta tensors, so it can read
sizes, strides, dtypes and alignment (`data_ptr() % 16`) but no values. It may take views, and
`new_empty` gives it an uninitialized workspace. All work on data happens in the commands.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

MIN_COMPUTE_CAPABILITY = 80  # bf16 tensor cores and `cp.async`

# Launch options that make `tl.device_assert` fire, without Triton's costly overflow checks.
DEVICE_ASSERT_OPTIONS: dict[str, Any] = dict(debug=True, sanitize_overflow=False)

# Triton's default for fusing a multiply and an add depends on its version and on the environment.
_DEFAULT_OPTIONS: dict[str, Any] = dict(enable_fp_fusion=True)


@dataclass(frozen=True)
class DeviceProperties:
    """The properties of a GPU that tile sizes depend on."""

    capability: int  # 90 for sm_90
    sm_count: int
    shared_memory: int  # bytes that one program may use

    @property
    def pdl(self) -> bool:
        """Whether the GPU has programmatic dependent launch."""
        return self.capability >= 90

    def choose[T](self, default: T, *alternatives: T) -> T:
        """Return `default`. Autotuning times the alternatives too, so each must be correct."""
        return default


@functools.cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    properties: Any = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    if capability < MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(
            f"hotloop needs a GPU of compute capability {MIN_COMPUTE_CAPABILITY / 10} or newer,"
            f" but {device} ({properties.name}) has {capability / 10}"
        )
    return DeviceProperties(
        capability=capability,
        sm_count=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
    )


class Launch:
    """One launch of a Triton kernel. Keywords are kernel parameters or Triton's options.

    An argument may be a tuple of tensors or numbers. A grid without programs launches nothing.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], /, *args: Any, **keywords: Any) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.keywords = dict(zip(kernel.arg_names, args, strict=False), **keywords)

    def get_keywords(self, gpu: DeviceProperties) -> dict[str, Any]:
        """Return the kernel's arguments and Triton's options for a launch on `gpu`."""
        keywords = _DEFAULT_OPTIONS | self.keywords
        if "PDL" in self.kernel.arg_names:
            keywords["PDL"] = keywords["launch_pdl"] = gpu.pdl and keywords.get("PDL", True)
        return keywords


class Call:
    """One call of a torch function that writes into an argument, such as `torch.mm(out=...)`."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> None:
        self.function = function
        self.args = args
        self.keywords = keywords


LaunchCommand = Launch | Call
