"""Tiny models, and a comparison of `hotloop.hf.generate` with transformers' own loop."""

import torch
import transformers

import hotloop
from hotloop.hf.path_selection import CACHE_NAME
from tests.models.model_helpers import create_reference_model

PAD = 0
PROMPTS = [[PAD] * 6 + [7], [5, 9, 33, 2, 80, 41, 6], [PAD] * 3 + [11, 12, 13, 14]]
PROMPT_LENGTH = 7
SLIDING_WINDOW = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
MODEL_SETTINGS = {
    "gemma": dict(head_dim=8),
    "gemma2": dict(head_dim=8),
    "gemma3_text": dict(head_dim=8, **SLIDING_WINDOW),
    "gpt2": dict(num_key_value_heads=4),
    "granite": dict(attention_multiplier=0.5, logits_scaling=2.0),
    "mistral": dict(sliding_window=5),
    "phi3": dict(sliding_window=5),
    "qwen2": dict(use_sliding_window=True, **SLIDING_WINDOW),
    "qwen3": dict(head_dim=16, use_sliding_window=True, **SLIDING_WINDOW),
    "smollm3": dict(no_rope_layers=[1, 0], use_sliding_window=True, **SLIDING_WINDOW),
}
FULL_OUTPUT = dict(return_dict_in_generate=True, output_scores=True, output_logits=True)
SAMPLING = dict(do_sample=True, temperature=1.3, top_k=20, top_p=0.9, min_p=0.02)
TOLERANCE = dict(atol=1e-4, rtol=1e-4)


def make_model(device, model_type="llama", **settings):
    special_tokens = dict(pad_token_id=PAD, bos_token_id=None, eos_token_id=None)
    settings = special_tokens | MODEL_SETTINGS.get(model_type, {}) | settings
    return create_reference_model(model_type, **settings).to(device)


def generate_with_transformers(model, prompts=PROMPTS, **options):
    input_ids = torch.tensor(prompts, device=model.device)
    defaults = dict(
        input_ids=input_ids,
        attention_mask=(input_ids != PAD).long(),
        max_new_tokens=12,
        disable_compile=True,  # Inductor takes seconds per model
    )
    options = {name: value for name, value in (defaults | options).items() if value is not ...}
    return model.generate(**options)


def generate_with_hotloop(model, prompts=PROMPTS, **options):
    """An option whose value is `...` is omitted from the call."""
    return generate_with_transformers(
        model, prompts, custom_generate=hotloop.hf.generate, **options
    )


def assert_outputs_match(actual, expected, fallback_reason=None):
    """Also check the path: paged, or a fallback whose reason contains `fallback_reason`."""
    if fallback_reason is None:
        assert actual.fallback_reason is None, actual.fallback_reason
    else:
        assert fallback_reason in (actual.fallback_reason or ""), actual.fallback_reason
    assert actual.sequences.tolist() == expected.sequences.tolist()
    for field in "logits", "scores", "hidden_states", "attentions":
        torch.testing.assert_close(getattr(actual, field), getattr(expected, field), **TOLERANCE)
    actual_cache, expected_cache = getattr(actual, CACHE_NAME), getattr(expected, CACHE_NAME)
    assert type(actual_cache) is type(expected_cache)
    if isinstance(expected_cache, transformers.Cache) and hasattr(expected_cache.layers[0], "keys"):
        assert actual_cache.get_seq_length() == expected_cache.get_seq_length()


def assert_matches_transformers(model, fallback_reason=None, **options):
    actual = generate_with_hotloop(model, **FULL_OUTPUT | options)
    expected = generate_with_transformers(model, **FULL_OUTPUT | options)
    assert_outputs_match(actual, expected, fallback_reason)
    return actual
