"""`load_weights` takes a trainer's module, with its wrappers and its LoRA adapters."""

import copy

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from hotloop.models import parse_config, random_model
from tests.models.model_helpers import (
    QWEN3_MOE,
    add_lora_adapter,
    assert_logits_match,
    assert_parameters_equal,
    create_reference_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def create_model(reference, **options):
    return random_model(parse_config(reference.config.to_dict()), dtype=torch.float32, **options)


def assert_load_matches(trainer_model):
    state = copy.deepcopy(trainer_model.state_dict())
    model = create_model(trainer_model)
    assert model.load_weights(trainer_model) == model.get_weight_names()
    torch.testing.assert_close(trainer_model.state_dict(), state, atol=0, rtol=0)
    assert_logits_match(model, trainer_model)


def assert_load_is_rejected(trainer_model, message, source=None):
    model = create_model(trainer_model)
    with pytest.raises(ValueError, match=message):
        model.load_weights(source or trainer_model)
    assert_parameters_equal(model, create_model(trainer_model))
    assert model.weights_version == 0


@pytest.mark.parametrize("convert", [lambda module: module, torch.nn.Module.named_parameters])
def test_wrapper_names_are_removed(convert):
    reference = create_reference_model(head_dim=8, tie_word_embeddings=True)
    reference.model.layers[0] = checkpoint_wrapper(reference.model.layers[0])
    wrapped = torch.compile(torch.nn.ModuleDict(dict(module=reference)), backend="eager")
    model = create_model(reference)
    assert model.load_weights(convert(wrapped)) == model.get_weight_names()
    assert_logits_match(model, reference)


def test_the_names_of_partial_updates_add_up_to_all_weight_names():
    reference = create_reference_model("qwen3_moe", **QWEN3_MOE)
    model = create_model(reference)
    missing_names = model.get_weight_names()
    assert model.load_weights({}) == set()
    for pair in reference.state_dict().items():
        names = model.load_weights([pair])
        assert names and names <= missing_names
        missing_names -= names
    assert not missing_names


@pytest.mark.parametrize(
    "options",
    [
        dict(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"down_proj": 11}),
        dict(target_modules=["embed_tokens", "lm_head", "k_proj"]),
        dict(modules_to_save=["lm_head", "input_layernorm"]),
    ],
)
def test_lora_is_merged_without_changing_the_trainer(options):
    assert_load_matches(add_lora_adapter(create_reference_model(head_dim=8), **options))


def test_active_merged_and_disabled_adapters_follow_the_forward_pass():
    trainer_model = add_lora_adapter(create_reference_model(head_dim=8))
    add_lora_adapter(trainer_model, "second", target_modules=["q_proj", "up_proj"], r=2)
    assert_load_matches(trainer_model)
    trainer_model.base_model.set_adapter(["default", "second"])
    assert_load_matches(trainer_model)
    trainer_model.merge_adapter(["second"])
    assert_load_matches(trainer_model)
    trainer_model.base_model.disable_adapter_layers()
    assert_load_matches(trainer_model)


def test_a_disabled_adapter_uses_the_original_of_a_saved_module():
    trainer_model = add_lora_adapter(
        create_reference_model(head_dim=8), modules_to_save=["lm_head"]
    )
    with trainer_model.disable_adapter():
        assert_load_matches(trainer_model)


def test_tied_layers_accept_only_tied_adapters():
    def create_trainer_model(**options):
        reference = create_reference_model(head_dim=8, tie_word_embeddings=True)
        return add_lora_adapter(reference, target_modules=["embed_tokens"], **options)

    assert_load_is_rejected(create_trainer_model(), "are one parameter")
    assert_load_matches(create_trainer_model(ensure_weight_tying=True))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["up_proj"], use_dora=True), "use_dora"),
        (peft.LoraConfig(target_modules=["q_proj"], lora_bias=True), "lora_bias"),
        (peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]), "TrainableTok"),
        (peft.LoraConfig(target_modules=[], target_parameters=["up_proj.weight"]), "ParamWrapper"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
    ],
)
def test_other_peft_methods_are_rejected_by_name(config, message):
    reference = create_reference_model(head_dim=8, attention_bias=True)
    assert_load_is_rejected(peft.get_peft_model(reference, config), message)


def test_a_peft_state_dict_is_rejected():
    trainer_model = add_lora_adapter(create_reference_model(head_dim=8))
    assert_load_is_rejected(trainer_model, "pass the model itself", trainer_model.state_dict())


def test_a_factor_of_the_wrong_shape_changes_nothing():
    trainer_model = add_lora_adapter(create_reference_model(head_dim=8))
    layer = trainer_model.base_model.model.model.layers[1].mlp.down_proj
    layer.lora_A["default"] = torch.nn.Linear(5, 4, bias=False)
    assert_load_is_rejected(trainer_model, "LoRA factors of model.layers.1.mlp.down_proj")


@pytest.mark.gpu
def test_lora_is_merged_on_the_gpu():
    trainer_model = add_lora_adapter(create_reference_model(head_dim=8))
    expected = create_model(trainer_model)
    expected.load_weights(trainer_model)
    model = create_model(trainer_model, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        model.load_weights(trainer_model.cuda())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), check_device=False)
