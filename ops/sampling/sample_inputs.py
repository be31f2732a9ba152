"""Input factories, test cases and benchmark cases of the sampling ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

Cases = dict[str, dict[str, Any]]


class RowSettings(NamedTuple):
    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


class SampleArguments(NamedTuple):
    logits: Tensor
    temperature: Tensor
    seeds: Tensor
    positions: Tensor
    top_k: Tensor | None
    top_p: Tensor | None
    min_p: Tensor | None


# One entry for each path of the row kernel.
_MIXED_SETTINGS = (
    RowSettings(0.7, top_k=20, top_p=0.9, min_p=0.0),
    RowSettings(0.0, top_k=5, top_p=0.5, min_p=0.0),
    RowSettings(1.0, top_k=0, top_p=0.6, min_p=0.0),
    RowSettings(1.3, top_k=150, top_p=0.95, min_p=0.02),
    RowSettings(0.9, top_k=0, top_p=1.0, min_p=0.0),
)


def create_logits(
    device: torch.device,
    rows: int,
    vocab_size: int = 400,
    dtype: torch.dtype = torch.bfloat16,
    row_padding: int = 0,
) -> Tensor:
    padded_logits = 2 * torch.randn(rows, vocab_size + row_padding, device=device)
    return padded_logits.to(dtype)[:, row_padding:]


def _repeat_setting(device: torch.device, rows: int, values: Sequence[Any]) -> Any:
    if values[0] is None:
        return None
    return torch.tensor(values, device=device).repeat(rows // len(values) + 1)[:rows].clone()


def create_sample_arguments(
    device: torch.device,
    rows: int,
    settings: Sequence[RowSettings] = _MIXED_SETTINGS,
    **variant: Any,
) -> SampleArguments:
    """Return the arguments of `sample`. The rows cycle through `settings`."""
    temperature, top_k, top_p, min_p = (
        _repeat_setting(device, rows, values) for values in zip(*settings, strict=True)
    )
    seeds = torch.randint(1 << 62, (rows,), device=device)
    positions = torch.randint(1 << 20, (rows,), device=device)
    logits = create_logits(device, rows, **variant)
    return SampleArguments(logits, temperature, seeds, positions, top_k, top_p, min_p)


def create_sample_inputs(device: torch.device, rows: int, **variant: Any) -> tuple[Any, ...]:
    return tuple(create_sample_arguments(device, rows, **variant))


def create_sample_with_logprobs_inputs(
    device: torch.device, rows: int, num_logprobs: int = 3, mode: str = "processed", **variant: Any
) -> tuple[Any, ...]:
    return *create_sample_arguments(device, rows, **variant), num_logprobs, mode


def create_token_logprobs_inputs(
    device: torch.device, rows: int, num_logprobs: int = 3, mode: str = "processed", **variant: Any
) -> tuple[Any, ...]:
    args = create_sample_arguments(device, rows, **variant)
    tokens = args.seeds % args.logits.shape[1]
    filters = args.top_k, args.top_p, args.min_p
    return args.logits, tokens, args.temperature, *filters, num_logprobs, mode


def create_linear_logprobs_inputs(
    device: torch.device,
    rows: int,
    vocab_size: int = 400,
    hidden_size: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    row_padding: int = 0,
    num_logprobs: int = 3,
) -> tuple[Any, ...]:
    """The operands are small multiples of 1/8, so any summation order gives the same ranks."""

    def create_operand(row_count: int) -> Tensor:
        shape = row_count, hidden_size + row_padding
        return torch.randint(-5, 6, shape, dtype=dtype, device=device).div_(8)[:, row_padding:]

    tokens = torch.randint(vocab_size, (rows,), device=device)
    return create_operand(rows), create_operand(vocab_size), tokens, num_logprobs


def create_temperature_inputs(device: torch.device, rows: int, **variant: Any) -> tuple[Any, ...]:
    args = create_sample_arguments(device, rows, **variant)
    return args.logits, args.temperature


def create_top_k_top_p_inputs(device: torch.device, rows: int, **variant: Any) -> tuple[Any, ...]:
    args = create_sample_arguments(device, rows, **variant)
    return args.logits, args.top_k, args.top_p


def create_gumbel_sample_inputs(device: torch.device, rows: int, **variant: Any) -> tuple[Any, ...]:
    args = create_sample_arguments(device, rows, **variant)
    return args.logits.clamp_(min=0), args.temperature, args.seeds, args.positions


def create_penalty_inputs(
    device: torch.device, rows: int, max_history_len: int = 40, **variant: Any
) -> tuple[Tensor, ...]:
    logits = create_logits(device, rows, **variant)
    id_limit = min(max_history_len // 2 + 1, logits.shape[1])  # low, so that tokens repeat
    history = torch.randint(-1, id_limit, (rows, max_history_len), device=device)
    history_lens = torch.randint(max_history_len // 2, max_history_len + 1, (rows,), device=device)
    repetition = torch.rand(rows, device=device) + 0.7
    presence = torch.rand(rows, device=device) - 0.3
    frequency = torch.rand(rows, device=device) - 0.3
    return logits, history, history_lens // 3, history_lens, repetition, presence, frequency


def create_logit_bias_inputs(
    device: torch.device, rows: int, bias_count: int = 9, **variant: Any
) -> tuple[Tensor, ...]:
    logits = create_logits(device, rows, **variant)
    distinct_ids = torch.rand_like(logits, dtype=torch.float32).topk(bias_count).indices
    token_ids = distinct_ids.where(distinct_ids % 4 != 0, -1)
    return logits, token_ids, torch.randn(rows, bias_count, device=device)


def create_bitmask_inputs(
    device: torch.device, rows: int, missing_word_count: int = 0, **variant: Any
) -> tuple[Tensor, ...]:
    logits = create_logits(device, rows, **variant)
    shape = rows, triton.cdiv(logits.shape[1], 32) - missing_word_count
    return logits, torch.randint(-(1 << 31), 1 << 31, shape, device=device).int()


_ODD_UNFILTERED = dict(
    rows=2,
    vocab_size=1025,
    row_padding=3,
    dtype=torch.float32,
    settings=[RowSettings(0.8), RowSettings(0.0)],
)
MIXED_CASES: Cases = {"mixed": dict(rows=5), "empty": dict(rows=0)}
SAMPLE_CASES = MIXED_CASES | {"odd_strided_fp32": _ODD_UNFILTERED}
SAMPLE_WITH_LOGPROBS_CASES = MIXED_CASES | {
    "odd_strided_fp32_raw": _ODD_UNFILTERED | dict(num_logprobs=0, mode="raw")
}
TOKEN_LOGPROBS_CASES: Cases = {
    "raw": dict(rows=5, mode="raw"),
    "empty": dict(rows=0),
    "odd_strided_fp32_long_list": _ODD_UNFILTERED | dict(num_logprobs=130),
}
LINEAR_LOGPROBS_CASES: Cases = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "odd_strided_fp16_long_list": dict(
        rows=2,
        vocab_size=1025,
        hidden_size=37,
        row_padding=3,
        dtype=torch.float16,
        num_logprobs=130,
    ),
    "fp32_no_list": dict(rows=2, dtype=torch.float32, num_logprobs=0),
}
STAGE_CASES = MIXED_CASES | {
    "odd_strided_fp16": dict(rows=2, vocab_size=2051, row_padding=1, dtype=torch.float16)
}

_ODD_STRIDED = dict(rows=2, vocab_size=2051, row_padding=1, dtype=torch.float32)
_PROCESSOR_CASES: Cases = {"typical": dict(rows=4), "empty": dict(rows=0)}
PENALTY_CASES = _PROCESSOR_CASES | {"odd_strided_long": _ODD_STRIDED | dict(max_history_len=8500)}
LOGIT_BIAS_CASES = _PROCESSOR_CASES | {"odd_strided_many": _ODD_STRIDED | dict(bias_count=1100)}
BITMASK_CASES = _PROCESSOR_CASES | {
    "odd_strided_short_mask": _ODD_STRIDED | dict(missing_word_count=2)
}

_LARGE_VOCAB_BENCHMARKS: Cases = {
    f"{rows}x151936": dict(rows=rows, vocab_size=151936) for rows in (1, 64, 1024)
}
_STRIDED_BENCHMARK: Cases = {
    "19x50257_strided_fp16": dict(rows=19, vocab_size=50257, row_padding=1, dtype=torch.float16)
}
SAMPLING_BENCHMARKS: Cases = {
    **{
        name: shape | dict(settings=[RowSettings(0.7, top_k=50, top_p=0.9)])
        for name, shape in _LARGE_VOCAB_BENCHMARKS.items()
    },
    "64x32000_mixed": dict(rows=64, vocab_size=32000),
    **_STRIDED_BENCHMARK,
}
LINEAR_LOGPROBS_BENCHMARKS: Cases = {
    f"{rows}x151936x{hidden_size}": dict(
        rows=rows, vocab_size=151936, hidden_size=hidden_size, num_logprobs=1
    )
    for rows, hidden_size in ((512, 1024), (8192, 1024), (2048, 4096))
}
PROCESSOR_BENCHMARKS = _LARGE_VOCAB_BENCHMARKS | _STRIDED_BENCHMARK
PENALTY_BENCHMARKS = {
    name: shape | dict(max_history_len=4096) for name, shape in PROCESSOR_BENCHMARKS.items()
}
