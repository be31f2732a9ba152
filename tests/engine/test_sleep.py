"""`sleep`, `wake_up`, `pause`, `resume` and `cancel_all` on a CPU."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from hotloop.engine.virtual_memory import HostRange
from tests.engine.helpers import (
    assert_greedy_tokens_match,
    create_greedy_params,
    create_params,
    create_prompts,
    get_core,
    get_token_ids,
)
from tests.models.model_helpers import create_reference_model

NORM_WEIGHT = "model.norm.weight"


def submit_and_pause(llm, prompt, params):
    """Return a stream that has run exactly three steps, with `llm` paused."""
    llm.pause()
    stream = llm.submit(prompt, params)
    core = get_core(llm)

    def run_steps():
        for _ in range(3):
            core.step()
        core.drain_steps()

    llm._batcher.run_between_steps(run_steps)
    return stream


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize(
    "options",
    [{}, dict(kv_cache_dtype="fp8", host_cache_tokens=256), dict(quantization="w8a8")],
    ids=["default", "fp8_host_tier", "w8a8"],
)
def test_running_request_continues_after_wake_up(create_llm, reference, level, options):
    llm = create_llm(page_size=4, **options)
    (prompt,) = create_prompts(20)
    params = create_params(1, 8, presence_penalty=1.0, logit_bias={7: 2.0})
    (expected,) = llm.generate(prompt, params)
    addresses = []
    for _ in range(2):
        stream = submit_and_pause(llm, prompt, params)
        llm.sleep(level)
        llm.resume()
        assert not get_core(llm).pool.k[0].view(torch.uint8).any()
        assert not llm.model.embedding.any()
        llm.wake_up()
        if level == 2:
            llm.load_weights(reference.state_dict())
        assert stream.result().token_ids == expected.token_ids
        addresses.append([get_core(llm).pool.k[0].data_ptr(), llm.model.embedding.data_ptr()])
    assert addresses[0] == addresses[1]
    assert llm.stats().preemptions == 2


def test_level_2_serves_only_after_all_weights_are_loaded(llm):
    new_reference = create_reference_model(seed=1, vocab_size=257)
    weights = new_reference.state_dict()
    norm_weight = weights.pop(NORM_WEIGHT)
    llm.sleep(2)
    stream = llm.submit("a", create_greedy_params(4))
    llm.load_weights(weights)  # while asleep
    llm.sleep(1)
    llm.wake_up()
    for blocking_call in stream.result, lambda: llm.generate("a"):
        with pytest.raises(RuntimeError, match=f"has not supplied {NORM_WEIGHT}"):
            blocking_call()
    assert llm.stats().steps == 0
    llm.load_weights({NORM_WEIGHT: norm_weight})
    assert get_token_ids(llm.generate("a", create_greedy_params(4))) == [stream.result().token_ids]
    assert_greedy_tokens_match(llm, new_reference, create_prompts(9))


def test_blocking_calls_raise_while_asleep(llm, reference):
    llm.wake_up()
    with pytest.raises(ValueError, match="level"):
        llm.sleep(3)
    llm.sleep()
    llm.sleep()
    stream = llm.submit("a")
    for blocking_call in stream.result, stream.__next__, lambda: llm.generate("a"):
        with pytest.raises(RuntimeError, match="wake_up"):
            blocking_call()
    llm.cancel_all()
    assert stream.result().finish_reason == "cancelled"
    llm.wake_up()
    assert_greedy_tokens_match(llm, reference, create_prompts(9))
    llm.sleep()
    cache = weakref.ref(get_core(llm).pool.k[0])
    llm.close()
    assert cache() is None
    with pytest.raises(RuntimeError, match="closed"):
        llm.wake_up()


def test_wake_up_can_be_repeated_after_running_out_of_memory(llm, reference):
    llm.sleep()
    with (
        mock.patch.object(HostRange, "map_memory", side_effect=[None, MemoryError, MemoryError]),
        pytest.raises(MemoryError),
    ):
        llm.wake_up()
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate("a")
    llm.wake_up()
    assert_greedy_tokens_match(llm, reference, create_prompts(9))


def test_warm_up_runs_again_only_when_graphs_are_stale(llm, reference):
    llm._lifecycle._memory._needs_capture = True  # as after moving a tensor on a GPU
    runner = get_core(llm).executor.runner
    with mock.patch.object(runner, "warm_up", wraps=runner.warm_up) as warm_up:
        for _ in range(2):
            llm.sleep()
            assert warm_up.call_count == 1
            llm.wake_up()
    assert_greedy_tokens_match(llm, reference, create_prompts(9))


def test_pause_delays_other_threads_and_raises_in_its_own(llm):
    llm.pause()
    with pytest.raises(RuntimeError, match="resume"):
        llm.generate("a")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(llm.generate, "a", create_greedy_params(2))
        try:
            with pytest.raises(TimeoutError):
                future.result(timeout=0.1)
            llm.sleep()
            llm.wake_up()
            assert llm.stats().steps == 0
        finally:
            llm.resume()
        assert future.result()[0].finish_reason == "length"


def test_cancel_all_finishes_running_and_waiting_requests(llm):
    streams = [submit_and_pause(llm, "a", create_greedy_params(50)), llm.submit("b")]
    llm.cancel_all()
    assert [stream.result().finish_reason for stream in streams] == ["cancelled"] * 2
    assert [len(stream.result().token_ids) for stream in streams] == [3, 0]


@pytest.mark.parametrize("keep_kv_cache", [False, True])
def test_keep_kv_cache_keeps_pages_and_fp8_scales(create_llm, reference, keep_kv_cache):
    llm = create_llm(kv_cache_dtype="fp8")
    name = "model.layers.0.self_attn.v_proj.weight"
    scales = get_core(llm).pool.v_scales[0]
    old_scales = scales.clone()
    stream = submit_and_pause(llm, "a" * 40, create_greedy_params(6))
    llm.load_weights({name: reference.state_dict()[name] * 4}, keep_kv_cache=keep_kv_cache)
    llm.resume()
    assert stream.result().finish_reason == "length"
    assert llm.stats().preemptions == (0 if keep_kv_cache else 1)
    assert torch.equal(scales, old_scales) == keep_kv_cache
