"""Contracts of the sampling ops. docs/sampling.md defines the token order and the filters."""

import torch
from torch import Tensor

from hotloop.fake_impls.checks import FLOATS, INDICES, check, check_dense_rows

MAX_VOCAB = 1 << 20

_SETTING_DTYPES = {
    "seeds": (torch.int64,),
    "positions": (torch.int64,),
    "tokens": INDICES,
    "top_k": INDICES,
    "prompt_lens": INDICES,
    "history_lens": INDICES,
}


def check_rows(name: str, tensor: Tensor, **settings: Tensor | None) -> None:
    """Check the [B, V] argument `name` and its per-row `settings`, each [B]."""
    check(name, tensor, ("B", "V"), FLOATS)
    check_dense_rows(name, tensor)
    row_count, vocab_size = tensor.shape
    if vocab_size < 1 or vocab_size > MAX_VOCAB:
        raise ValueError(f"{name} must have 1 to {MAX_VOCAB} columns, got {vocab_size}")
    for setting_name, setting in settings.items():
        dtypes = _SETTING_DTYPES.get(setting_name, (*FLOATS, torch.float64))
        check(setting_name, setting, (row_count,), dtypes, tensor.device)


def _allocate_logprobs(
    rows: Tensor, vocab_size: int, num_logprobs: int, mode: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    row_count = rows.shape[0]
    if num_logprobs < 0 or num_logprobs > vocab_size:
        raise ValueError(
            f"num_logprobs must be from 0 to the vocabulary size {vocab_size}, got {num_logprobs}"
        )
    if mode not in ("processed", "raw"):
        raise ValueError(f"mode must be 'processed' or 'raw', got {mode!r}")
    return (
        rows.new_empty(row_count, 1 + num_logprobs, dtype=torch.int64),
        rows.new_empty(row_count, 1 + num_logprobs, dtype=torch.float32),
        rows.new_empty(row_count, dtype=torch.int64),
        rows.new_empty(row_count, dtype=torch.float32),
    )


def sample(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> Tensor:
    """Sample one token from each row of `logits` [B, V], as int64 [B]."""
    check_rows("logits", logits, temperature=temperature, seeds=seeds, positions=positions)
    check_rows("logits", logits, top_k=top_k, top_p=top_p, min_p=min_p)
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


def sample_with_logprobs(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    num_logprobs: int = 0,
    mode: str = "processed",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sample as `sample` does, and return token ids, logprobs, ranks and entropy."""
    sample(logits, temperature, seeds, positions, top_k, top_p, min_p)
    return _allocate_logprobs(logits, logits.shape[1], num_logprobs, mode)


def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    num_logprobs: int = 0,
    mode: str = "processed",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what `sample_with_logprobs` would if it had sampled `tokens` [B]."""
    check_rows("logits", logits, tokens=tokens, temperature=temperature)
    check_rows("logits", logits, top_k=top_k, top_p=top_p, min_p=min_p)
    return _allocate_logprobs(logits, logits.shape[1], num_logprobs, mode)


def linear_logprobs(
    hidden: Tensor, weight: Tensor, tokens: Tensor, num_logprobs: int = 0
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the raw `token_logprobs` of the fp32 logits `hidden @ weight.T`, in bounded memory."""
    check("hidden", hidden, ("T", "H"), FLOATS)
    check_dense_rows("hidden", hidden)
    check("weight", weight, ("V", hidden.shape[1]), (hidden.dtype,), hidden.device)
    check_dense_rows("weight", weight)
    check("tokens", tokens, (hidden.shape[0],), INDICES, hidden.device)
    vocab_size = weight.shape[0]
    if vocab_size < 1 or vocab_size > MAX_VOCAB:
        raise ValueError(f"weight must have 1 to {MAX_VOCAB} rows, got {vocab_size}")
    return _allocate_logprobs(hidden, vocab_size, num_logprobs, "raw")


def apply_temperature(logits: Tensor, temperature: Tensor) -> Tensor:
    """Return `logits / temperature` in fp32. Greedy rows are only converted to fp32."""
    check_rows("logits", logits, temperature=temperature)
    return logits.new_empty(logits.shape, dtype=torch.float32)


def apply_top_k_top_p(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Return `logits` with -inf for the tokens that `sample` filters out at temperature 1."""
    check_rows("logits", logits, top_k=top_k, top_p=top_p)
    return logits.new_empty(logits.shape)


def gumbel_sample(probs: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Sample in proportion to the weights `probs` [B, V]. `temperature` only marks greedy rows."""
    check_rows("probs", probs, temperature=temperature, seeds=seeds, positions=positions)
    return probs.new_empty(probs.shape[0], dtype=torch.int64)
