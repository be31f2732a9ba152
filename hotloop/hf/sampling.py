"""Token sampling, with transformers' logits warpers mapped to the arguments of `ops.sample`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from hotloop import ops

# In the reverse of the order in which transformers applies them.
_FUSED_WARPERS = (
    (transformers.MinPLogitsWarper, "min_p"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TemperatureLogitsWarper, "temperature"),
)


class SampleResult(NamedTuple):
    """One step's results. Fields that were not requested are None."""

    token_ids: Tensor  # -1 for a row whose scores define no distribution
    logits: Tensor | None
    scores: Tensor | None
    logprobs: ops.Logprobs | None


def make_seed_tensor(
    seeds: Sequence[int] | Tensor | None, row_count: int, do_sample: bool
) -> Tensor:
    """Return int64 seeds on the CPU. By default they come from torch's CPU generator."""
    if seeds is None:
        if not do_sample:  # as in transformers, greedy decoding leaves the generator unchanged
            return torch.zeros(row_count, dtype=torch.int64, device="cpu")
        return torch.randint(2**63 - 1, (row_count,), device="cpu")
    values = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    if not isinstance(values, Sequence) or any(type(seed) is not int for seed in values):
        raise TypeError(f"seeds must be a list of integers, got {seeds!r}")
    if len(values) != row_count:
        raise ValueError(
            f"seeds must have one entry for each of {row_count} sequences, got {len(values)}"
        )
    for seed in values:
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"seeds must be from -2**63 to 2**64 - 1, got {seed}")
    return torch.tensor([seed - 2**64 if seed >= 2**63 else seed for seed in values], device="cpu")


def _split_processors(
    processors: Sequence[Any], do_sample: bool
) -> tuple[list[Any], dict[str, Any]]:
    """Return the processors to run in Python, and `ops.sample` arguments for the trailing ones."""
    python_processors = list(processors)
    if not do_sample:
        return python_processors, {"temperature": 0.0}
    sample_arguments = {"temperature": 1.0}
    for warper_class, name in _FUSED_WARPERS:
        warper: Any = python_processors[-1] if python_processors else None
        if (
            type(warper) is warper_class
            and getattr(warper, "filter_value", -math.inf) == -math.inf
            and getattr(warper, "min_tokens_to_keep", 1) == 1
        ):
            sample_arguments[name] = getattr(python_processors.pop(), name)
    return python_processors, sample_arguments


class TokenSampler:
    """Samples each row's next token. `sample` is capturable if `python_processors` is empty."""

    def __init__(
        self,
        processors: Sequence[Any],
        config: Any,
        seeds: Tensor,
        num_logprobs: int | None,
        logprobs_mode: str,
    ) -> None:
        if num_logprobs is not None and (type(num_logprobs) is not int or num_logprobs < 0):
            raise ValueError(
                f"logprobs must be None or a non-negative integer, got {num_logprobs!r}"
            )
        if logprobs_mode not in ("raw", "processed"):
            raise ValueError(f"logprobs_mode must be 'raw' or 'processed', got {logprobs_mode!r}")
        python_processors, sample_arguments = _split_processors(processors, config.do_sample)
        self.python_processors: Any = transformers.LogitsProcessorList(python_processors)
        self._sample_arguments: dict[str, Any] = {
            name: torch.full_like(seeds, value, dtype=None if name == "top_k" else torch.float32)
            for name, value in sample_arguments.items()
        }
        self._is_greedy = not config.do_sample
        self._seeds = seeds
        self._rng_offsets = torch.zeros_like(seeds)
        self._num_logprobs = num_logprobs
        self._logprobs_mode = logprobs_mode
        self._output_logits = config.return_dict_in_generate and config.output_logits
        self._output_scores = config.return_dict_in_generate and config.output_scores

    def sample(self, logits: Tensor, sequences: Tensor | None = None) -> SampleResult:
        """Sample from `logits` [B, V]. Only `python_processors` read `sequences`."""
        scores = finite_scores = logits
        if self.python_processors:
            assert sequences is not None
            # transformers creates the processors' tensors on the device of `input_ids`.
            scores = logits.to(sequences.device, torch.float32, copy=True)
            scores = self.python_processors(sequences, scores).to(logits.device).contiguous()
            # A processor can force a token with +inf, which transformers' argmax accepts.
            max_score = torch.finfo(scores.dtype).max
            finite_scores = scores.clamp(max=max_score) if self._is_greedy else scores
        token_ids = ops.sample(
            finite_scores, seeds=self._seeds, positions=self._rng_offsets, **self._sample_arguments
        )
        self._rng_offsets += 1
        logprobs = None
        if self._num_logprobs is not None:
            logprobs = ops.token_logprobs(
                logits if self._logprobs_mode == "raw" else finite_scores,
                token_ids,
                num_logprobs=self._num_logprobs,
                mode=self._logprobs_mode,
                **self._sample_arguments,
            )
        return SampleResult(
            token_ids=token_ids,
            logits=logits.float() if self._output_logits else None,
            scores=self._apply_warpers(scores, token_ids) if self._output_scores else None,
            logprobs=logprobs,
        )

    def _apply_warpers(self, scores: Tensor, token_ids: Tensor) -> Tensor:
        """Return scores as transformers does: divided by the temperature, and -inf if filtered."""
        if self._is_greedy:
            return scores.float()
        arguments = self._sample_arguments
        scaled = ops.apply_temperature(scores, arguments["temperature"])
        filtered = ops.apply_top_k_top_p(scaled, arguments.get("top_k"), arguments.get("top_p"))
        if "min_p" in arguments:
            threshold = scaled.amax(1, keepdim=True) + arguments["min_p"].log()[:, None]
            filtered = filtered.masked_fill(scaled < threshold, -math.inf)
        # Rounding can shift a threshold by one token. The sampled token must stay unfiltered.
        sampled_index = token_ids.clamp(min=0)[:, None]
        return filtered.scatter(1, sampled_index, scaled.gather(1, sampled_index))
