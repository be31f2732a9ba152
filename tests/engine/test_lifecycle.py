"""Closing, interrupting and forking a process that has an `LLM`."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from hotloop import LLM
from tests.engine.helpers import create_greedy_params, create_prompts, get_core


def test_keyboard_interrupt_cancels_the_requests_of_generate(llm):
    with (
        mock.patch.object(threading.Event, "wait", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        llm.generate(create_prompts(1, 2, 3), create_greedy_params(120))
    llm.generate("a", create_greedy_params(1))
    assert llm.stats().steps < 60 and llm.stats().free_pages == llm.stats().total_pages


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_close_ends_streams_and_frees_memory_without_gc(create_llm, kv_cache_dtype):
    llm = create_llm(max_batch_size=2, host_cache_tokens=64, kv_cache_dtype=kv_cache_dtype)
    tensors = [weakref.ref(llm.model.embedding), weakref.ref(get_core(llm).pool.k[0])]
    prompts = create_prompts(20, 20, 20)
    streams = [llm.submit(prompt, create_greedy_params(100)) for prompt in prompts]
    next(streams[0])
    gc.disable()
    try:
        llm.close()
        assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()
    assert [stream.result(0).finish_reason for stream in streams] == ["cancelled"] * 3
    with pytest.raises(RuntimeError, match="closed"):
        llm.submit("a")


def test_concurrent_close_calls_all_wait_for_the_end(create_llm):
    barrier = threading.Barrier(8)

    def close_llm(llm, stream):
        barrier.wait()
        llm.close()
        return stream.result(0).finish_reason, llm.stats().free_pages

    with ThreadPoolExecutor(8) as threads:
        for _ in range(5):
            llm = create_llm(host_cache_tokens=64)
            stream = llm.submit("a", create_greedy_params(120))
            futures = [threads.submit(close_llm, llm, stream) for _ in range(8)]
            assert {future.result() for future in futures} == {("cancelled", 128)}


def test_deleting_an_llm_ends_its_thread(model_directory):
    llm = LLM(model_directory, device="cpu")
    thread = llm._batcher._thread
    llm.generate("a", create_greedy_params(2))
    del llm
    assert not thread.is_alive()


FORKING_PROGRAM = """
import os, signal, sys, threading
import pytest
from hotloop import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu", kv_cache_tokens=256, host_cache_tokens=64)
params = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)
expected = llm.generate([1, 2], params)
in_step, resume = threading.Event(), threading.Event()

def block_step(*_):
    in_step.set()
    resume.wait()

llm.model.register_forward_pre_hook(block_step)
stream = llm.submit([1, 2], params)
in_step.wait()
if os.fork() == 0:
    signal.alarm(20)
    for call in (lambda: llm.submit([1]), lambda: llm.generate([1]), lambda: llm.load_weights({})):
        with pytest.raises(RuntimeError, match="forked child"):
            call()
    stream.cancel()
    assert "forked child" in stream.result().error
    llm.stats()
    llm.close()
    sys.exit(0)  # runs the atexit handlers and the finalizers
assert os.wait()[1] == 0
resume.set()
assert [stream.result()] == expected == llm.generate([1, 2], params)
"""


def test_forked_child_gets_errors_and_does_not_affect_the_parent(model_directory):
    subprocess.run(
        [sys.executable, "-c", FORKING_PROGRAM, model_directory], check=True, timeout=200
    )
