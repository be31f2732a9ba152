"""Errors for the models, settings and prompts that `generate` cannot run."""

from typing import Any

from torch import Tensor

from hotloop.compat import transformers_internals

# A draft model or prompt lookup only accelerates decoding, so plain decoding gives the same result.
_SUPPORTED_MODES = "greedy_search", "sample", "assisted_generation"


def make_unsupported_error(feature: str) -> NotImplementedError:
    return NotImplementedError(f"hotloop.hf.generate does not implement {feature}")


def validate_decoding_mode(model: Any, config: Any) -> None:
    """Reject decoding that is not one sampled or greedy token per row and step."""
    if model.config.is_encoder_decoder:
        raise make_unsupported_error(
            f"encoder-decoder models (model_type={model.config.model_type!r})"
        )
    if transformers_internals.overrides_decode_loop(model):
        raise make_unsupported_error(f"the custom decode loop of {type(model).__name__}")
    if (config.num_beams or 1) > 1:
        raise make_unsupported_error(f"beam search (num_beams={config.num_beams})")
    mode = config.get_generation_mode().value
    if mode not in _SUPPORTED_MODES:
        raise make_unsupported_error(mode.replace("_", " "))
    if config.assistant_ensemble_weight is not None:
        raise make_unsupported_error(
            f"assistant_ensemble_weight={config.assistant_ensemble_weight}"
        )


def validate_token_ids(token_ids: Tensor, vocab_size: int) -> None:
    """On a GPU, an out-of-range embedding index would be a device-side assertion."""
    invalid_ids = token_ids[(token_ids < 0) | (token_ids >= vocab_size)]
    if len(invalid_ids):
        raise ValueError(f"input_ids must be from 0 to {vocab_size - 1}, got {int(invalid_ids[0])}")
