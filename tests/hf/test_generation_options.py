"""Each `GenerationConfig` field and `generate` argument matches transformers or is rejected."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

import hotloop
from hotloop.hf.path_selection import CACHE_NAME
from tests.hf.generation_helpers import (
    FULL_OUTPUT,
    PAD,
    PROMPT_LENGTH,
    PROMPTS,
    TOLERANCE,
    assert_matches_transformers,
    assert_outputs_match,
    generate_with_hotloop,
    generate_with_transformers,
    make_model,
)

UNPADDED = [[5, 9, 33, 2], [8, 8, 70, 3]]
RIGHT_PADDED = [[3, 4, 5, 6], [7, 8, PAD, PAD]]
INTERIOR_PADDED = [[4, PAD, PAD, 8, 9], [PAD, 3, PAD, 5, 6]]
EOS_TOKEN_IDS = list(range(3, 96, 4))

# Greedy options that run on the paged path.
PAGED_OPTIONS = [
    dict(max_new_tokens=1),
    dict(max_new_tokens=2),
    dict(max_new_tokens=3),
    dict(max_new_tokens=..., max_length=10),
    dict(max_time=0.0),
    dict(eos_token_id=EOS_TOKEN_IDS, min_length=11),
    dict(eos_token_id=EOS_TOKEN_IDS, min_new_tokens=5),
    dict(eos_token_id=EOS_TOKEN_IDS, pad_token_id=None),
    dict(eos_token_id=-1, pad_token_id=None),
    dict(eos_token_id=1000, pad_token_id=1000),
    dict(eos_token_id=3, exponential_decay_length_penalty=(2, 2.0)),
    dict(input_ids=..., attention_mask=..., bos_token_id=4),
    dict(repetition_penalty=1.5),
    dict(encoder_repetition_penalty=2.0),
    dict(no_repeat_ngram_size=1),
    dict(encoder_no_repeat_ngram_size=1),
    dict(bad_words_ids=[[token_id] for token_id in range(1, 50)]),
    dict(suppress_tokens=list(range(50))),
    dict(begin_suppress_tokens=list(range(50))),
    dict(sequence_bias=[[[17], 3.0]]),
    dict(sequence_bias=[[[17], float("inf")]]),
    dict(forced_bos_token_id=5, prompts=[[3]]),
    dict(forced_eos_token_id=5),
    dict(renormalize_logits=True),
    dict(remove_invalid_values=True),
    dict(guidance_scale=2.0, prompts=UNPADDED[:1]),
    dict(watermarking_config=transformers.WatermarkingConfig(bias=4.0)),
    dict(prefix_allowed_tokens_fn=lambda row, _: [row + 1, 40, 50]),
    dict(use_cache=False),
    dict(cache_implementation="dynamic"),
    dict(cache_implementation="static", max_cache_len=32),
    dict(output_scores=False, output_logits=False),
    dict(logits_to_keep=0),
    dict(prompts=UNPADDED),
    dict(prompts=UNPADDED, attention_mask=...),
    dict(attention_mask=...),
    dict(prompts=INTERIOR_PADDED),
    dict(prompts=UNPADDED, position_ids=torch.arange(20, 24)[None]),
    dict(inputs_embeds=torch.linspace(-9, 9, 3 * 7 * 32).sin().view(3, 7, 32)),
    dict(inputs_embeds=torch.linspace(-9, 9, 3 * 7 * 32).sin().view(3, 7, 32), input_ids=...),
]
# Greedy options that run on the fallback path, and the reason that it reports.
FALLBACK_OPTIONS = [
    (dict(prompts=RIGHT_PADDED), "right padding"),
    (dict(prompts=RIGHT_PADDED, use_cache=False), "right padding"),
    (dict(prompts=RIGHT_PADDED, cache_implementation="static"), "right padding"),
    (dict(prompts=RIGHT_PADDED, eos_token_id=EOS_TOKEN_IDS, repetition_penalty=2.0), "padding"),
    (dict(output_hidden_states=True), "output_hidden_states"),
    (dict(prefill_chunk_size=3), "prefill_chunk_size"),
    (dict(is_causal=False), "is_causal"),
    (dict(prompts=UNPADDED, position_ids=torch.tensor([[0, 1, 0, 1]])), "position_ids"),
]
# The distribution of the first token is compared, because the random number generators differ.
SAMPLING_OPTIONS = [
    dict(temperature=0.6),
    dict(top_k=0),
    dict(top_k=1),
    dict(top_k=1000),
    dict(top_p=0.7),
    dict(top_p=0.0),
    dict(min_p=0.2),
    dict(top_h=0.5),
    dict(typical_p=0.6),
    dict(epsilon_cutoff=0.02),
    dict(eta_cutoff=0.02),
    dict(num_return_sequences=2, temperature=1.5, top_k=9, top_p=0.8, min_p=0.1),
]
UNSUPPORTED_OPTIONS = [
    (dict(num_beams=2, length_penalty=2.0, early_stopping=True), "beam search"),
    (dict(num_beams=2, num_beam_groups=2, diversity_penalty=1.0), "beam search"),
    (dict(force_words_ids=[[3]]), "constrained beam search"),
    (dict(constraints=[]), "constrained beam search"),
    (dict(penalty_alpha=0.5, top_k=4, low_memory=True), "contrastive search"),
    (dict(dola_layers="high"), "dola"),
    (dict(assistant_ensemble_weight=0.5), "assistant_ensemble_weight"),
    (dict(kv_cache_dtype="fp8", **{CACHE_NAME: transformers.DynamicCache()}), "user-supplied"),
]
# Fields that no table sets.
OTHER_FIELDS = {
    # Every sampling case, or every case, sets these.
    "do_sample",
    "disable_compile",
    "return_dict_in_generate",
    # These have their own tests.
    "output_attentions",
    "prompt_lookup_num_tokens",
    "stop_strings",
    "token_healing",
    # Assisted generation does not change the distribution.
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "is_assistant",
    "max_matching_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "speculation_type",
    "target_lookbehind",
    "use_mtp",
    # The decode loop of a decoder-only model does not read these, or only to compile.
    "cache_config",
    "compile_config",
    "continuous_batching_config",
    "decoder_start_token_id",
    "transformers_version",
}


def format_test_id(value):
    return "-".join(value) if isinstance(value, dict) else None


def move_tensors(options, device):
    return {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in options.items()
    }


def test_every_generation_config_field_is_covered():
    """A field that transformers adds needs a case here, because it could be silently ignored."""
    cases = PAGED_OPTIONS + SAMPLING_OPTIONS
    cases += [options for options, _ in FALLBACK_OPTIONS + UNSUPPORTED_OPTIONS]
    fields = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    assert fields - OTHER_FIELDS.union(*cases) == set()


@pytest.mark.parametrize("options", PAGED_OPTIONS, ids=format_test_id)
def test_paged_path_matches_transformers(model, options):
    assert_matches_transformers(model, **move_tensors(options, model.device))


@pytest.mark.parametrize(("options", "reason"), FALLBACK_OPTIONS, ids=format_test_id)
def test_fallback_path_matches_transformers(model, options, reason):
    assert_matches_transformers(model, reason, **move_tensors(options, model.device))


@pytest.mark.parametrize("options", SAMPLING_OPTIONS, ids=format_test_id)
def test_sampling_distribution_matches_transformers(model, options):
    options = FULL_OUTPUT | dict(do_sample=True, max_new_tokens=3) | options
    actual = generate_with_hotloop(model, **options)
    expected = generate_with_transformers(model, **options)
    assert actual.fallback_reason is None
    torch.testing.assert_close(actual.scores[0], expected.scores[0], **TOLERANCE)
    assert expected.scores[0].gather(1, actual.sequences[:, [PROMPT_LENGTH]]).isfinite().all()


@pytest.mark.parametrize(("options", "message"), UNSUPPORTED_OPTIONS, ids=format_test_id)
def test_unsupported_options_are_rejected_by_name(model, options, message):
    with pytest.raises(NotImplementedError, match=message):
        generate_with_hotloop(model, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(prompts=[[3, 96]]), ValueError, "input_ids must be from 0 to 95, got 96"),
        (dict(attention_mask=torch.eye(3, 5)), ValueError, "attention_mask"),
        (dict(seeds=[1, 2]), ValueError, "seeds"),
        (dict(seeds=[1, 2, 2**64]), ValueError, "seeds"),
        (dict(seeds=5), TypeError, "seeds"),
        (dict(seeds=[1, 2, 0.5]), TypeError, "seeds"),
        (dict(logprobs=-1), ValueError, "logprobs"),
        (dict(logprobs=97), ValueError, "logprobs"),
        (dict(logprobs_mode="x"), ValueError, "logprobs_mode"),
        (dict(kv_cache_dtype="int8"), ValueError, "kv_cache_dtype"),
        # transformers itself raises these, because it drops `tokenizer` for a custom loop.
        (dict(stop_strings=["a"], tokenizer=object()), ValueError, "stop strings"),
        (dict(token_healing=True, tokenizer=object()), ValueError, "token healing"),
    ],
    ids=format_test_id,
)
def test_invalid_arguments_are_rejected_by_name(model, options, error, message):
    with pytest.raises(error, match=message):
        generate_with_hotloop(model, **move_tensors(options, model.device))


def test_output_attentions(model):
    model.set_attn_implementation("eager")
    output = assert_matches_transformers(model, "output_attentions", output_attentions=True)
    assert output.attentions[0][0].shape == (3, 4, PROMPT_LENGTH, PROMPT_LENGTH)


def test_token_type_ids(device):
    token_type_ids = torch.arange(21, device=device).view(3, 7)
    model = make_model(device, "gpt2")
    assert_matches_transformers(model, "token_type_ids", token_type_ids=token_type_ids)


def test_interior_padding_counts_toward_a_sliding_window(device):
    model = make_model(device, "mistral")
    assert_matches_transformers(model, "interior padding", prompts=INTERIOR_PADDED)


def test_assisted_generation_gives_the_same_tokens(model):
    assistant_model = make_model(model.device, seed=1)
    for options in dict(prompt_lookup_num_tokens=2), dict(assistant_model=assistant_model):
        expected = generate_with_transformers(model, UNPADDED[:1], **options)
        assert torch.equal(generate_with_hotloop(model, UNPADDED[:1], **options), expected)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
@pytest.mark.parametrize("generate", [generate_with_hotloop, generate_with_transformers])
def test_returned_cache_continues_generation(device, model_type, generate):
    model = make_model(device, model_type)
    first = generate_with_hotloop(model, max_new_tokens=5, **FULL_OUTPUT)
    assert first.fallback_reason is None
    cache = getattr(first, CACHE_NAME)
    mask = torch.nn.functional.pad(first.sequences[:, :PROMPT_LENGTH] != PAD, (0, 5), value=True)
    options = {CACHE_NAME: cache, "attention_mask": mask.long(), "max_new_tokens": 7}
    second = generate(model, first.sequences.tolist(), **FULL_OUTPUT, **options)
    expected = generate_with_transformers(model, **FULL_OUTPUT)
    assert torch.equal(second.sequences, expected.sequences)
    torch.testing.assert_close(second.logits, expected.logits[5:], **TOLERANCE)
    assert cache.get_seq_length() == PROMPT_LENGTH + 11


@pytest.mark.parametrize("prefix_length", [0, 2])
def test_user_cache_is_read_and_updated_in_place(model, prefix_length):
    cache = transformers.DynamicCache()
    if prefix_length:
        prefix = torch.tensor([[60, 61], [62, 63]], device=model.device)
        model(prefix, **{CACHE_NAME: cache})
    expected_cache = copy.deepcopy(cache)
    actual = generate_with_hotloop(model, UNPADDED, **FULL_OUTPUT, **{CACHE_NAME: cache})
    expected = generate_with_transformers(
        model, UNPADDED, **FULL_OUTPUT, **{CACHE_NAME: expected_cache}
    )
    assert_outputs_match(actual, expected, "user-supplied cache")
    torch.testing.assert_close(cache.layers[1].keys, expected_cache.layers[1].keys, **TOLERANCE)


def test_synced_gpus_keeps_running_until_every_rank_has_finished(model, monkeypatch):
    expected = generate_with_transformers(model, max_new_tokens=3)
    other_rank_is_unfinished = iter([1, 1, 1, 1, 0])
    monkeypatch.setattr(dist, "all_reduce", lambda flag: flag.add_(next(other_rank_is_unfinished)))
    forward_calls = []
    model.register_forward_hook(lambda *_: forward_calls.append(1))
    assert torch.equal(generate_with_hotloop(model, max_new_tokens=3, synced_gpus=True), expected)
    assert len(forward_calls) == 5


def test_negative_pad_token_is_not_an_invalid_sample(model):
    options = dict(eos_token_id=EOS_TOKEN_IDS, max_new_tokens=20)
    expected = generate_with_transformers(model, pad_token_id=1, **options)
    is_eos = torch.isin(expected[:, PROMPT_LENGTH:], expected.new_tensor(EOS_TOKEN_IDS))
    is_padding = is_eos.cumsum(1) > is_eos.long()
    assert is_padding.any()
    expected[:, PROMPT_LENGTH:][is_padding] = -1
    assert torch.equal(generate_with_hotloop(model, pad_token_id=-1, **options), expected)


@pytest.mark.gpu
def test_processors_and_outputs_use_the_device_of_input_ids(model):
    options = dict(suppress_tokens=list(range(50)), repetition_penalty=1.5, **FULL_OUTPUT)
    expected = generate_with_transformers(model, **options)
    input_ids = torch.tensor(PROMPTS)
    actual = model.generate(
        input_ids,
        attention_mask=(input_ids != PAD).long(),
        max_new_tokens=12,
        disable_compile=True,
        custom_generate=hotloop.hf.generate,
        **options,
    )
    assert torch.equal(actual.sequences, expected.sequences.cpu())
    assert actual.scores[0].is_cpu
