"""Computes the scales of an FP8 KV cache from observed key and value magnitudes."""

import torch
from torch import Tensor

# Later keys and values may exceed `amax` by this factor before they saturate. Saturation is an
# unbounded error, while headroom costs a floating-point format little: e4m3 keeps its full
# precision down to about 1/900 of `amax`.
FP8_HEADROOM = 16


def compute_fp8_scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a float32 scale for each maximum absolute value in `amax`, or 1 where that is 0.

    The scales are powers of two: dividing by one is exact, and a small change in `amax` rarely
    changes how values round to `dtype`. Checking `amax` synchronizes with its device.
    """
    amax = amax.float()
    if not amax.isfinite().all():
        raise ValueError(
            "cannot compute FP8 KV cache scales: the model's keys or values contain inf or NaN"
        )
    scale = (amax * (FP8_HEADROOM / torch.finfo(dtype).max)).log2().ceil().exp2()
    return torch.where(amax > 0, scale.clamp(min=torch.finfo(torch.float32).tiny), 1.0)
