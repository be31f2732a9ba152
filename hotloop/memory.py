"""A capacity check that runs before a large allocation."""

import os

import torch


def check_fits(description: str, byte_count: int, device: torch.device | str, remedy: str) -> None:
    """Raise MemoryError if `byte_count` exceeds a GPU's free memory or the host's total memory.

    `description` names the allocation, and `remedy` the options that make it smaller.
    """
    device = torch.device(device)
    if device.type == "meta":
        return
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        capacity = torch.cuda.mem_get_info(device)[0] + cached_bytes
    else:
        capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if byte_count > capacity:
        raise MemoryError(
            f"{description} would take {byte_count / 2**30:,.1f} GiB, and {device} has capacity for"
            f" {capacity / 2**30:,.1f} GiB: {remedy}"
        )
