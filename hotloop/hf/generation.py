"""The `custom_generate` function for transformers' `generate`."""

import functools
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from hotloop import ops
from hotloop.compat import transformers_internals
from hotloop.hf.fallback_decoder import FallbackDecoder, resolve_synced_gpus
from hotloop.hf.fp8_cache import Fp8Cache
from hotloop.hf.generation_state import GenerationState
from hotloop.hf.paged_decoder import PagedDecoder
from hotloop.hf.path_selection import (
    ARCHITECTURES,
    CACHE_NAME,
    find_cache_feature,
    find_fallback_reason,
)
from hotloop.hf.sampling import TokenSampler, make_seed_tensor
from hotloop.hf.validation import make_unsupported_error, validate_decoding_mode

logger = logging.getLogger(__name__)


@dataclass
class Output(GenerateDecoderOnlyOutput):
    """transformers' output, plus each row's seed and logprobs."""

    seeds: Tensor | None = None
    logprobs: ops.Logprobs | None = None
    fallback_reason: str | None = None  # None if the call ran on the paged path


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Sequence[Any],
    stopping_criteria: Sequence[Any],
    generation_config: Any,
    seeds: Sequence[int] | Tensor | None = None,
    logprobs: int | None = None,
    logprobs_mode: str = "raw",
    kv_cache_dtype: str = "auto",
    **model_kwargs: Any,
) -> Tensor | Output:
    """Pass this as `model.generate(..., custom_generate=hotloop.hf.generate)`, which also takes:

    - `seeds`: one integer for each sequence returned.
    - `logprobs`: 0 for each sampled token's, or n for the top n as well. An `Output` is returned.
    - `logprobs_mode`: "raw" is before all logits processors, "processed" after them.
    - `kv_cache_dtype`: "auto" for the model's dtype, or "fp8".
    """
    config = generation_config
    streamer, synced_gpus = transformers_internals.get_withheld_arguments()
    try:
        validate_decoding_mode(model, config)
        if kv_cache_dtype not in ("auto", "fp8"):
            raise ValueError(f"kv_cache_dtype must be 'auto' or 'fp8', got {kv_cache_dtype!r}")
        # The sampling ops run only on these device types.
        device = model.device if model.device.type in ("cpu", "cuda") else torch.device("cpu")
        seed_tensor = make_seed_tensor(seeds, len(input_ids), config.do_sample).to(device)
        sampler = TokenSampler(logits_processor, config, seed_tensor, logprobs, logprobs_mode)
        state = GenerationState(input_ids, stopping_criteria, config, streamer, device)
        synced_gpus = resolve_synced_gpus(model, synced_gpus)
        if synced_gpus:
            fallback_reason: str | None = "synced_gpus"
        else:
            fallback_reason = find_fallback_reason(model, input_ids, config, model_kwargs)
        use_fp8 = kv_cache_dtype == "fp8"
        if use_fp8 and not isinstance(model_kwargs.get(CACHE_NAME), Fp8Cache):
            _install_fp8_cache(model, config, model_kwargs)
        decoder: PagedDecoder | FallbackDecoder
        if fallback_reason is None:
            decoder = PagedDecoder(model, config, model_kwargs, use_fp8)
        else:
            _log_fallback_once(fallback_reason)
            decoder = FallbackDecoder(model, config, model_kwargs, synced_gpus, device)
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            model_outputs = decoder.generate(sampler, state)
    finally:
        if streamer is not None:
            streamer.end()

    if decoder.saturated_count is not None and (count := int(decoder.saturated_count)):
        message = f"the FP8 cache clipped {count} values: kv_cache_dtype='auto' avoids clipping"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if not config.return_dict_in_generate and logprobs is None:
        return state.sequences
    return Output(
        sequences=state.sequences,  # type: ignore[arg-type]
        scores=state.get_step_outputs("scores"),
        logits=state.get_step_outputs("logits"),
        seeds=seed_tensor,
        logprobs=state.stack_logprobs(),
        fallback_reason=fallback_reason,
        **model_outputs,
    )


def _install_fp8_cache(model: Any, config: Any, model_kwargs: dict[str, Any]) -> None:
    """Replace the empty cache that transformers created. With `use_cache=False` there is none."""
    if model.config.model_type not in ARCHITECTURES:
        raise make_unsupported_error(
            f"kv_cache_dtype='fp8' with model_type={model.config.model_type!r}"
        )
    if cache_feature := find_cache_feature(config, model_kwargs):
        raise make_unsupported_error(f"kv_cache_dtype='fp8' with {cache_feature}")
    if model_kwargs.get(CACHE_NAME) is not None:
        model_kwargs[CACHE_NAME] = Fp8Cache(model.config)


@functools.lru_cache(maxsize=256)
def _log_fallback_once(reason: str) -> None:
    logger.warning(
        "hotloop.hf.generate runs this call at the speed of transformers' own loop, because its "
        "paged attention and CUDA graph do not support %s",
        reason,
    )
