"""An `LLM` beside other threads that use the GPU.

A failed capture can break a process's CUDA state, so each scenario runs in its own process:
`python test_gpu_concurrency.py SCENARIO`. The file uses only the public API.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hotloop import LLM, SamplingParams

pytestmark = pytest.mark.gpu

TIMEOUT = 240
CONFIG = dict(
    model_type="llama",
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    dtype="bfloat16",
)
OPTIONS = dict(
    random_weights=True,
    kv_cache_tokens=1024,
    max_batch_size=1,
    max_step_tokens=16,
    capture_sizes=[4],
    prefix_caching=False,
)
PROMPT = list(range(10))  # longer than the capture size, so its prefill runs without a graph
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
POOLED_STREAM_COUNT = 32


def create_llm(**options):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(CONFIG))
        return LLM(directory, **OPTIONS | options)


def generate_tokens(llm):
    (completion,) = llm.generate(PROMPT, PARAMS)
    assert completion.finish_reason == "length", completion.error
    return completion.token_ids


@contextlib.contextmanager
def repeat_in_thread(action):
    """Call `action` repeatedly during the block, and raise its exception afterwards."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()
            time.sleep(0.001)

    with ThreadPoolExecutor(1) as threads:
        future = threads.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        future.result()


def capture_while_running(action, **capture_options):
    """Capture a graph of the user's own, during which another thread calls `action`."""
    counter = torch.zeros((), device="cuda") + 0  # also loads the kernel
    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as threads, torch.cuda.graph(graph, **capture_options):
        counter += 1
        threads.submit(action).result(60)
        counter += 1
    graph.replay()
    assert counter.item() == 2


def read_fp8_result_during_capture():
    with create_llm(kv_cache_dtype="fp8", graph_mode="eager") as llm:
        stream = llm.submit(PROMPT, PARAMS)
        expected = stream.result()

        def read_results():
            for _ in range(2 * POOLED_STREAM_COUNT):  # any use of the pool reaches the capture's
                assert stream.result() == expected

        capture_while_running(read_results, capture_error_mode="thread_local")


def generate_during_user_capture():
    with create_llm() as llm:
        expected = generate_tokens(llm)

        def check_tokens():
            assert generate_tokens(llm) == expected

        capture_while_running(check_tokens)  # in the default, global capture mode
        check_tokens()


def use_pooled_streams_during_start():
    counters = torch.zeros(POOLED_STREAM_COUNT, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in range(POOLED_STREAM_COUNT)]
    calls = []

    def increment_counters():
        for stream, counter in zip(streams, counters, strict=True):
            with torch.cuda.stream(stream):
                counter.add_(1)
        calls.append(None)

    with repeat_in_thread(increment_counters):
        llm = create_llm()
    with llm:
        generate_tokens(llm)
    torch.cuda.synchronize()
    # An increment that was captured would be missing, or repeated by each replay.
    assert counters.tolist() == [len(calls)] * POOLED_STREAM_COUNT


def call_randn_during_start():
    """torch 2.11 rejects its default generator in all threads during anyone's capture."""
    generator = torch.Generator("cuda")
    errors = []

    def call_randn():
        torch.randn(8, device="cuda", generator=generator)
        try:
            torch.randn(8, device="cuda")
        except RuntimeError as error:
            errors.append(str(error))

    call_randn()
    capture_while_running(call_randn, capture_error_mode="thread_local")
    errors_from_torch = set(errors)  # what a capture causes without hotloop
    errors.clear()
    with repeat_in_thread(call_randn):
        llm = create_llm()
    print(f"default generator: {len(errors)} errors; torch's own capture gives {errors_from_torch}")
    assert set(errors) <= errors_from_torch
    with llm:
        assert generate_tokens(llm) == generate_tokens(llm)
    torch.randn(8, device="cuda")


def start_second_llm_during_generation():
    with create_llm() as first_llm:
        expected = generate_tokens(first_llm)

        def check_first_llm():
            assert generate_tokens(first_llm) == expected

        # With other options, the second one compiles rather than loading from the cache.
        with repeat_in_thread(check_first_llm), create_llm(fuse=False) as second_llm:
            assert generate_tokens(second_llm) == generate_tokens(second_llm)
        check_first_llm()


@pytest.mark.parametrize(
    "scenario",
    [
        read_fp8_result_during_capture,
        generate_during_user_capture,
        use_pooled_streams_during_start,
        call_randn_during_start,
        start_second_llm_during_generation,
    ],
    ids=lambda scenario: scenario.__name__,
)
def test_scenario(scenario):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # imports the same hotloop
    command = sys.executable, __file__, scenario.__name__
    subprocess.run(command, env=env, check=True, timeout=TIMEOUT)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
