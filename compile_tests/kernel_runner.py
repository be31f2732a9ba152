"""Run an op's Triton kernels: for real on a GPU, in the interpreter on a CPU."""

import contextlib

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from hotloop.ops.launch import Call, DeviceProperties
from hotloop.ops.registry import REGISTRY

# An H100 without PDL, which the interpreter lacks, and with few SMs for small grids.
INTERPRETER_GPU = DeviceProperties(capability=89, sm_count=8, shared_memory=227 << 10)

_TORCH_DTYPES = {
    tl.float64: torch.float64,
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


def _convert_float(x, source, target, rounding):
    """Convert as the hardware does: to nearest even, and saturating for float8."""
    raw = torch.from_numpy(np.array(x).reshape(-1).view(np.uint8))
    values, dtype = raw.view(_TORCH_DTYPES[source.scalar]).float(), _TORCH_DTYPES[target.scalar]
    if dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).view(torch.uint8).numpy().view(f"u{dtype.itemsize}").reshape(x.shape)


def _create_widened_dot(builder, a, b, *rest, dot=interpreter.InterpreterBuilder.create_dot):
    """The interpreter would multiply the bit patterns of bf16 operands."""

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        wide = _convert_float(x.data, tl.bfloat16, tl.float32, None).view(np.float32)
        return interpreter.TensorHandle(wide, tl.float32)

    return dot(builder, widen(a), widen(b), *rest)


def _apply_binary_op(builder, lhs, rhs, op, binary_op=interpreter.InterpreterBuilder.binary_op):
    """Give a comparison's result the type int1, as the compiler does.

    The interpreter labels it with the type of `lhs`. Broadcasting a scalar comparison then fills
    an array of that type, and the interpreter of Triton 3.9 rejects it as a mask.
    """
    result = binary_op(builder, lhs, rhs, op)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    return result


def _new_constexpr(cls, value=None):
    """The interpreter would wrap the tensor that `CONSTANT - tensor` gives as a constant."""
    return value if isinstance(value, tl.tensor) else object.__new__(cls)


if triton.knobs.runtime.interpret:
    interpreter._convert_float = _convert_float
    interpreter.InterpreterBuilder.create_dot = _create_widened_dot
    interpreter.InterpreterBuilder.binary_op = _apply_binary_op
    tl.constexpr.__new__ = _new_constexpr


@contextlib.contextmanager
def poison_allocations():
    """Fill new outputs and workspaces with NaN or the largest integer, so a missed write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@poison_allocations()
def run_kernels(name, *args, gpu=INTERPRETER_GPU):
    """Call op `name` with positional arguments, so that its kernels and not its reference run."""
    op = REGISTRY[name]
    if torch.cuda.is_available():
        return op.overload(*args)
    args = op.fill_defaults(args)
    out = op.fake(*args)
    with torch.no_grad(), np.errstate(all="ignore"):
        for command in op.launch(gpu, out, *args):
            if isinstance(command, Call):
                command.function(*command.args, **command.keywords)
            elif all(command.grid):
                command.kernel[command.grid](**command.get_keywords(gpu))
    return out
