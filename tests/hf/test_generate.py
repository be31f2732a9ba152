"""Sampling, stopping, streaming, the KV cache and compilation in `hotloop.hf.generate`."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hotloop
from hotloop.hf import paged_decoder
from hotloop.hf.path_selection import CACHE_NAME
from tests.hf.generation_helpers import (
    FULL_OUTPUT,
    PAD,
    PROMPT_LENGTH,
    PROMPTS,
    SAMPLING,
    TOLERANCE,
    assert_matches_transformers,
    generate_with_hotloop,
    generate_with_transformers,
    make_model,
)


@pytest.fixture(params=[None, "hook"], ids=["paged", "fallback"])
def fallback_reason(request, model):
    """Run a test on both paths. A hook that does nothing selects the fallback path."""
    if request.param:
        model.lm_head.register_forward_hook(lambda *_: None)
    return request.param


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def test_cache_grows(model, monkeypatch):
    monkeypatch.setattr(paged_decoder, "_INITIAL_OUTPUT_CAPACITY", 1)
    assert_matches_transformers(model, max_new_tokens=70)


def test_prefill_skips_padding(model):
    class RecordEmbeddingInputs(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.embedding:
                token_counts.append(args[0].numel())
            return function(*args, **kwargs or {})

    token_counts = []
    with RecordEmbeddingInputs():
        generate_with_hotloop(model, max_new_tokens=1)
    assert token_counts == [1 + 7 + 4]


def test_rows_stop_at_eos_and_are_padded(model, fallback_reason):
    unstopped = generate_with_transformers(model)[:, PROMPT_LENGTH:]
    eos_token_ids = [int(unstopped[row, step]) for row, step in enumerate((1, 4, 2))]
    output = assert_matches_transformers(
        model, fallback_reason, eos_token_id=eos_token_ids, max_new_tokens=10**6
    )
    assert output.sequences.shape[1] <= PROMPT_LENGTH + 5
    assert (output.sequences[:, -1] == PAD).any()


def test_no_step_runs_past_the_position_embeddings(device):
    """On a GPU, steps are enqueued before the host has read the EOS."""
    model = make_model(device, "gpt2", max_position_embeddings=PROMPT_LENGTH + 3)
    options = dict(prompts=PROMPTS[1:2], max_new_tokens=4, do_sample=True, seeds=[3])
    expected = generate_with_hotloop(model, **options)
    token_ids = expected[0, PROMPT_LENGTH:].tolist()
    step_count = token_ids.index(token_ids[-1]) + 1
    options |= dict(max_new_tokens=20, eos_token_id=token_ids[-1])
    actual = generate_with_hotloop(model, **options)
    assert torch.equal(actual, expected[:, : PROMPT_LENGTH + step_count])


@pytest.mark.parametrize("eos_token_id", [None, 95])
def test_stopping_criteria_run_once_per_step(model, fallback_reason, eos_token_id):
    calls = []

    def should_stop(sequences, scores, **_):
        calls.append((sequences.tolist(), len(scores)))
        return sequences.shape[1] >= torch.tensor([9, 12, 10], device=sequences.device)

    assert_matches_transformers(
        model, fallback_reason, stopping_criteria=[should_stop], eos_token_id=eos_token_id
    )
    assert len(calls) == 10
    assert calls[:5] == calls[5:]


def test_logits_processors_may_modify_scores_in_place_and_call_the_model(model):
    def ban_most_likely_token(sequences, scores):
        token_ids = model(sequences[:, -2:]).logits[:, -1].argmax(1, keepdim=True)
        return scores.scatter_(1, token_ids, -torch.inf)

    output = assert_matches_transformers(
        model, logits_processor=[ban_most_likely_token], repetition_penalty=1.5
    )
    assert not torch.equal(output.sequences, generate_with_transformers(model))


@pytest.mark.parametrize(
    "processors", [{}, dict(typical_p=0.8), dict(repetition_penalty=1.3)], ids=str
)
def test_samples_follow_the_seeds_and_transformers_scores(model, processors):
    options = SAMPLING | processors
    seeds = [1, 2**64 - 1, -7]
    output = generate_with_hotloop(model, seeds=seeds, **options, **FULL_OUTPUT)
    assert torch.equal(output.sequences, generate_with_hotloop(model, seeds=seeds, **options))
    other_sequences = generate_with_hotloop(model, seeds=[2, 3, 4], **options)
    assert not torch.equal(output.sequences, other_sequences)
    assert (model.compute_transition_scores(output.sequences, output.scores) > -torch.inf).all()
    expected = generate_with_transformers(model, **options, **FULL_OUTPUT)
    torch.testing.assert_close(output.scores[0], expected.scores[0], **TOLERANCE)


def test_rng_offset_is_the_number_of_tokens_generated(model, fallback_reason):
    output = generate_with_hotloop(model, **SAMPLING, **FULL_OUTPUT)
    for step, logits in enumerate(output.logits):
        token_ids = hotloop.ops.sample(logits, 1.3, output.seeds, step, 20, 0.9, 0.02)
        assert torch.equal(token_ids, output.sequences[:, PROMPT_LENGTH + step])


def test_default_seeds_come_from_torch_generator(model):
    def sample_twice(seed):
        torch.manual_seed(seed)
        options = dict(num_return_sequences=2, **SAMPLING)
        return generate_with_hotloop(model, PROMPTS[1:2], **options).tolist()

    assert sample_twice(1) == sample_twice(1) != sample_twice(2)
    first_sample, second_sample = sample_twice(1)
    assert first_sample != second_sample


def test_greedy_decoding_leaves_torch_generator_unchanged(model):
    rng_state = torch.get_rng_state()
    generate_with_hotloop(model, max_new_tokens=2)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(("mode", "field"), [("raw", "logits"), ("processed", "scores")])
@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_logprobs(model, fallback_reason, mode, field, penalty):
    options = dict(seeds=[1, 2, 3], repetition_penalty=penalty, **SAMPLING)
    eos_token_id = int(generate_with_hotloop(model, **options)[0, PROMPT_LENGTH + 3])
    output = generate_with_hotloop(
        model, logprobs=2, logprobs_mode=mode, eos_token_id=eos_token_id, **options, **FULL_OUTPUT
    )
    token_ids = output.sequences[:, PROMPT_LENGTH:]
    is_eos = token_ids == eos_token_id
    is_generated = is_eos.cumsum(1) == is_eos.long()
    assert not is_generated.all()
    all_logprobs = torch.stack(output[field], 1).log_softmax(2)
    sampled_logprobs = all_logprobs.gather(2, token_ids[..., None])
    expected = torch.cat([sampled_logprobs, all_logprobs.topk(2).values], 2)
    expected = expected.where(is_generated[..., None], 0)
    torch.testing.assert_close(output.logprobs.logprobs, expected, atol=1e-4, rtol=0)
    assert torch.equal(output.logprobs.token_ids[..., 0], token_ids.where(is_generated, -1))


def test_fp8_cache_is_accurate_and_continues_generation(model, fallback_reason, recwarn):
    options = dict(prompts=PROMPTS[1:2], max_new_tokens=3, suppress_tokens=[PAD], **FULL_OUTPUT)
    expected = generate_with_hotloop(model, **options)
    actual = generate_with_hotloop(model, kv_cache_dtype="fp8", **options)
    assert 1e-3 < compute_relative_error(actual.logits[0], expected.logits[0]) < 0.1
    cache = getattr(actual, CACHE_NAME)
    assert cache.layers[0].keys.dtype == torch.float8_e4m3fn

    options["prompts"] = actual.sequences.tolist()
    expected = generate_with_hotloop(model, **options)
    actual = generate_with_hotloop(model, kv_cache_dtype="fp8", **{CACHE_NAME: cache}, **options)
    assert 1e-3 < compute_relative_error(actual.logits[0], expected.logits[0]) < 0.1
    assert not [warning for warning in recwarn if "clipped" in str(warning.message)]


def test_fp8_cache_warns_when_it_clips(model, fallback_reason):
    """Only token 95, which is not in the prompts, has a large value vector."""
    embeddings = model.get_input_embeddings().weight
    embeddings[:, 0] = 0
    embeddings[95, 0] = 1
    model.model.layers[0].self_attn.v_proj.weight[:, 0] = 1000
    with pytest.warns(RuntimeWarning, match="FP8 cache clipped"):
        generate_with_hotloop(model, kv_cache_dtype="fp8", sequence_bias=[[[95], 100.0]])


class RecordingStreamer:
    def __init__(self):
        self.events = []

    def put(self, token_ids):
        self.events.append(token_ids.tolist())

    def end(self):
        self.events.append("end")


def test_streamer_receives_every_token_and_always_ends(model, fallback_reason):
    actual, expected, rejected = RecordingStreamer(), RecordingStreamer(), RecordingStreamer()
    generate_with_hotloop(model, streamer=actual)
    generate_with_transformers(model, streamer=expected)
    assert actual.events == expected.events
    with pytest.raises(ValueError, match="seeds"):
        generate_with_hotloop(model, streamer=rejected, seeds=[1])
    assert rejected.events[-1] == "end"


def test_training_mode_is_ignored_and_preserved(model, fallback_reason):
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    model.train().requires_grad_()
    attributes = [dict(vars(owner)) for owner in (model.config, *model.modules())]
    sequences = generate_with_hotloop(model)
    assert attributes == [vars(owner) for owner in (model.config, *model.modules())]
    assert torch.equal(sequences, generate_with_transformers(copy.deepcopy(model).eval()))

    model(sequences, labels=sequences).loss.backward()
    torch.optim.SGD(model.parameters(), lr=5).step()
    after_update = assert_matches_transformers(model.eval(), fallback_reason)
    assert not torch.equal(after_update.sequences, sequences)


def test_another_thread_can_run_the_model_during_a_forward_pass(model, monkeypatch):
    input_ids = torch.tensor(PROMPTS, device=model.device)
    expected = model(input_ids).logits
    thread_logits = []
    write_kv = hotloop.ops.write_kv

    def run_model_and_write_kv(*args, **kwargs):
        with ThreadPoolExecutor(1) as executor:
            thread_logits.append(executor.submit(model, input_ids).result().logits)
        write_kv(*args, **kwargs)

    monkeypatch.setattr(hotloop.ops, "write_kv", run_model_and_write_kv)
    assert_matches_transformers(model, max_new_tokens=1)
    torch.testing.assert_close(thread_logits, [expected] * 2)


def test_inference_mode_and_autocast(model):
    expected = generate_with_transformers(model, **FULL_OUTPUT).logits[0]
    with torch.inference_mode(), torch.autocast(model.device.type, torch.bfloat16):
        actual = generate_with_hotloop(model, **FULL_OUTPUT).logits[0]
    assert compute_relative_error(actual, expected) < 0.05
    assert_matches_transformers(model)


def test_compiled_layers_share_a_trace_and_follow_changes_to_the_model(device, monkeypatch):
    monkeypatch.setattr(paged_decoder, "_COMPILED_DEVICE_TYPES", {"cpu", "cuda"})
    model = make_model(
        device, "qwen3", use_sliding_window=False, layer_types=["full_attention"] * 2
    )
    dynamo_stats = torch._dynamo.utils.counters["stats"]
    dynamo_stats.clear()
    first = assert_matches_transformers(model, disable_compile=False).sequences
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.neg_()
    mlp.down_proj.weight = torch.nn.Parameter(3 * mlp.down_proj.weight, requires_grad=False)
    gc.collect()
    second = assert_matches_transformers(model, disable_compile=False, max_new_tokens=40).sequences
    assert not torch.equal(second[:, :19], first)
    assert dynamo_stats["unique_graphs"] == 1
    mlp.register_forward_hook(lambda module, args, output: -output)
    third = assert_matches_transformers(model, "hook", disable_compile=False).sequences
    assert not torch.equal(third, second[:, :19])
    weight = weakref.ref(mlp.up_proj.weight)
    del model, mlp
    gc.collect()
    assert weight() is None


def test_kv_pages_are_freed_without_garbage_collection(model, monkeypatch):
    page_references = []
    write_kv = hotloop.ops.write_kv

    def record_and_write_kv(k, v, k_cache, *args, **kwargs):
        page_references.append(weakref.ref(k_cache))
        write_kv(k, v, k_cache, *args, **kwargs)

    generate_with_hotloop(model)  # a first kernel launch can create reference cycles
    monkeypatch.setattr(hotloop.ops, "write_kv", record_and_write_kv)
    gc.disable()
    try:
        generate_with_hotloop(model)
        assert {reference() is None for reference in page_references} == {True}
    finally:
        gc.enable()


@pytest.mark.gpu
def test_steps_are_replayed_and_reserved_memory_does_not_grow(model, monkeypatch):
    write_calls, reserved_bytes = [], []
    write_kv = hotloop.ops.write_kv

    def count_and_write_kv(*args, **kwargs):
        write_calls.append(1)
        write_kv(*args, **kwargs)

    monkeypatch.setattr(hotloop.ops, "write_kv", count_and_write_kv)
    for _ in range(6):
        generate_with_hotloop(model, max_new_tokens=30, **SAMPLING)
        reserved_bytes.append(torch.cuda.memory_reserved())
    # Each call runs each layer in the prefill, in one eager step and in the capture.
    assert len(write_calls) == 6 * model.config.num_hidden_layers * 3
    assert reserved_bytes[-1] == reserved_bytes[2]


def test_nan_scores_raise_and_leave_the_model_usable(model, fallback_reason):
    weight = model.model.norm.weight
    original_weight = weight.clone()
    weight.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="cannot sample a token for row 0 at step 0"):
        generate_with_hotloop(model)
    weight.copy_(original_weight)
    assert_matches_transformers(model, fallback_reason)
