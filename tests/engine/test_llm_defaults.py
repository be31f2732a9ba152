"""`seed`, default sampling parameters, the progress bar and `gpu_memory_utilization`."""

import json
import shutil
import sys
from unittest import mock

import pytest

from hotloop import LLM, SamplingParams
from hotloop.engine import kv_memory
from tests.engine.helpers import create_greedy_params, get_core


def test_seed_reproduces_requests_without_a_seed(create_llm):
    params = SamplingParams(max_tokens=4)
    first, second, other = (
        create_llm(seed=seed).generate(["a", "a"], params) for seed in (1, 1, 2)
    )
    assert first == second
    assert len({completion.seed for completion in first + other}) == 4


def test_default_sampling_params_come_from_the_checkpoint(create_llm, model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    (directory / "generation_config.json").write_text(json.dumps(dict(temperature=0.6, top_k=20)))
    params = create_llm(directory).get_default_sampling_params(top_k=5)
    assert params == SamplingParams(temperature=0.6, top_k=5)


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("use_tqdm", [None, False, True])
def test_progress_is_shown_on_stderr(llm, capsys, use_tqdm, is_terminal):
    with mock.patch.object(sys.stderr, "isatty", return_value=is_terminal):
        conversations = [[dict(role="user", content="a")]] * 3
        llm.chat(conversations, create_greedy_params(2), use_tqdm=use_tqdm)
    output = capsys.readouterr()
    assert not output.out
    if use_tqdm or (use_tqdm is None and is_terminal):
        assert "3/3" in output.err and "<00:00" in output.err and "tokens/s" in output.err
    else:
        assert not output.err


def test_memory_utilization_bounds_the_weights_and_the_pool(create_llm):
    total_bytes = 4 << 20
    with mock.patch.object(kv_memory, "get_host_memory_bytes", return_value=total_bytes):
        llm = create_llm(kv_cache_tokens=None, gpu_memory_utilization=0.5)
        for options in dict(kv_cache_tokens=100_000), dict(gpu_memory_utilization=0.001):
            with pytest.raises(MemoryError, match="gpu_memory_utilization"):
                create_llm(**dict(kv_cache_tokens=None, gpu_memory_utilization=0.5) | options)
    pool = get_core(llm).pool
    model_bytes = sum(tensor.nbytes for tensor in (*llm.model.parameters(), *llm.model.buffers()))
    assert 0 <= total_bytes // 2 - model_bytes - pool.pages * pool.page_bytes < pool.page_bytes


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gpu_memory_utilization", 0),
        ("gpu_memory_utilization", 90),
        ("gpu_memory_utilization", "0.5"),
        ("seed", "1"),
        ("data_parallel", 0),
        ("data_parallel", 2),
    ],
)
def test_error_names_the_invalid_option(model_directory, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        LLM(model_directory, **{name: value})
