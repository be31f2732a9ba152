"""config.json is read as transformers reads it, and unsupported settings are rejected by name."""

import copy
import json

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hotloop.models import CacheSpec, parse_config, random_model
from tests.models.model_helpers import DEEPSEEK, QWEN3_MOE, TINY

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
LINEAR = dict(rope_type="linear", factor=2.5)


def parse_tiny_config(model_type="llama", **settings):
    return parse_config(TINY | dict(model_type=model_type) | settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(model_type="gpt2", architectures=["GPT2LMHeadModel"]), "gpt2.*GPT2LMHeadModel"),
        (dict(model_type=None), "model_type"),
        (dict(architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (dict(architectures=["OtherForCausalLM"], auto_map=dict(a="b")), "OtherForCausalLM"),
        (dict(architectures="LlamaForCausalLM"), "list of class names"),
        (dict(hidden_act="gelu"), "hidden_act='gelu'"),
        (dict(rope_scaling=dict(type="dynamic", factor=2)), "dynamic"),
        (dict(rope_parameters=dict(rope_type="longrope")), "longrope"),
        (dict(rope_parameters=dict(rope_type="llama3", factor=8)), "low_freq_factor"),
        (dict(rope_parameters=dict(full_attention={})), "full_attention"),
        (dict(rope_parameters=dict(partial_rotary_factor=0.5), rope_scaling=YARN), "partial_rot"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(rope_interleaved=True), "rope_interleaved"),
        (dict(is_causal=False), "is_causal"),
        (dict(sliding_window=16), "sliding_window"),
        (dict(layer_types=["full_attention", "linear_attention"]), "linear_attention"),
        (dict(model_type="qwen3", layer_types=["sliding_attention"] * 2), "a sliding_window"),
        (dict(quantization_config=dict(quant_method="awq")), "awq"),
        (dict(num_key_value_heads=3), "num_key_value_heads"),
        (dict(hidden_size="32"), "hidden_size"),
        (dict(vocab_size=None), "vocab_size"),
        (dict(rms_norm_eps=float("nan")), "rms_norm_eps"),
        (dict(dtype="float64"), "float64"),
        (dict(model_type="qwen3_moe", mlp_only_layers="0"), "mlp_only_layers"),
        (dict(model_type="qwen3_moe", num_experts=4), "num_experts_per_tok=8.*at most 4"),
        (dict(num_hidden_layers=10**9), "num_hidden_layers=1000000000.*at most 1024"),
        (dict(head_dim=10**10), "head_dim.*at most 4096"),
        (dict(vocab_size=10**30), "vocab_size.*at most"),
        (dict(model_type="qwen3_moe", num_experts=10**9), "num_experts.*at most 1024"),
        (dict(model_type="qwen3_moe", num_experts=1024, num_hidden_layers=1024), "at most 262144"),
    ],
)
def test_unsupported_settings_are_rejected_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        parse_tiny_config(**settings)


def test_errors_truncate_large_values():
    with pytest.raises(ValueError, match="hidden_act") as error:
        parse_tiny_config(hidden_act=["x" * 10_000] * 1000)
    assert len(str(error.value)) < 1000


@pytest.mark.parametrize(
    "settings",
    [
        dict(architectures=["FSDPLlamaForCausalLM"], auto_map=dict(a="b")),
        dict(architectures=["LLaMAForCausalLM"]),
        dict(architectures=["LlamaModel"]),
        dict(architectures=["SubclassForCausalLM"]),
        dict(max_position_embeddings=64.0),
        dict(sliding_window=None, rope_scaling=None, head_dim=None),
        dict(sliding_window=64),
    ],
)
def test_settings_without_an_effect_are_accepted(settings):
    assert parse_tiny_config(**settings) == parse_tiny_config()


def test_transformers_4_and_5_formats_are_equivalent():
    new = parse_tiny_config(rope_parameters=LLAMA3 | dict(rope_theta=100.0), dtype="float16")
    old = parse_tiny_config(rope_scaling=LLAMA3, rope_theta=100, torch_dtype="float16")
    assert old == new
    assert new.dtype == torch.float16


@pytest.mark.parametrize("scaling", [YARN, LLAMA3, LINEAR])
def test_rope_scaling_keeps_the_theta_of_rope_parameters(scaling):
    actual = parse_tiny_config(
        rope_parameters=dict(rope_type="default", rope_theta=1e6), rope_scaling=scaling
    )
    assert actual == parse_tiny_config(rope_parameters=scaling | dict(rope_theta=1e6))
    assert actual != parse_tiny_config(rope_parameters=scaling)


@pytest.mark.parametrize(
    "changes",
    [
        dict(factor=None),
        dict(beta_fast=0, beta_slow=None, attention_factor=None),
        dict(truncate=None),
        dict(truncate=False, mscale=0.5, mscale_all_dim=0),
    ],
)
def test_yarn_defaults_match_transformers(changes):
    settings = TINY | dict(head_dim=32, rope_parameters=YARN | dict(rope_theta=100.0) | changes)
    reference = transformers.LlamaConfig(**copy.deepcopy(settings))
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](reference)
    rotary = parse_tiny_config(**settings).rotary
    torch.testing.assert_close(torch.tensor(rotary.frequencies), frequencies, atol=0, rtol=1e-6)
    assert rotary.attention_factor == pytest.approx(attention_factor)


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        (None, 64),
        (LINEAR, 160),
        (LLAMA3, 64),
        (YARN, 128),
        (YARN | dict(factor=None), 64),
        (YARN | dict(original_max_position_embeddings=None), 256),
        (YARN | dict(factor=1.5), 64),
    ],
)
def test_context_length_follows_rope_scaling(scaling, expected):
    config = parse_tiny_config(rope_scaling=scaling)
    assert config.max_positions == expected
    assert len(random_model(config).cos_sin) == expected


def test_max_model_len_sizes_the_rope_table():
    config = parse_tiny_config(rope_scaling=YARN)
    model = random_model(config, max_model_len=100)
    assert model.config.max_positions == 100
    assert torch.equal(model.cos_sin, random_model(config).cos_sin[:100])
    for invalid in 0, 129, 10.0:
        with pytest.raises(ValueError, match=f"max_model_len .* of 128, got {invalid}"):
            random_model(config, max_model_len=invalid)


def test_a_rope_table_that_does_not_fit_names_max_model_len():
    config = parse_tiny_config(max_position_embeddings=2**31 - 1, head_dim=4096)
    with pytest.raises(MemoryError, match=r"RoPE table.*max_model_len"):
        random_model(config)
    assert len(random_model(config, max_model_len=8).cos_sin) == 8


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", dict(use_sliding_window=True, sliding_window=None, max_window_layers=0)),
        ("qwen2", dict(use_sliding_window=False, sliding_window=8, max_window_layers=0)),
        ("qwen3", dict(use_sliding_window=True, max_window_layers=1)),
        ("qwen3_moe", QWEN3_MOE | dict(use_sliding_window=True, max_window_layers=1)),
        ("qwen3_moe", QWEN3_MOE | dict(sliding_window=8)),
        ("mistral", {}),
        ("mistral", dict(sliding_window=None)),
        ("mistral", dict(sliding_window=8, layer_types=["full_attention", "sliding_attention"])),
    ],
)
def test_windows_match_transformers(model_type, settings, tmp_path):
    values = TINY | dict(model_type=model_type) | settings
    (tmp_path / "config.json").write_text(json.dumps(values))
    reference = transformers.AutoConfig.from_pretrained(tmp_path)
    layer_types = getattr(reference, "layer_types", None) or ["sliding_attention"] * 2
    expected = [reference.sliding_window if "sliding" in name else None for name in layer_types]
    assert list(parse_config(values).windows) == expected


def test_cache_specs_describe_each_layer():
    config = parse_tiny_config(
        "qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1
    )
    assert random_model(config).get_cache_specs() == [
        CacheSpec("full", 2, 8, None),
        CacheSpec("sliding_window", 2, 8, 5),
    ]
    latent_model = random_model(parse_tiny_config("deepseek_v2", **DEEPSEEK))
    assert latent_model.get_cache_specs() == [CacheSpec("latent", 1, 40, None)] * 3
