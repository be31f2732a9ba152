"""Run each program in examples/, and check what it computed."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hotloop import ops

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(request, monkeypatch):
    """Run the program that the test is named after, and return its globals."""
    monkeypatch.syspath_prepend(EXAMPLES)
    path = EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"
    return SimpleNamespace(**runpy.run_path(str(path), run_name="__main__"))


def test_every_example_has_a_test_and_is_listed():
    for path in set(EXAMPLES.glob("*.py")) - {EXAMPLES / "toy_model.py"}:
        assert f"test_{path.stem}" in globals()
        assert f"({path.name})" in (EXAMPLES / "README.md").read_text()


def test_decode_loop(example):
    assert example.output_ids == example.decode_tokens(example.run_step)
    assert len(set(map(tuple, example.output_ids))) == example.BATCH_SIZE


def test_own_model_batcher(example, device):
    assert example.pool.allocator.free_pages == example.pool.pages
    for seed, (prompt, output_ids) in enumerate(
        zip(example.PROMPTS, example.output_ids, strict=True)
    ):
        token_ids = prompt + output_ids[:-1]
        inputs = token_ids, range(len(token_ids)), [range(4)], [len(token_ids)], [0, len(token_ids)]
        logits = example.model(*(torch.tensor(values, device=device) for values in inputs))
        assert (
            ops.sample(logits[-10:], 0.8, seed, torch.arange(10, device=device)).tolist()
            == output_ids
        )


def test_export_step(example):
    assert torch.equal(example.tokens, example.step(*example.create_first_step_inputs(6)))
    assert example.loaded_step.k_cache[5, 0].any()


def test_host_offload(example):
    assert torch.equal(example.output_before, example.output_after)
    example.chat_sequence.free()
    assert not torch.equal(
        example.output_before, example.compute_attention(example.create_random_sequence())
    )


def test_transformers_one_line(example):
    assert example.texts[0].startswith("The capital of France is Paris")
    assert example.texts[1].startswith("One, two, three")


def test_rl_rollout(example):
    assert len(example.logprob_errors) == 4
    assert max(example.logprob_errors) < 1e-3
    assert any(example.advantages)

    # Every sampled token falls below the sampler's cutoff.
    rollout = example.rollout
    logits = example.logits.detach().clone()
    for index, token_id in enumerate(rollout.token_ids):
        logits[index, token_id] = rollout.cutoff_logits[index] - 0.1
    logits.requires_grad_()
    logprobs = example.compute_logprobs(logits.bfloat16(), rollout)
    example.compute_loss(logprobs, rollout, advantage=1.0).backward()
    assert logprobs.isfinite().all()
    assert logits.grad.isfinite().all()
    assert logits.grad.any()


def test_grammar(example):
    animal = json.loads(example.text)
    assert animal.pop("animal") in ("cat", "spider", "parrot")
    assert animal.pop("legs") in range(9)
    assert not animal
