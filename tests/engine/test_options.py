"""The options of `LLM`: their validation, and the defaults that depend on memory."""

import json
import math
import shutil
from unittest import mock

import pytest

from hotloop import LLM, SamplingParams
from hotloop.engine import kv_memory
from hotloop.models import Checkpoint
from tests.engine.helpers import create_greedy_params, create_params, create_prompts

TOKEN_BYTES = 2 * 2 * 2 * 128 * 4  # layers, K and V, heads, head size, fp32


@pytest.mark.parametrize(
    ("name", "values"),
    dict(
        temperature=[math.nan, math.inf, -1, "1"],
        top_k=[-2, 1.5],
        top_p=[0, 1.01, math.nan],
        min_p=[-0.1, 2],
        seed=[2**64, 0.5],
        max_tokens=[0, 1.5],
        logprobs=[-1, True],
        stop=[[""], [1]],
        stop_token_ids=[5, [-1]],
        repetition_penalty=[0],
        presence_penalty=[math.nan],
        frequency_penalty=[math.inf, 10**400],
        logit_bias=[{1: math.nan}, {-1: 0}, [1]],
        logprobs_mode=["final"],
    ).items(),
)
def test_error_names_the_invalid_sampling_parameter(name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    dict(
        device="tpu",
        dtype="int8",
        kv_cache_dtype="fp4",
        quantization="w4a4",
        graph_mode="fast",
        capture_sizes=[0],
        max_model_len=129,
        max_batch_size=0,
        max_step_tokens=0,
        page_size=0,
        kv_cache_tokens=0,
        host_cache_tokens=-1,
        tensor_parallel=2,
    ).items(),
)
def test_error_names_the_invalid_option(model_directory, name, value):
    with pytest.raises(ValueError, match=name):
        LLM(model_directory, **{name: value})


def test_revision_reaches_the_checkpoint(create_llm, model_directory):
    checkpoint = Checkpoint(model_directory)
    with mock.patch("hotloop.engine.llm.Checkpoint", return_value=checkpoint) as open_checkpoint:
        create_llm("owner/model", revision="v2")
    open_checkpoint.assert_called_once_with("owner/model", revision="v2")


def test_rope_table_follows_max_model_len(create_llm):
    assert len(create_llm(max_model_len=20).model.cos_sin) == 20


def test_random_weights_need_only_the_config(create_llm, model_directory, tmp_path):
    shutil.copy(model_directory / "config.json", tmp_path)
    llm = create_llm(tmp_path, random_weights=True)
    assert len(llm.generate([[1, 2]], create_greedy_params())[0].token_ids) == 12
    with pytest.raises(ValueError, match="token ids"):
        llm.submit("text")


def test_random_weights_use_the_tokenizer(create_llm):
    llm = create_llm(random_weights=True)
    assert len(llm.generate("text", create_greedy_params())[0].token_ids) == 12


def test_default_pool_grows_to_hold_one_sequence(create_llm, monkeypatch):
    monkeypatch.setattr(kv_memory, "_CPU_POOL_BYTES", 32 * TOKEN_BYTES)
    llm = create_llm(kv_cache_tokens=None)
    assert llm.stats().total_pages * 16 == llm.max_model_len == 128
    (completion,) = llm.generate(create_prompts(30), create_params(0, 200))
    assert (len(completion.token_ids), completion.finish_reason) == (98, "length")


def test_default_max_model_len_shrinks_to_what_fits(create_llm, llm, monkeypatch):
    weight_bytes = sum(weight.nbytes for weight in llm.model.parameters())
    memory_bytes = weight_bytes + 2 * 50 * TOKEN_BYTES
    monkeypatch.setattr(kv_memory, "get_host_memory_bytes", lambda: memory_bytes)
    small_llm = create_llm(kv_cache_tokens=None)
    assert small_llm.stats().total_pages * 16 == small_llm.max_model_len == 48
    (completion,) = small_llm.generate(create_prompts(30), create_params(0, 200))
    assert (len(completion.token_ids), completion.finish_reason) == (18, "length")
    assert create_llm(kv_cache_tokens=None, max_model_len=100).stats().total_pages == 7


def test_request_that_outgrows_an_explicit_pool_ends_with_kv_cache_full(create_llm):
    llm = create_llm(page_size=4, kv_cache_tokens=32)
    params = [create_params(0, 100), create_params(1, 10), create_params(2, 12), create_params(3)]
    completions = llm.generate(create_prompts(20, 3, 20, 32), params)
    assert [(len(each.token_ids), each.finish_reason) for each in completions] == [
        (12, "kv_cache_full"),
        (10, "length"),
        (12, "length"),
        (0, "kv_cache_full"),
    ]
    with pytest.raises(ValueError, match="33 tokens, and kv_cache_tokens is 32"):
        llm.submit(*create_prompts(33))


@pytest.mark.parametrize("option", ["kv_cache_tokens", "host_cache_tokens"])
def test_cache_that_cannot_fit_is_rejected(model_directory, device, option):
    with pytest.raises(MemoryError, match=f"GiB.*{option}"):
        LLM(model_directory, device=device, **{"kv_cache_tokens": 64, option: 10**13})


def test_model_that_cannot_fit_is_rejected(model_directory, device, tmp_path):
    config = json.loads((model_directory / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | dict(intermediate_size=10**11)))
    with pytest.raises(MemoryError, match="the model's weights"):
        LLM(tmp_path, device=device, random_weights=True)
