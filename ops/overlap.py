"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs.

A kernel opts in with a `PDL: tl.constexpr` parameter, which `Launch` sets from the GPU's
properties. Every program of such a kernel must call `await_inputs` before it writes anything, and
before it uses anything that an earlier kernel may have written: the PTX ISA makes those writes
visible only after the dependent kernel's own wait. An earlier load is speculative, and must be
repeated or verified after the wait.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Wait until the previous kernel's writes are visible, then let the next kernel start."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def launch_dependents_and_wait(PDL: tl.constexpr):
    """`await_inputs` for a short kernel. The next one may then start while any earlier one runs."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers, PDL: tl.constexpr, mask=True):
    """Prefetch the 32 bytes at `pointers` into L2, which is coherent: no wait is needed."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r",
            [pointers.to(tl.int64), tl.where(mask, 1, 0)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_bytes(starts, nbytes, PDL: tl.constexpr, mask):
    """`prefetch` of `nbytes` at each of `starts`, in whole 16-byte words.

    Give `starts` an element for each thread, or all threads that share one will request it.
    """
    if PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [starts.to(tl.int64) & -16, tl.where(mask, nbytes & -16, 0).to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
