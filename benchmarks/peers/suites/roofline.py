"""Launch and bandwidth bounds: an empty kernel, and kernels that only read or copy."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hotloop.measure.timing import MAX_SET_COUNT
from suites.case import Case, Implementations, create_random_bf16

BANDWIDTH_BYTES = 2 << 30


@triton.jit
def _empty_kernel(PDL: tl.constexpr):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _read_kernel(src, dst, numel, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + tl.program_id(0), tl.max(tl.load(src + offsets, offsets < numel, other=0)))


@triton.jit
def _copy_kernel(src, dst, numel, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + offsets, tl.load(src + offsets, offsets < numel), offsets < numel)


def read_tensor(src: torch.Tensor) -> None:
    words = src.view(-1).view(torch.int32)
    block_size = 4096 if src.nbytes > 4 << 20 else 1024
    out = words.new_empty(triton.cdiv(words.numel(), block_size))
    _read_kernel[(len(out),)](words, out, words.numel(), block_size)


def copy_tensor(dst: torch.Tensor, src: torch.Tensor) -> None:
    """Copy a contiguous tensor, converting it to `dst.dtype`."""
    _copy_kernel[(triton.cdiv(src.numel(), 2048),)](src, dst, src.numel(), 2048)


def create_roofline_cases() -> Iterator[Case]:
    yield Case(id={"what": "launch"}, bytes=0, sets=MAX_SET_COUNT, eager=True)
    data = create_random_bf16(BANDWIDTH_BYTES // 2)
    yield Case(id={"what": "read"}, bytes=data.nbytes, sets=1, data=data)
    yield Case(id={"what": "copy"}, bytes=2 * data.nbytes, sets=1, data=data)


def get_roofline_implementations(case: Case) -> Implementations:
    if case.id["what"] == "launch":
        return {
            "floor.empty": lambda set_index: _empty_kernel[(1,)](False),
            "floor.empty_pdl": lambda set_index: _empty_kernel[(1,)](True, launch_pdl=True),
        }
    if case.id["what"] == "read":
        return {
            "floor.read": lambda set_index: read_tensor(case.data),
            "floor.torch_sum": lambda set_index: case.data.sum(),
        }
    out = torch.empty_like(case.data)
    return {
        "floor.copy": lambda set_index: copy_tensor(out, case.data),
        "floor.memcpy": lambda set_index: out.copy_(case.data),
    }
