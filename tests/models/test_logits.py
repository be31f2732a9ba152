"""Each architecture matches the logits of transformers, in prefill and in decode."""

import pytest
import torch
import transformers

from hotloop import LLM, SamplingParams
from hotloop.models import Checkpoint, load_model, parse_config, random_model
from hotloop.models.registry import ARCHITECTURES
from tests.models.model_helpers import (
    DEEPSEEK,
    MISTRAL,
    QWEN3_MOE,
    SHORT_STEPS,
    STEPS,
    TINY,
    assert_logits_match,
    bind_pool,
    compute_paged_logits,
    compute_reference_logits,
    create_reference_model,
)

LLAMA3 = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
VARIANTS = {
    "llama": ("llama", dict(num_key_value_heads=4)),
    "llama3": ("llama", dict(head_dim=16, rope_parameters=LLAMA3 | dict(rope_theta=100.0))),
    "llama_biases": ("llama", dict(attention_bias=True, mlp_bias=True, rms_norm_eps=0.01)),
    "llama_linear": ("llama", dict(rope_parameters=dict(rope_type="linear", factor=2.0))),
    "mistral": ("mistral", MISTRAL),
    "mistral_no_window": ("mistral", dict(sliding_window=None)),
    "qwen2": ("qwen2", {}),
    "qwen2_window": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3_tied": ("qwen3", dict(head_dim=16, tie_word_embeddings=True)),
    "qwen3_yarn": ("qwen3", dict(head_dim=32, rope_parameters=YARN, attention_bias=True)),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE),
    "qwen3_moe_sparse_step": (
        "qwen3_moe",
        {key: value for key, value in QWEN3_MOE.items() if key != "head_dim"}
        | dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3])
        | dict(norm_topk_prob=False, attention_bias=True)
        | dict(use_sliding_window=True, sliding_window=5),
    ),
    "deepseek_lite": (
        "deepseek_v2",
        DEEPSEEK | dict(rope_parameters=YARN | dict(mscale=0.707, mscale_all_dim=0.707)),
    ),
    "deepseek_groups": (
        "deepseek_v2",
        DEEPSEEK
        | dict(topk_method="group_limited_greedy", n_group=4, topk_group=2, q_lora_rank=16)
        | dict(routed_scaling_factor=2.5, attention_bias=True, mlp_bias=True, rms_norm_eps=0.01),
    ),
}


def test_every_architecture_has_a_variant():
    assert {model_type for model_type, _ in VARIANTS.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, tmp_path, device):
    model_type, settings = VARIANTS[variant]
    reference = create_reference_model(model_type, **settings)
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    model = load_model(tmp_path, device)
    assert_logits_match(model, reference, STEPS)


@pytest.mark.parametrize("graph_mode", ["eager", pytest.param("full", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", ["mistral", "qwen3_moe"])
def test_llm_logprobs_match_transformers(variant, graph_mode, tmp_path, device):
    model_type, settings = VARIANTS[variant]
    reference = create_reference_model(model_type, **settings)
    reference.save_pretrained(tmp_path)
    prompts = [torch.randint(TINY["vocab_size"], (length,)).tolist() for length in (11, 3)]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with LLM(
        tmp_path,
        device=device,
        graph_mode=graph_mode,
        capture_sizes=None if graph_mode == "eager" else [2, 16],
        max_batch_size=2,
        max_step_tokens=16,
        kv_cache_tokens=128,
    ) as llm:
        completions = llm.generate(prompts, params)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = reference(torch.tensor([prompt + completion.token_ids[:-1]])).logits
        expected = logits[0, -params.max_tokens :].log_softmax(1).max(1)
        assert completion.token_ids == expected.indices.tolist()
        assert completion.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)


def test_a_published_checkpoint_matches_transformers():
    repo_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint = Checkpoint(repo_id)
    assert checkpoint.config.dtype == torch.bfloat16
    assert checkpoint.eos_token_ids == (checkpoint.load_tokenizer().eos_token_id,)
    actual = compute_paged_logits(load_model(checkpoint, dtype=torch.float32), SHORT_STEPS)
    reference = transformers.AutoModelForCausalLM.from_pretrained(repo_id, dtype=torch.float32)
    expected = compute_reference_logits(reference, SHORT_STEPS)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_the_model_traces_as_one_graph():
    model = random_model(parse_config(TINY | dict(model_type="qwen3", head_dim=16)))
    steps = [(3, 2), (1, 1)]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(
        compute_paged_logits(model, steps, forward=compiled), compute_paged_logits(model, steps)
    )


def test_bind_requires_a_pool_of_the_model_s_shape():
    values = TINY | dict(model_type="llama")
    model = random_model(parse_config(values))
    pool = bind_pool(random_model(parse_config(values | dict(num_key_value_heads=1))))
    with pytest.raises(RuntimeError, match=r"model\.bind"):
        compute_paged_logits(model, pool=pool)
    with pytest.raises(ValueError, match="pool must have"):
        model.bind(pool)
