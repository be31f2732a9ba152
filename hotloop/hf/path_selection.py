"""Decide whether the paged path computes the same logits as transformers for a call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from hotloop.compat import transformers_internals
from hotloop.fake_impls.attention import MAX_HEAD_SIZE
from hotloop.fake_impls.checks import FLOATS
from hotloop.hf.model_inspection import find_user_code

# The tests compare each with transformers. In these model types, only attention mixes tokens, and
# the arguments of the attention function fully describe its mask.
ARCHITECTURES = (
    "cohere",
    "gemma",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)
# transformers' cache applies a config's `sliding_window` to any model type, but only these pass it
# to the attention function.
_SLIDING_WINDOW_ARCHITECTURES = "gemma3_text", "mistral", "phi3", "qwen2", "qwen3", "smollm3"
# The frequencies of the other RoPE types depend on the longest row.
_STATIC_ROPE_TYPES = "default", "linear", "llama3", "yarn"
_FALLBACK_CONFIG_FLAGS = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "output_attentions",
    "output_hidden_states",
    "use_bidirectional_attention",
)
_FALLBACK_GENERATION_FLAGS = "output_attentions", "output_hidden_states", "prefill_chunk_size"
_FALLBACK_CACHE_IMPLEMENTATIONS = "quantized", "offloaded", "offloaded_static"

# transformers renamed `past_key_values` to `cache` between 5.17 and 5.27.
CACHE_NAME = (
    "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
)
_PAGED_MODEL_KWARGS = (
    "attention_mask",
    "inputs_embeds",
    "logits_to_keep",
    "position_ids",
    "use_cache",
    CACHE_NAME,
)


def find_fallback_reason(
    model: Any, input_ids: Tensor, config: Any, model_kwargs: Mapping[str, Any]
) -> str | None:
    """Name a feature of the call that the paged path does not implement, or return None."""
    return (
        _find_model_feature(model)
        or find_user_code(model)
        or find_cache_feature(config, model_kwargs)
        or _find_argument_feature(config, model_kwargs)
        or _find_prompt_feature(model, input_ids, model_kwargs)
    )


def find_cache_feature(config: Any, model_kwargs: Mapping[str, Any]) -> str | None:
    """Name the argument that selects a KV cache which hotloop's cannot replace, or return None."""
    if transformers_internals.is_user_cache(model_kwargs.get(CACHE_NAME)):
        return f"a user-supplied cache ({CACHE_NAME})"
    if config.cache_implementation in _FALLBACK_CACHE_IMPLEMENTATIONS:
        return f"cache_implementation={config.cache_implementation!r}"
    return None


def get_prompt_mask(input_ids: Tensor, model_kwargs: Mapping[str, Any]) -> Tensor:
    """Return the attention mask as booleans. transformers omits a mask that has no zeros."""
    if (mask := model_kwargs.get("attention_mask")) is not None:
        return mask.bool()
    return input_ids.new_ones(_get_prompt_shape(input_ids, model_kwargs), dtype=torch.bool)


def _get_prompt_shape(input_ids: Tensor, model_kwargs: Mapping[str, Any]) -> torch.Size:
    inputs_embeds = model_kwargs.get("inputs_embeds")
    return input_ids.shape if inputs_embeds is None else inputs_embeds.shape[:2]


def _find_model_feature(model: Any) -> str | None:
    config = model.config
    if config.model_type not in ARCHITECTURES:
        return f"model_type={config.model_type!r}"
    for name in _FALLBACK_CONFIG_FLAGS:
        if value := getattr(config, name, None):
            return f"{name}={value}"
    if not getattr(config, "is_causal", True):
        return "is_causal=False"
    if config.model_type not in _SLIDING_WINDOW_ARCHITECTURES and _has_sliding_window(config):
        return f"sliding_window with model_type={config.model_type!r}"
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in rope_parameters.values() if isinstance(value, dict)]
    for parameters in [rope_parameters, *per_layer_type]:
        if parameters.get("rope_type", "default") not in _STATIC_ROPE_TYPES:
            return f"rope_type={parameters['rope_type']!r}"
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim > MAX_HEAD_SIZE:
        return f"head_dim={head_dim}"
    if model.dtype not in FLOATS:
        return f"dtype={model.dtype}"
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        return f"weights on {', '.join(sorted(map(str, devices)))}"
    return None


def _has_sliding_window(config: Any) -> bool:
    return any(DynamicCache(config=config).is_sliding)


def _find_argument_feature(config: Any, model_kwargs: Mapping[str, Any]) -> str | None:
    for name in _FALLBACK_GENERATION_FLAGS:
        if getattr(config, name):
            return name
    for name, value in model_kwargs.items():
        if name not in _PAGED_MODEL_KWARGS and value is not None:
            return name
    # transformers supplies an integer if the model accepts the argument.
    if not isinstance(model_kwargs.get("logits_to_keep"), int):
        return "logits_to_keep"
    return None


def _find_prompt_feature(
    model: Any, input_ids: Tensor, model_kwargs: Mapping[str, Any]
) -> str | None:
    mask = get_prompt_mask(input_ids, model_kwargs)
    prompt_shape = _get_prompt_shape(input_ids, model_kwargs)
    if 0 in prompt_shape or mask.shape != prompt_shape:
        raise ValueError(
            "the prompts must be non-empty and have the shape of attention_mask, "
            f"got {list(prompt_shape)} and {list(mask.shape)}"
        )
    if not mask[:, -1].all():
        return "right padding"
    # transformers counts padding toward the window, but the paged cache does not store padding.
    if (mask[:, :-1] & ~mask[:, 1:]).any() and _has_sliding_window(model.config):
        return "interior padding with a sliding window"
    position_ids = model_kwargs.get("position_ids")
    if position_ids is None or position_ids.shape not in (mask.shape, mask[:1].shape):
        return "position_ids without one entry per prompt token"
    # transformers can interpret a discontinuity as the boundary between two packed sequences.
    offsets = position_ids.to(mask.device) - mask.cumsum(1)
    if (mask & (offsets != offsets[:, -1:])).any():
        return "non-consecutive position_ids"
    return None
