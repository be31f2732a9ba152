"""A PEFT adapter directory loads as its base model with the adapter merged."""

import shutil
import sys

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hotloop import LLM, SamplingParams
from hotloop.models import Checkpoint, load_model
from tests.models.model_helpers import (
    add_lora_adapter,
    assert_logits_match,
    create_reference_model,
    create_word_tokenizer,
    edit_json,
    save_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def save_adapter(tmp_path, tied=False, **options):
    """Save a base model in `base` and an adapter in `adapter`, and return the PEFT model."""
    base = create_reference_model(head_dim=8, tie_word_embeddings=tied, attention_bias=True)
    base.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft_model = add_lora_adapter(base, **options)
    peft_model.save_pretrained(tmp_path / "adapter")
    return peft_model


@pytest.mark.parametrize(
    "options",
    [
        dict(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={r"1\.mlp\.down_proj": 11}),
        dict(target_modules="all-linear", modules_to_save=["input_layernorm"]),
        dict(target_modules=r".*\.[kq]_proj", exclude_modules=["k_proj"], bias="all"),
        dict(layers_to_transform=1, lora_dropout=0.1),
        dict(target_modules=["embed_tokens", "lm_head"]),
    ],
)
def test_logits_match_peft(tmp_path, options):
    peft_model = save_adapter(tmp_path, **options)
    assert_logits_match(load_model(tmp_path / "adapter"), peft_model)


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        (dict(target_modules=["embed_tokens"]), False),
        (dict(target_modules=["lm_head"]), False),
        (dict(modules_to_save=["lm_head"]), False),
        (dict(modules_to_save=["embed_tokens"]), False),
        (dict(target_modules=["embed_tokens"], ensure_weight_tying=True), True),
        (dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True), True),
    ],
)
def test_a_tied_head_is_untied_if_the_adapter_separates_it(tmp_path, options, stays_tied):
    peft_model = save_adapter(tmp_path, tied=True, **options)
    model = load_model(tmp_path / "adapter")
    assert model.config.tied_head == stays_tied
    assert_logits_match(model, peft_model)


def test_the_merge_precedes_quantization(tmp_path):
    save_adapter(tmp_path).merge_and_unload().save_pretrained(tmp_path / "merged")
    actual = load_model(tmp_path / "adapter", quantization="w8a8")
    expected = load_model(tmp_path / "merged", quantization="w8a8")
    assert any(weight.dtype == torch.int8 for weight in actual.parameters())
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_an_adapter_may_share_the_directory_of_its_base(tmp_path):
    peft_model = save_adapter(tmp_path)
    peft_model.save_pretrained(tmp_path / "base")
    assert_logits_match(load_model(tmp_path / "base"), peft_model)
    with pytest.raises(ValueError, match="holds another adapter"):
        load_model(tmp_path / "adapter")


def test_an_adapter_and_its_base_may_be_hub_ids(tmp_path, monkeypatch):
    peft_model = save_adapter(tmp_path)
    config_path = tmp_path / "adapter" / "adapter_config.json"
    edit_json(config_path, base_model_name_or_path="example/base", revision="old")
    for name, revision in ("base", "old"), ("adapter", "main"):
        repository = tmp_path / f"models--example--{name}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / revision).write_text("a" * 40)
        shutil.copytree(tmp_path / name, repository / "snapshots" / ("a" * 40))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_logits_match(load_model("example/adapter"), peft_model)


def test_the_tokenizer_and_generation_config_of_the_adapter_take_precedence(tmp_path):
    save_adapter(tmp_path)
    for name, token_count in ("base", 20), ("adapter", 30):
        create_word_tokenizer(token_count).save_pretrained(tmp_path / name)
        transformers.GenerationConfig(eos_token_id=token_count).save_pretrained(tmp_path / name)
        checkpoint = Checkpoint(tmp_path / "adapter")
        assert len(checkpoint.load_tokenizer()) == token_count
        assert checkpoint.generation_config["eos_token_id"] == token_count


def test_llm_generates_the_tokens_of_peft(tmp_path):
    peft_model = save_adapter(tmp_path)
    prompt = [5, 6, 7]
    expected = peft_model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
    with LLM(tmp_path / "adapter", device="cpu", kv_cache_tokens=64) as llm:
        [completion] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=6))
    assert prompt + completion.token_ids == expected[0].tolist()


def test_loading_does_not_need_peft(tmp_path, monkeypatch):
    peft_model = save_adapter(tmp_path)
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "peft"]:
            patch.setitem(sys.modules, name, None)
        model = load_model(tmp_path / "adapter")
    assert_logits_match(model, peft_model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(peft_type="IA3"), "peft_type='IA3'"),
        (dict(task_type="SEQ_CLS"), "task_type"),
        (dict(use_dora=True), "use_dora=True"),
        (dict(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (dict(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (dict(future_option=2), "future_option=2"),
        (dict(base_model_name_or_path=None), "base_model_name_or_path"),
        (dict(r=8), "have rank 4"),
        (dict(lora_alpha="6"), "lora_alpha"),
        (dict(alpha_pattern={"(": 1}), "alpha_pattern"),
        (dict(target_modules=["q_proj"]), "do not select"),
        (dict(layers_to_transform=[0]), "layers.1.* do not select"),
    ],
)
def test_unsupported_settings_are_rejected_by_name(tmp_path, changes, message):
    save_adapter(tmp_path)
    edit_json(tmp_path / "adapter" / "adapter_config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (f"{Q_PROJ}.lora_magnitude_vector", (32,), "lora_magnitude_vector"),
        (f"{Q_PROJ}.lora_embedding_A", (4, 32), "lora_embedding_A"),
        (f"{Q_PROJ}.lora_A.weight", None, "only one LoRA factor"),
        (f"{Q_PROJ}.lora_B.weight", (1, 4), "need a float weight of shape"),
        ("base_model.model.lm_head.weight", (100, 32), r"lm_head.weight has shape \[100, 32\]"),
    ],
)
def test_unsupported_tensors_are_rejected_by_name(tmp_path, name, shape, message):
    save_adapter(tmp_path)
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = {key: tensor for key, tensor in load_file(path).items() if key != name}
    save_tensors(path, tensors | ({name: torch.ones(shape)} if shape else {}))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "adapter")
