"""Contracts of the norm, RoPE, linear and activation ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotloop.fake_impls import kv_cache
from hotloop.fake_impls.checks import FLOATS, INDICES, check, check_dense_rows

MAX_NORM_WIDTH = 65536  # one program holds a whole row
MAX_WEIGHTS = 4  # the kernels are unrolled over them


def _check_norm(name: str, weight: Tensor, x: Tensor) -> None:
    check(name, weight, (x.shape[-1],), FLOATS, x.device)
    check_dense_rows(name, weight)
    if not 0 < x.shape[-1] <= MAX_NORM_WIDTH:
        raise ValueError(f"{name} must have 1 to {MAX_NORM_WIDTH} elements, got {x.shape[-1]}")


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Return `x / sqrt(mean(x ** 2) + eps) * weight` over the last dimension of `x` [..., D].

    As in transformers, the quotient is computed in fp32 and rounded to `x.dtype` before the
    multiplication. The result has `x.dtype`.
    """
    check("x", x, None, FLOATS)
    check_dense_rows("x", x)
    _check_norm("weight", weight, x)
    return x.new_empty(x.shape)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(x + residual, weight, eps)` and `x + residual`."""
    out = rms_norm(x, weight, eps)
    check_residual(residual, out)
    return out, x.new_empty(x.shape)


def rope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotate `q` [T, Hq, D] and `k` [T, Hkv, D] by the angles of `positions` [T].

    Row p of `cos_sin`, fp32 [max_positions, D], holds D / 2 cosines and then D / 2 sines. Angle i
    rotates elements i and i + D / 2, or 2 i and 2 i + 1 if `interleaved`. The arithmetic is fp32,
    rounded once. A position outside the table fails as PyTorch's indexing does.
    """
    check("q", q, ("T", "Hq", "D"), FLOATS)
    token_count, _, head_size = q.shape
    check("k", k, (token_count, "Hkv", head_size), (q.dtype,), q.device)
    check("positions", positions, (token_count,), INDICES, q.device)
    check("cos_sin", cos_sin, ("max_positions", head_size), (torch.float32,), q.device)
    for name, tensor in ("q", q), ("k", k), ("cos_sin", cos_sin):
        check_dense_rows(name, tensor)
    if head_size % 2 or not 0 < head_size <= 4096:
        raise ValueError(f"q must have an even head size from 2 to 4096, got {head_size}")
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _check_weight_and_bias(
    x: Tensor, weight_name: str, weight: Tensor, bias_name: str, bias: Tensor | None
) -> None:
    check(weight_name, weight, ("N", x.shape[-1]), (x.dtype,), x.device)
    check_dense_rows(weight_name, weight)
    if bias is not None:
        check(bias_name, bias, (weight.shape[0],), (x.dtype,), x.device)
        check_dense_rows(bias_name, bias)


def get_output_width(name: str, n: int, gated: bool) -> int:
    """Return the output width for the weight argument `name`, which has `n` rows."""
    if gated and n % 2:
        raise ValueError(f"{name} must have an even number of rows if gated, got {n}")
    return n // 2 if gated else n


def check_residual(residual: Tensor | None, out: Tensor) -> None:
    if residual is not None:
        check("residual", residual, out.shape, (out.dtype,), out.device)
        check_dense_rows("residual", residual)


def create_linear_output(x: Tensor, width: int, out_dtype: torch.dtype | None) -> Tensor:
    if out_dtype not in (None, x.dtype, torch.float32):
        raise TypeError(f"out_dtype must be {x.dtype} or torch.float32, got {out_dtype}")
    return x.new_empty((*x.shape[:-1], width), dtype=out_dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Return `x @ weight.T + bias` for `x` [..., K] and `weight` [N, K].

    The sum is accumulated in fp32, then rounded to `out_dtype`: `x.dtype` (the default) or fp32.
    """
    check("x", x, None, FLOATS)
    check_dense_rows("x", x)
    _check_weight_and_bias(x, "weight", weight, "bias", bias)
    return create_linear_output(x, weight.shape[0], out_dtype)


def fused_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    gated: bool = False,
    residual: Tensor | None = None,
    settled: bool = False,
) -> Tensor:
    """`linear` with the concatenation of `weights` and of `biases`, and fused layers.

    With `norm_weight`, `rms_norm` comes first. With `gated`, `silu_and_mul` follows. `residual` is
    added last. Each layer rounds as the unfused op does.

    `settled` guarantees that no kernel that may still be running writes `weights`, `biases` or
    `norm_weight`, so that they can be loaded before the programmatic dependent launch (PDL) wait.
    """
    check("x", x, None, FLOATS)
    check_dense_rows("x", x)
    if not 1 <= len(weights) <= MAX_WEIGHTS:
        raise ValueError(f"weights must hold 1 to {MAX_WEIGHTS} tensors, got {len(weights)}")
    if biases is not None and len(biases) != len(weights):
        raise ValueError(f"biases must hold {len(weights)} tensors, got {len(biases)}")
    for i, weight in enumerate(weights):
        bias = None if biases is None else biases[i]
        _check_weight_and_bias(x, "weights", weight, "biases", bias)
    if norm_weight is not None:
        _check_norm("norm_weight", norm_weight, x)
    n = sum(weight.shape[0] for weight in weights)
    out = create_linear_output(x, get_output_width("weights", n, gated), out_dtype)
    check_residual(residual, out)
    return out


def silu_and_mul(x: Tensor) -> Tensor:
    """Return `silu(gate) * up` for `x = [gate, up]` of shape [T, 2 * N].

    As in PyTorch, the SiLU is rounded to `x.dtype` before the multiplication.
    """
    check("x", x, ("T", "2 * N"), FLOATS)
    check_dense_rows("x", x)
    if x.shape[1] % 2:
        raise ValueError(f"x must have an even width, got {x.shape[1]}")
    return x.new_empty(x.shape[0], x.shape[1] // 2)


def rope_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    layer: int | None = None,
    saturated: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> Tensor:
    """`rope`, then `write_kv` of the rotated `k` and of `v`, in one launch. Returns the new `q`.

    `q` and `k` first go through `rms_norm` with `q_weight` and `k_weight` [D], where given.
    `v` has the shape of `k`.
    """
    out, _ = rope(q, k, positions, cos_sin, interleaved)
    check("v", v, k.shape)
    check_dense_rows("v", v)
    kv_cache.write_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale, layer, saturated)
    for name, weight in ("q_weight", q_weight), ("k_weight", k_weight):
        if weight is not None:
            _check_norm(name, weight, q)
    return out
