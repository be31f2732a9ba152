"""PEFT adapters, and accelerate's mixed-precision wrapper."""

import types

import pytest
import torch

from tests.hf.generation_helpers import (
    assert_matches_transformers,
    generate_with_hotloop,
    generate_with_transformers,
)

peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")

LORA = dict(task_type="CAUSAL_LM", r=4, init_lora_weights=False, lora_dropout=0.5)
PROMPT_LEARNING = dict(task_type="CAUSAL_LM", num_virtual_tokens=4)


@pytest.mark.parametrize(
    ("config", "fallback_reason"),
    [
        (peft.LoraConfig(target_modules="all-linear", **LORA), None),
        (
            peft.LoraConfig(
                target_modules=["embed_tokens", "v_proj"], modules_to_save=["lm_head"], **LORA
            ),
            None,
        ),
        (peft.LoraConfig(use_dora=True, **LORA), "LoRA variant"),
        (peft.PromptTuningConfig(**PROMPT_LEARNING), "prepare_inputs_for_generation"),
        (peft.PrefixTuningConfig(**PROMPT_LEARNING), "prepare_inputs_for_generation"),
    ],
    ids=["lora", "lora-embedding-and-head", "dora", "prompt-tuning", "prefix-tuning"],
)
def test_adapter_matches_transformers(model, config, fallback_reason):
    base_sequences = generate_with_transformers(model)
    peft_model = peft.get_peft_model(model, config).eval()
    output = assert_matches_transformers(peft_model, fallback_reason)
    assert not torch.equal(output.sequences, base_sequences)


def test_per_row_adapter_names(model):
    peft_model = peft.get_peft_model(model, peft.LoraConfig(**LORA), "first")
    peft_model.add_adapter("second", peft.LoraConfig(**LORA))
    adapter_names = ["second", "__base__", "first"]
    assert_matches_transformers(peft_model.eval(), "hook", adapter_names=adapter_names)


def test_disabled_adapter_gives_the_base_model(model):
    expected = generate_with_transformers(model)
    peft_model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    with peft_model.disable_adapter():
        assert torch.equal(generate_with_hotloop(peft_model), expected)


def test_prefix_tuning_rejects_an_fp8_cache(model):
    peft_model = peft.get_peft_model(model, peft.PrefixTuningConfig(**PROMPT_LEARNING))
    with pytest.raises(NotImplementedError, match="kv_cache_dtype='fp8'"):
        generate_with_hotloop(peft_model, kv_cache_dtype="fp8")


def test_mixed_precision_wrapper_keeps_the_paged_path(model):
    """`Accelerator.prepare` wraps `forward` in this way."""
    options = dict(return_dict_in_generate=True, output_logits=True)
    fp32_logits = generate_with_transformers(model, **options).logits[0]
    forward = torch.autocast(model.device.type, torch.bfloat16)(type(model).forward)
    model.forward = types.MethodType(accelerate.utils.convert_outputs_to_fp32(forward), model)
    output = generate_with_hotloop(model, **options)
    assert output.fallback_reason is None
    assert 1e-4 < (output.logits[0] - fp32_logits).norm() / fp32_logits.norm() < 0.05
