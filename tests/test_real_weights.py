"""SmolLM2-135M-Instruct on a GPU: logprobs of sampled tokens against transformers in fp32.

HOTLOOP_TEST_MODEL_DIRECTORY names a directory with the checkpoint. The default is the hub.
"""

import os
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotloop
from hotloop import LLM, SamplingParams

pytestmark = pytest.mark.gpu

MODEL = os.getenv("HOTLOOP_TEST_MODEL_DIRECTORY", "HuggingFaceTB/SmolLM2-135M-Instruct")
OUTPUT_LENGTH = 64
TEXTS = [
    "Once",
    "The capital of France is",
    "def fibonacci(n):\n    '''Return the n-th Fibonacci number, counting from zero.'''\n",
    "Dear committee,\n\nI am writing to ask whether the deadline for the survey can be moved,",
    "La marée monte lentement, et les bateaux",
    "Q: A train covers 120 km in 90 minutes. What is its speed?\nA:",
    " ".join(f"Item {index} costs {index * 7 % 23} dollars." for index in range(20)),
    " ".join(f"On day {day} the river rose by {day * 5 % 13} cm." for day in range(90)),
]
SAMPLES_PER_TEXT = 2
MAX_RATIO_TO_BF16 = 1.5
# For a small error, the KL divergence is half the variance of the logprob error. These limits are
# thus increases in perplexity of about 2% and 6%.
MAX_RMS_ERROR = {"fp8_cache": 0.2, "w8a8": 0.35}
LLM_OPTIONS = dict(
    dtype="bfloat16",
    max_model_len=2048,
    kv_cache_tokens=16384,
    max_batch_size=16,
    max_step_tokens=512,  # the longest prompt is prefilled in chunks, beside decoding sequences
)


class LogprobError(NamedTuple):
    rms: float
    percentile_99: float  # the maximum of so heavy a tail varies too much for a ratio


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="module")
def prompts(tokenizer):
    return tokenizer(TEXTS * SAMPLES_PER_TEXT).input_ids


@pytest.fixture(scope="module")
def models():
    return {
        dtype: AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).cuda()
        for dtype in (torch.float32, torch.bfloat16)
    }


@torch.no_grad()
def score_outputs(model, prompts, outputs):
    """Return the logprobs that a transformers `model` gives the tokens of `outputs`."""
    logprobs = []
    for prompt, output in zip(prompts, outputs, strict=True):
        token_ids = torch.tensor([prompt + output], device=model.device)
        logits = model(token_ids[:, :-1], logits_to_keep=len(output)).logits[0]
        logprobs.append(logits.float().log_softmax(-1)[range(len(output)), output])
    return torch.stack(logprobs).cpu()


def compute_errors(models, prompts, outputs, logprobs):
    """Return the errors of `logprobs` and of transformers in bf16, against fp32."""
    expected = score_outputs(models[torch.float32], prompts, outputs)
    assert expected.shape == (len(prompts), OUTPUT_LENGTH) and expected.std() > 1
    errors = []
    for actual in logprobs, score_outputs(models[torch.bfloat16], prompts, outputs):
        difference = (actual - expected).abs()
        errors.append(
            LogprobError(float(difference.square().mean().sqrt()), float(difference.quantile(0.99)))
        )
    print(f"hotloop: {errors[0]}, transformers in bf16: {errors[1]}")
    return errors


def assert_as_accurate_as_bf16(error, bf16_error):
    assert error.rms <= MAX_RATIO_TO_BF16 * bf16_error.rms
    assert error.percentile_99 <= MAX_RATIO_TO_BF16 * bf16_error.percentile_99


def sample_with_llm(prompts, **options):
    """Return the sampled token ids and their logprobs."""
    params = [
        SamplingParams(seed=seed, max_tokens=OUTPUT_LENGTH, logprobs=0, ignore_eos=True)
        for seed in range(len(prompts))
    ]
    with LLM(MODEL, **LLM_OPTIONS | options) as llm:
        completions = llm.generate(prompts, params)
        assert (llm.stats().graph_replays > 0) == (llm.graph_mode != "eager")
    outputs = [list(completion.token_ids) for completion in completions]
    return outputs, torch.tensor([list(completion.logprobs) for completion in completions])


@pytest.mark.parametrize("graph_mode", ["eager", "piecewise", "full", "full_decode_only"])
def test_llm_is_as_accurate_as_transformers_in_bf16(models, prompts, graph_mode):
    outputs, logprobs = sample_with_llm(prompts, graph_mode=graph_mode)
    assert_as_accurate_as_bf16(*compute_errors(models, prompts, outputs, logprobs))


@pytest.mark.parametrize(
    ("variant", "options"),
    [("fp8_cache", dict(kv_cache_dtype="fp8")), ("w8a8", dict(quantization="w8a8"))],
    ids=["fp8_cache", "w8a8"],
)
def test_quantized_llm_is_accurate_but_less_than_bf16(models, prompts, variant, options):
    outputs, logprobs = sample_with_llm(prompts, **options)
    error, bf16_error = compute_errors(models, prompts, outputs, logprobs)
    assert bf16_error.rms < error.rms <= MAX_RMS_ERROR[variant]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_hf_generate_is_accurate(models, tokenizer, prompts, kv_cache_dtype):
    model = models[torch.bfloat16]
    out = model.generate(
        **tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(model.device),
        custom_generate=hotloop.hf.generate,
        do_sample=True,
        top_k=0,
        max_new_tokens=OUTPUT_LENGTH,
        min_new_tokens=OUTPUT_LENGTH,
        seeds=list(range(len(prompts))),
        logprobs=0,
        kv_cache_dtype=kv_cache_dtype,
    )
    outputs = out.sequences[:, -OUTPUT_LENGTH:].tolist()
    error, bf16_error = compute_errors(
        models, prompts, outputs, out.logprobs.logprobs[..., 0].cpu()
    )
    if kv_cache_dtype == "auto":
        assert_as_accurate_as_bf16(error, bf16_error)
    else:
        assert error.rms <= MAX_RMS_ERROR["fp8_cache"]
