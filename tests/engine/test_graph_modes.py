"""The graph modes on the CPU, where they compile and pad without capturing."""

import dataclasses
import math
import os
import tempfile
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from hotloop import LLM, Batcher, Completion, SamplingParams, Sequence
from hotloop.cache import KVPool
from hotloop.engine.graphs import GraphRunner
from hotloop.testing import compare_completions, compare_logprobs
from tests.engine.fault_injection import drop_kv_writes
from tests.engine.helpers import get_core, get_token_ids
from tests.models.model_helpers import create_reference_model

PROMPTS = ["a", "bcdef", "g" * 40, "hi", "jklmnopqr"]
OPTIONS = dict(device="cpu", kv_cache_tokens=512, max_batch_size=6, max_step_tokens=32)


@pytest.mark.parametrize(
    ("mode", "sizes", "fuse"),
    [
        ("piecewise", [1, 2, 4, 8], True),
        ("full", [4, 8, 32, 64], True),
        ("full_decode_only", [4, 8, 32, 64], True),
        ("piecewise", [2], False),
        ("full", [2], False),
        ("full_decode_only", [2], False),
    ],
)
def test_mode_matches_eager(model_directory, capsys, mode, sizes, fuse):
    options = OPTIONS | dict(graph_mode=mode, capture_sizes=sizes, fuse=fuse)
    comparison = compare_logprobs(model_directory, PROMPTS, max_tokens=6, **options)
    assert max(comparison.prefill, comparison.decode) < 1e-4 and comparison.tokens == 30
    assert "largest logprob difference" in capsys.readouterr().out


def test_steps_are_padded_and_nothing_compiles_after_warm_up(create_llm):
    llm = create_llm(**OPTIONS, graph_mode="full", capture_sizes=[2, 4, 16])
    trace_count = counters["stats"]["unique_graphs"]
    eager_llm = create_llm()
    params = [SamplingParams(seed=seed, max_tokens=9 - seed, logprobs=0) for seed in range(5)]
    pool = get_core(llm).pool
    assert not any(cache.any() for cache in (*pool.k, *pool.v))  # the warm-up writes no slot
    with mock.patch.object(
        GraphRunner, "run_step", autospec=True, side_effect=GraphRunner.run_step
    ) as run_step:
        old_tokens = get_token_ids(llm.generate(PROMPTS, params))
    shapes = {call.args[1].shape for call in run_step.call_args_list}
    assert shapes == {(32, 3, False), (27, 5, False), (6, 6, True), (4, 4, True), (2, 2, True)}
    weights = create_reference_model(seed=1, vocab_size=257).state_dict()
    llm.load_weights(weights)
    eager_llm.load_weights(weights)
    expected = get_token_ids(eager_llm.generate(PROMPTS, params))
    assert get_token_ids(llm.generate(PROMPTS, params)) == expected != old_tokens
    assert counters["stats"]["unique_graphs"] == trace_count


def test_any_model_can_be_compiled():
    def increment_token(batch):
        last_tokens = batch.token_ids[batch.query_starts[1:] - 1]
        return torch.nn.functional.embedding(last_tokens, table)

    table = torch.eye(16).roll(1, 1)
    pool = KVPool(1, 8, 4, 1, 1, torch.float32, "cpu")
    params = SamplingParams(temperature=0)
    with Batcher(increment_token, pool, graph_mode="full", capture_sizes=[4]) as batcher:
        streams = [
            batcher.register(Sequence(token, pool.new_sequence(), [], token, 3, None, params))
            for token in (1, 7)
        ]
        assert [stream.result().token_ids for stream in streams] == [[2, 3, 4], [8, 9, 10]]


@pytest.fixture
def list_cache_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("hotloop-*"))


def test_static_kernel_directory_exists_until_close(model_directory, llm, list_cache_directories):
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=20)
    options = dict(graph_mode="full_decode_only", capture_sizes=[4], static_kernels=True)
    inductor_directory = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    with LLM(model_directory, **OPTIONS, **options) as static_llm:
        actual = static_llm.generate(PROMPTS[:3], params)
        (directory,) = list_cache_directories()
        assert any(directory.rglob("*.py")) and directory.stat().st_mode & 0o077 == 0
        assert inductor_directory in (None, os.environ.get("TORCHINDUCTOR_CACHE_DIR"))
    assert not list_cache_directories()
    assert compare_completions(llm.generate(PROMPTS[:3], params), actual).decode < 1e-4


def test_static_kernel_directory_is_removed_after_an_error(model_directory, list_cache_directories):
    def compile_model(model, fuse, options, dynamic):
        if not dynamic:
            assert list_cache_directories()
            raise OSError("the disk is full")
        return model

    with (
        mock.patch("hotloop.engine.graphs.compile_model", compile_model),
        pytest.raises(OSError, match="the disk is full"),
    ):
        LLM(model_directory, **OPTIONS, static_kernels=True)
    assert not list_cache_directories()


def test_comparison_fails_on_an_injected_fault(model_directory):
    options = OPTIONS | dict(capture_sizes=[4, 8, 32, 64])
    with drop_kv_writes(1), pytest.raises(AssertionError, match="over the limit"):
        compare_logprobs(model_directory, PROMPTS, max_tokens=4, **options)


def create_completion(*top_logprobs):
    """Return a greedy completion with these top logprobs."""
    token_ids = [max(logprobs, key=logprobs.get) for logprobs in top_logprobs]
    return Completion("", token_ids, None, list(top_logprobs), None, "", 0)


@pytest.mark.parametrize(
    ("actual", "passes"),
    [
        (create_completion({1: -1.068, 2: -1.1}, {3: -1.137}), True),
        (create_completion({1: -1.070, 2: -1.1}, {3: -1.0}), False),
        (create_completion({1: -1.0, 2: -1.1}, {3: -1.139}), False),
        # The tokens diverge at a near-tie, which ends the comparison.
        (create_completion({1: -1.06, 2: -1.05}, {9: -7.0}), True),
        (create_completion({1: -1.06, 2: -1.0}, {3: -1.0}), False),
        # Its token is not among the expected top logprobs.
        (create_completion({4: -1.0, 1: -1.01}, {3: -1.0}), False),
        (create_completion({1: math.nan}, {3: -1.0}), False),
        (create_completion({1: -1.0}), False),
        (dataclasses.replace(create_completion({1: -1.0}, {3: -1.0}), error="failed"), False),
    ],
)
def test_comparison_tolerances(actual, passes):
    expected = create_completion({1: -1.0, 2: -1.1}, {3: -1.0})
    if passes:
        assert compare_completions([expected], [actual]).prefill > 0.05
    else:
        with pytest.raises(AssertionError):
            compare_completions([expected], [actual])
