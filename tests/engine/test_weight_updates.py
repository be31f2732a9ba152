"""`LLM.load_weights`, and the scales of an FP8 cache."""

import itertools
import shutil
import signal
import threading
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.helpers import (
    assert_greedy_tokens_match,
    compute_reference_logits,
    create_greedy_params,
    create_prompts,
    get_core,
)
from tests.models.model_helpers import create_reference_model

V_WEIGHT = "model.layers.0.self_attn.v_proj.weight"


@pytest.fixture(scope="module")
def new_reference():
    return create_reference_model(seed=1, vocab_size=257)


def get_scales(llm):
    pool = get_core(llm).pool
    return torch.stack([*pool.k_scales, *pool.v_scales])


def test_update_invalidates_the_prefix_cache_and_the_host_tier(create_llm, new_reference):
    llm = create_llm(page_size=4, kv_cache_tokens=48, host_cache_tokens=256)
    prompts = create_prompts(33, 40)
    for _ in range(2):
        llm.generate(prompts, create_greedy_params(8))
    hit_count = llm.stats().prefix_hit_tokens
    llm.load_weights(new_reference.named_parameters())
    assert_greedy_tokens_match(llm, new_reference, prompts)
    assert llm.stats().prefix_hit_tokens == hit_count > 0


def test_rejected_update_keeps_the_weights_and_the_prefix_cache(llm, reference):
    prompts = create_prompts(33)
    llm.generate(prompts, create_greedy_params(1))
    with pytest.raises(ValueError, match="nonsense"):
        llm.load_weights({"model.norm.weight": torch.zeros(32), "nonsense": torch.zeros(1)})
    assert_greedy_tokens_match(llm, reference, prompts)
    assert llm.stats().prefix_hit_tokens == 32


def test_running_request_continues_with_the_new_weights(llm, new_reference):
    (prompt,) = create_prompts(20)
    stream = llm.submit(prompt, create_greedy_params(100))
    next(stream)
    llm.load_weights(new_reference.state_dict())
    output = stream.result().token_ids
    expected = compute_reference_logits(new_reference, prompt, output).argmax(1).tolist()
    assert output[-20:] == expected[-20:]


def test_interrupt_while_waiting_for_the_engine_keeps_the_old_weights(
    llm, reference, new_reference
):
    with (
        mock.patch.object(threading.Event, "wait", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        llm.load_weights(new_reference.state_dict())
    assert_greedy_tokens_match(llm, reference, create_prompts(40))


def test_interrupt_during_the_writes_gives_the_new_weights(llm, new_reference):
    prompts = create_prompts(40)
    llm.generate(prompts, create_greedy_params(1))
    original_copy = torch.Tensor.copy_
    call_counter = itertools.count()

    def copy_and_interrupt(*args, **kwargs):
        if next(call_counter) == 5:
            signal.raise_signal(signal.SIGINT)
        return original_copy(*args, **kwargs)

    with (
        mock.patch.object(torch.Tensor, "copy_", copy_and_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        llm.load_weights(new_reference.state_dict())
    assert_greedy_tokens_match(llm, new_reference, prompts)
    assert llm.stats().prefix_hit_tokens == 0


def test_requests_fail_after_a_partial_write_until_the_next_update(llm, new_reference):
    original_copy = torch.Tensor.copy_

    def copy_unless_norm(target, *args, **kwargs):
        if target.dim() == 1:
            raise OSError("device error")
        return original_copy(target, *args, **kwargs)

    with mock.patch.object(torch.Tensor, "copy_", copy_unless_norm), pytest.raises(RuntimeError):
        llm.load_weights(new_reference.state_dict())
    assert "load the weights again" in llm.generate("a")[0].error
    llm.load_weights(new_reference.state_dict())
    assert_greedy_tokens_match(llm, new_reference, create_prompts(9))


def test_fp8_scales_are_calibrated_with_headroom(create_llm, llm):
    fp8_llm = create_llm(kv_cache_dtype="fp8")
    params = create_greedy_params(1, logprobs=0)
    exact, rounded = (each.generate(create_prompts(60), params)[0] for each in (llm, fp8_llm))
    assert 0 < abs(exact.logprobs[0] - rounded.logprobs[0]) < 0.1
    assert fp8_llm.stats().kv_saturated == 0
    assert 448 / 64 < get_core(fp8_llm).pool.v[0].float().abs().max() < 448 / 8


def test_fp8_saturation_is_counted_and_warns_once(create_llm):
    llm = create_llm(kv_cache_dtype="fp8")
    get_core(llm).pool.k_scales[0].div_(1000)
    with pytest.warns(RuntimeWarning, match="clipped") as caught:
        warnings.simplefilter("always")
        llm.generate(create_prompts(60, 9), create_greedy_params(2))
        assert llm.stats().kv_saturated > 0
    assert len(caught) == 1


@pytest.mark.parametrize("random_weights", [False, True])
def test_update_recalibrates_fp8_scales_in_place(create_llm, reference, tmp_path, random_weights):
    llm = create_llm(kv_cache_dtype="fp8", random_weights=random_weights)
    weights = reference.state_dict()
    weights[V_WEIGHT] = weights[V_WEIGHT] * 1000
    reference.save_pretrained(tmp_path, state_dict=dict(weights))
    llm.tokenizer.save_pretrained(tmp_path)
    fresh_llm = create_llm(tmp_path, kv_cache_dtype="fp8")
    address = get_core(llm).pool.v_scales[0].data_ptr()
    llm.load_weights(weights)
    arguments = create_prompts(60, 9), create_greedy_params(logprobs=0)
    assert llm.generate(*arguments) == fresh_llm.generate(*arguments)
    assert torch.equal(get_scales(llm), get_scales(fresh_llm))
    assert get_core(llm).pool.v_scales[0].data_ptr() == address
    assert llm.stats().kv_saturated == 0


def test_requests_fail_until_the_weights_can_be_calibrated(create_llm, reference):
    llm = create_llm(kv_cache_dtype="fp8")
    expected = llm.generate("a", create_greedy_params())
    weight = reference.state_dict()[V_WEIGHT]
    llm.load_weights({V_WEIGHT: weight.sign() * 3e38})
    for _ in range(2):
        assert "FP8 KV cache scales" in llm.generate("a", create_greedy_params())[0].error
    llm.load_weights({V_WEIGHT: weight})
    assert llm.generate("a", create_greedy_params()) == expected


def test_supplied_scales_apply_until_an_update_without_scales(
    create_llm, model_directory, tmp_path
):
    path = shutil.copytree(model_directory, tmp_path / "model") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    names = [f"model.layers.{layer}.self_attn.{side}_scale" for side in "kv" for layer in (0, 1)]
    scales = {name: torch.tensor(index + 1.0) for index, name in enumerate(names)}
    save_file(weights | scales, path)
    llm = create_llm(path.parent, kv_cache_dtype="fp8")
    assert get_scales(llm).tolist() == [[1, 1], [2, 2], [3, 3], [4, 4]]
    llm.load_weights(weights | {name: scale * 2 for name, scale in scales.items()})
    llm.generate("a", create_greedy_params(1))
    assert get_scales(llm).tolist() == [[2, 2], [4, 4], [6, 6], [8, 8]]
    llm.load_weights(weights)
    llm.generate("a", create_greedy_params(1))
    assert torch.equal(get_scales(llm), get_scales(create_llm(kv_cache_dtype="fp8")))
