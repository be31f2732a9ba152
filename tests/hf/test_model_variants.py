"""Model types, configs and user code in a model: the tokens, and the path that produces them."""

import copy
import functools
import types

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import hotloop
from tests.hf.generation_helpers import (
    FULL_OUTPUT,
    PROMPTS,
    assert_matches_transformers,
    assert_outputs_match,
    generate_with_hotloop,
    generate_with_transformers,
    make_model,
)


@pytest.mark.parametrize("model_type", hotloop.hf.ARCHITECTURES)
def test_architectures_run_on_the_paged_path(model_type, device):
    assert_matches_transformers(make_model(device, model_type))


@pytest.mark.parametrize(
    ("model_type", "settings", "fallback_reason"),
    [
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), None),
        ("gpt2", dict(scale_attn_weights=False), None),
        ("llama", dict(rope_parameters=dict(rope_type="yarn", factor=2.0)), None),
        ("llama", dict(attn_implementation="eager"), None),
        ("gemma2", {}, "model_type='gemma2'"),
        ("gemma3_text", dict(attn_logit_softcapping=5.0), "attn_logit_softcapping"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("llama", dict(is_causal=False), "is_causal"),
        ("llama", dict(sliding_window=5), "sliding_window"),
        ("llama", dict(head_dim=272), "head_dim"),
        ("llama", dict(dtype=torch.float64), "dtype"),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0)), "rope_type"),
    ],
    ids=str,
)
def test_model_configs_match_transformers(model_type, settings, fallback_reason, device):
    assert_matches_transformers(make_model(device, model_type, **settings), fallback_reason)


def test_recurrent_model_matches_transformers():
    """This runs on the CPU, because on a GPU transformers downloads kernels for Mamba."""
    assert_matches_transformers(make_model("cpu", "mamba"), "model_type='mamba'")


def test_encoder_decoder_model_is_rejected():
    config = transformers.T5Config(
        vocab_size=96, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    with pytest.raises(NotImplementedError, match="encoder-decoder"):
        generate_with_hotloop(transformers.T5ForConditionalGeneration(config))


def add_last_position_hook(model, _):
    def steer(module, args, hidden_states):
        hidden_states[:, -1] += torch.linspace(-5, 5, 32, device=hidden_states.device)

    model.model.layers[0].register_forward_hook(steer)


def add_stateful_hook(model, _):
    """A replayed CUDA graph would not run the Python that advances the counter."""
    call_count = 0

    def negate_from_sixth_step(module, args):
        nonlocal call_count
        call_count += 1
        return (-args[0],) if (call_count - 1) % 12 >= 5 else None

    model.lm_head.register_forward_pre_hook(negate_from_sixth_step)


def add_attention_mask_hook(model, _):
    def remove_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    model.model.layers[1].self_attn.register_forward_pre_hook(remove_mask, with_kwargs=True)


class RowScale(nn.Module):
    def forward(self, x):
        return x * x.new_tensor([1, -2, 3])[:, None, None]


def add_per_row_module(model, _):
    attention = model.model.layers[0].self_attn
    attention.v_proj = nn.Sequential(attention.v_proj, RowScale())


def replace_activation(model, _):
    model.model.layers[0].mlp.act_fn = RowScale()


def patch_instance_forward(model, _):
    norm = model.model.norm
    norm.forward = lambda x, forward=norm.forward: RowScale()(forward(x))


def patch_class_forward(model, monkeypatch):
    mlp_class = type(model.model.layers[0].mlp)
    original_forward = mlp_class.forward

    @functools.wraps(original_forward)
    def forward(self, x):
        return RowScale()(original_forward(self, x))

    monkeypatch.setattr(mlp_class, "forward", forward)


def patch_model_forward(model, _):
    @functools.wraps(type(model).forward)
    def forward(self, **kwargs):
        outputs = type(self).forward(self, **kwargs)
        outputs.logits = RowScale()(outputs.logits)
        return outputs

    model.forward = types.MethodType(forward, model)


def patch_input_preparation(model, _):
    original_prepare = model.prepare_inputs_for_generation

    @functools.wraps(original_prepare)
    def prepare_inputs(input_ids, **kwargs):
        return original_prepare(95 - input_ids, **kwargs)

    model.prepare_inputs_for_generation = prepare_inputs


def register_custom_attention(model, _):
    def attend(module, query, key, value, mask, **kwargs):
        return sdpa_attention_forward(module, -query, key, value, mask, **kwargs)

    transformers.AttentionInterface.register("negated_query", attend)
    model.set_attn_implementation("negated_query")


def replace_layer_with_deep_copy(model, _):
    """The copy has its own config, which selects its attention function."""
    model.model.layers[1] = copy.deepcopy(model.model.layers[1])
    model.model.layers[1].mlp.down_proj.weight.neg_()


@pytest.mark.parametrize(
    ("customize", "fallback_reason"),
    [
        (add_last_position_hook, "hook on module 'model.layers.0'"),
        (add_stateful_hook, "hook on module 'lm_head'"),
        (add_attention_mask_hook, "hook on module 'model.layers.1.self_attn'"),
        (add_per_row_module, "v_proj"),
        (replace_activation, "class RowScale"),
        (patch_instance_forward, "forward method on module 'model.norm'"),
        (patch_class_forward, "class LlamaMLP"),
        (patch_model_forward, "custom forward"),
        (patch_input_preparation, "prepare_inputs_for_generation"),
        (register_custom_attention, "attn_implementation='negated_query'"),
        (replace_layer_with_deep_copy, "separate config"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_user_code_takes_effect(model, monkeypatch, customize, fallback_reason):
    unmodified = generate_with_hotloop(model)
    customize(model, monkeypatch)
    assert not torch.equal(
        assert_matches_transformers(model, fallback_reason).sequences, unmodified
    )


def test_global_hook_takes_effect(model):
    def scale_rows(module, args, output):
        return RowScale.forward(module, output) if module is model.lm_head else None

    with nn.modules.module.register_module_forward_hook(scale_rows):
        assert_matches_transformers(model, "global forward hook")


def test_hooks_that_transformers_leaves_registered_keep_the_paged_path(model):
    model(torch.tensor(PROMPTS, device=model.device), output_hidden_states=True)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    assert_matches_transformers(model)


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    return model


def compile_in_place(model):
    for module in model, *model.model.layers:
        module.compile(backend="eager", fullgraph=True)
    return model


def compile_module(model):
    return torch.compile(model, backend="eager", fullgraph=True)


@pytest.mark.parametrize("compile_model", [compile_forward, compile_in_place, compile_module])
def test_compiled_model_runs_on_the_paged_path(model, compile_model):
    expected = generate_with_transformers(model, **FULL_OUTPUT)
    assert_outputs_match(generate_with_hotloop(compile_model(model), **FULL_OUTPUT), expected)


def test_fallback_reason_is_logged_once(model, caplog):
    model.model.rarely_used_name = RowScale()
    for _ in range(2):
        generate_with_hotloop(model, max_new_tokens=1)
    assert caplog.text.count("rarely_used_name") == 1
