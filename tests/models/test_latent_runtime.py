"""DeepSeek-V2 under `LLM`: its latent cache on the device and the host, and W8A8 in graphs."""

import json

import pytest
import torch

from benchmarks.workloads import get_model_config
from hotloop import LLM, SamplingParams
from hotloop.testing import compare_logprobs
from tests.engine.helpers import get_core
from tests.models.model_helpers import DEEPSEEK, compute_paged_logits, create_reference_model

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def reference():
    return create_reference_model("deepseek_v2", **DEEPSEEK)


@pytest.fixture(scope="module")
def model_directory(reference, tmp_path_factory):
    reference.save_pretrained(path := tmp_path_factory.mktemp("deepseek"))
    return path


def create_prompts(*lengths):
    return [torch.randint(96, (length,)).tolist() for length in lengths]


def assert_output_matches(reference, llm, prompts):
    for prompt, actual in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
        logits = reference(torch.tensor([prompt + actual.token_ids[:-1]])).logits[0, -12:]
        expected = logits.log_softmax(1).max(1)
        assert actual.token_ids == expected.indices.tolist()
        assert actual.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("host_tokens", [0, 128])
def test_prefix_hits_evictions_and_preemptions_change_nothing(
    model_directory, reference, device, host_tokens
):
    options = dict(
        graph_mode="eager", page_size=4, kv_cache_tokens=48, host_cache_tokens=host_tokens
    )
    first, other, *pair = create_prompts(21, 36, 18, 17)
    with LLM(model_directory, device=device, **options) as llm:
        for prompt in first, first, other, first:  # `other` uses every page
            assert_output_matches(reference, llm, [prompt])
        assert llm.stats().prefix_hit_tokens == (40 if host_tokens else 20)
        assert_output_matches(reference, llm, pair)
        assert llm.stats().preemptions


def test_fp8_latent_cache_is_calibrated_and_accurate(model_directory, device):
    options = dict(device=device, graph_mode="eager", page_size=4, kv_cache_tokens=128)
    with LLM(model_directory, kv_cache_dtype="fp8", **options) as llm:
        actual = compute_paged_logits(llm.model, pool=get_core(llm).pool)
        assert not llm.stats().kv_saturated
        exact = compute_paged_logits(llm.model)
    assert 1e-4 < ((actual - exact).norm(dim=2) / exact.norm(dim=2)).median() < 0.1


def test_w8a8_compiles_and_matches_eager(model_directory, device):
    sizes = dict(capture_sizes=[4, 32], max_batch_size=4, max_step_tokens=32, kv_cache_tokens=256)
    comparison = compare_logprobs(
        model_directory,
        create_prompts(9, 1, 14),
        max_tokens=4,
        device=device,
        quantization="w8a8",
        **sizes,
    )
    assert comparison.tokens == 12


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("mode", ["piecewise", "full", "full_decode_only"])
def test_w8a8_at_full_size_matches_eager(tmp_path, mode, fuse):
    if torch.cuda.get_device_properties().total_memory < 22 << 30:
        pytest.skip("the model needs a GPU with 24 GB")
    (tmp_path / "config.json").write_text(json.dumps(get_model_config("deepseek-v2-lite")))
    options = dict(random_weights=True, quantization="w8a8", graph_mode=mode, fuse=fuse)
    sizes = dict(capture_sizes=[4, 8, 32, 64], max_batch_size=6, max_step_tokens=128)
    prompts = create_prompts(300, 130, 1, 5, 17, 3, 2, 2)
    compare_logprobs(tmp_path, prompts, max_model_len=512, kv_cache_tokens=2048, **options, **sizes)
