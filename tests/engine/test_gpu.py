"""The runtime on a GPU, with the Qwen3-0.6B architecture and random weights."""

import functools
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from triton.runtime.jit import JITFunction

from benchmarks.workloads import get_model_config
from hotloop import LLM, Batcher, SamplingParams, Sequence, ops
from hotloop.cache import KVPool
from hotloop.engine.distributed import TensorParallelGroups
from hotloop.testing import compare_completions, compare_logprobs
from tests.engine import helpers
from tests.engine.fault_injection import drop_kv_writes
from tests.engine.helpers import create_greedy_params, create_params, get_token_ids

pytestmark = pytest.mark.gpu

OPTIONS = dict(random_weights=True, dtype="bfloat16", max_model_len=2048, kv_cache_tokens=4096)
MODES = {
    "piecewise": dict(graph_mode="piecewise", capture_sizes=[1, 2, 4, 8]),
    "full": dict(graph_mode="full", capture_sizes=[4, 8, 32, 64]),
    "full_decode_only": dict(graph_mode="full_decode_only", capture_sizes=[4, 8, 32, 64]),
    "static": dict(graph_mode="full", capture_sizes=[4, 8], static_kernels=True),
    "fp8": dict(graph_mode="full", capture_sizes=[4, 8, 32, 64], kv_cache_dtype="fp8"),
}
SAMPLER_SETTINGS = [
    dict(temperature=0),
    dict(top_k=50, top_p=0.9, logprobs=5),
    dict(min_p=0.1, logprobs=0, logprobs_mode="processed", repetition_penalty=1.1),
    dict(logprobs=1, logit_bias={3: 6.0}, frequency_penalty=0.5),
    dict(logprobs=200),
    dict(top_k=20, logprobs=30, logprobs_mode="processed", presence_penalty=1.0),
]

create_prompts = functools.partial(helpers.create_prompts, vocab_size=10000)


def write_config(directory, **changes):
    (directory / "config.json").write_text(json.dumps(get_model_config("qwen3-0.6b") | changes))
    return directory


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("mode", MODES)
def test_mode_matches_eager(tmp_path, mode, fuse):
    # With 512 tokens per step, there are whole prompts, chunks and mixed steps. Six requests run at
    # a time, so the last three start beside decodes, in a step that has a graph.
    prompts = create_prompts(700, 1500, 130, 1, 5, 17, 3, 2, 2)
    options = OPTIONS | dict(max_batch_size=6, max_step_tokens=512, fuse=fuse) | MODES[mode]
    compare_logprobs(write_config(tmp_path), prompts, **options)


def test_comparison_fails_without_a_replay(tmp_path):
    model = write_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(AssertionError, match="no CUDA graph was replayed"):
        compare_logprobs(model, create_prompts(3), graph_mode="eager", **OPTIONS)


def test_comparison_fails_on_a_dropped_kv_write(tmp_path):
    options = OPTIONS | dict(capture_sizes=[4], max_batch_size=6, max_step_tokens=128)
    with drop_kv_writes(14), pytest.raises(AssertionError, match="over the limit") as caught:
        compare_logprobs(write_config(tmp_path), create_prompts(1, 5, 17, 60), **options)
    print(caught.value)


def test_nothing_compiles_after_warm_up_and_close_frees_the_memory(tmp_path):
    torch.zeros(1, device="cuda")
    gc.collect()
    allocated_bytes = torch.cuda.memory_allocated()
    options = OPTIONS | dict(max_batch_size=40, max_step_tokens=1024, host_cache_tokens=4096)
    with LLM(write_config(tmp_path, num_hidden_layers=2), **options) as llm:
        trace_count = counters["stats"]["unique_graphs"]
        with mock.patch.object(
            JITFunction, "_do_compile", autospec=True, side_effect=JITFunction._do_compile
        ) as compile_kernel:
            for seed, settings in enumerate(SAMPLER_SETTINGS):
                prompts = create_prompts(*range(1, 400, 10), 1900, seed=seed)
                params = [SamplingParams(max_tokens=count, **settings) for count in range(1, 42)]
                completions = llm.generate(prompts, params) + llm.generate(prompts[:5], params[:5])
                assert not any(completion.error for completion in completions)
        assert not [call.args[:2] for call in compile_kernel.call_args_list]
        assert counters["stats"]["unique_graphs"] == trace_count
        assert llm.stats().graph_replays == llm.stats().steps
    assert torch.cuda.memory_allocated() - allocated_bytes < 64 << 20  # cuBLAS keeps a workspace


@pytest.mark.parametrize("mode", ["full", "piecewise"])
def test_sampler_graphs_with_threads_preemption_and_new_weights(tmp_path, mode):
    """In fp32, so that batching changes no token."""
    model = write_config(tmp_path, num_hidden_layers=2, vocab_size=10000)
    options = OPTIONS | dict(dtype="float32", max_batch_size=8, max_step_tokens=64)
    prompts = create_prompts(*range(20, 60, 5))
    params = [create_params(seed, 40, **SAMPLER_SETTINGS[seed % 6]) for seed in range(8)]
    weights = {"model.layers.0.self_attn.o_proj.weight": torch.randn(1024, 2048) * 0.02}
    with LLM(model, graph_mode="eager", **options) as eager_llm:
        expected = eager_llm.generate(prompts, params)
        eager_llm.load_weights(weights)
        updated_tokens = get_token_ids(eager_llm.generate(prompts, params))
    options |= dict(kv_cache_tokens=256, host_cache_tokens=256, capture_sizes=[4, 8, 64])
    with LLM(model, graph_mode=mode, **options) as llm, ThreadPoolExecutor(4) as threads:
        streams = list(threads.map(llm.submit, prompts, params))
        for stream, expected_completion in zip(streams, expected, strict=True):
            assert stream.result().error is None
            assert stream.result().token_ids == expected_completion.token_ids
            assert stream.result().logprobs == pytest.approx(expected_completion.logprobs, abs=1e-3)
        llm.load_weights(weights)
        assert get_token_ids(llm.generate(prompts, params)) == updated_tokens
        stats = llm.stats()
    assert updated_tokens != get_token_ids(expected)
    assert stats.preemptions and stats.graph_replays == stats.steps
    assert stats.free_pages == stats.total_pages


def test_captured_graphs_use_recalibrated_fp8_scales(tmp_path):
    model = write_config(tmp_path, num_hidden_layers=2)
    options = OPTIONS | dict(max_batch_size=6, max_step_tokens=512) | MODES["fp8"]
    prefix = "model.layers.0.self_attn"
    weights = {
        f"{prefix}.v_proj.weight": torch.randn(1024, 1024) * 30,
        f"{prefix}.o_proj.weight": torch.randn(1024, 2048) * 2e-5,
    }
    results = []
    for graph_mode in "eager", "full":
        with LLM(model, **options | dict(graph_mode=graph_mode)) as llm:
            llm.load_weights(weights)
            results.append(llm.generate(create_prompts(5, 17), create_greedy_params(logprobs=20)))
            assert llm.stats().kv_saturated == 0
            helpers.get_core(llm).pool.k_scales[0].div_(1000)
            with pytest.warns(RuntimeWarning, match="clipped"):
                llm.generate(create_prompts(3, seed=1), create_greedy_params(2))
    compare_completions(*results)


def test_own_model_in_piecewise_mode_matches_eager():
    pool = KVPool(1, 8, 16, 2, 32, torch.float32, "cuda")
    embedding = torch.randn(256, 3, 2, 32, device="cuda")
    head = torch.randn(64, 256, device="cuda") * 0.1
    k_cache, v_cache = pool.k[0], pool.v[0]

    def compute_logits(batch):
        q, k, v = embedding[batch.token_ids].unbind(1)
        ops.write_kv(k, v, k_cache, v_cache, batch.slots)
        metadata = batch.block_table, batch.seq_lens, batch.query_starts
        hidden_states = ops.paged_attention(q, k_cache, v_cache, *metadata).flatten(1)
        return hidden_states[batch.query_starts[1:] - 1] @ head

    results = []
    for mode in "eager", "piecewise":
        options = dict(max_step_tokens=16, graph_mode=mode, capture_sizes=[4])
        with Batcher(compute_logits, pool, 4, **options) as batcher:
            sequences = [
                Sequence(token, pool.new_sequence(), [], token, 20, None, create_params(token))
                for token in range(3)
            ]
            streams = [batcher.register(sequence) for sequence in sequences]
            results.append([stream.result(60) for stream in streams])
            replay_count = batcher.stats().graph_replays
    assert results[0] == results[1] and replay_count >= 20


def test_nccl_with_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    model = write_config(tmp_path, num_hidden_layers=2)
    prompts = create_prompts(700, 1, 5, 17)
    options = OPTIONS | dict(max_batch_size=6, max_step_tokens=512) | MODES["full"]
    params = create_greedy_params(16, logprobs=20)
    with LLM(model, **options | dict(graph_mode="eager")) as local_llm:
        expected = local_llm.generate(prompts, params)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        groups = TensorParallelGroups(device)
        assert torch.distributed.get_backend(groups.model_group) == "nccl"
        assert groups.model_group.bound_device_id == device
        with (
            mock.patch("hotloop.engine.llm._create_groups", return_value=groups),
            LLM(model, **options) as llm,
        ):
            print(compare_completions(expected, llm.generate(prompts, params)))
            assert llm.stats().graph_replays
    finally:
        torch.distributed.destroy_process_group()
