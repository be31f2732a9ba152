"""`sleep`, `wake_up` and `gpu_memory_utilization` on a GPU, which other processes may share."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from hotloop import LLM
from hotloop.cuda_graph import capture_cuda_graph, get_capture_stream
from hotloop.engine.virtual_memory import DeviceRange, GraphMemoryPool
from tests.engine.helpers import create_params, create_prompts, get_core
from tests.engine.test_gpu import write_config

pytestmark = pytest.mark.gpu

GIB = 1 << 30
OPTIONS = dict(
    random_weights=True,
    dtype="bfloat16",
    max_model_len=256,
    max_batch_size=8,
    max_step_tokens=64,
    capture_sizes=[8, 32],
    prefix_caching=False,
)


@pytest.fixture
def model(tmp_path):
    """Its weight matrices and sampler tables are large enough for `sleep` to release."""
    return write_config(tmp_path, num_hidden_layers=2, vocab_size=65536)


def create_weights(llm):
    generator = torch.Generator(llm.device).manual_seed(1)
    loaders = llm.model.get_weight_loaders()
    tensors = {}  # tied names share a loader
    for loader in dict.fromkeys(loaders.values()):
        tensor = torch.empty(loader.shape, dtype=torch.bfloat16, device=llm.device)
        tensors[loader] = tensor.normal_(loader.random_mean, loader.random_std, generator=generator)
    return {name: tensors[loaders[name]] for name in llm.model.get_weight_names()}


def get_free_bytes():
    return torch.cuda.mem_get_info()[0]


def test_graph_replays_after_its_memory_is_mapped_again():
    device = torch.device("cuda", torch.cuda.current_device())
    torch.ones(1, device=device).mul(2).add(1)  # creates the context, and loads the kernels
    address_range = DeviceRange(4 << 20, device.index)
    address_range.map_memory()
    x = address_range.create_tensor().view(torch.float32)
    assert x.data_ptr() == address_range.address
    pool = GraphMemoryPool()
    with pool.redirect_captures():
        graph, y = capture_cuda_graph(lambda: x.mul(2).add(1), get_capture_stream(device), None)
    assert pool.ranges
    for value in 1, 2:
        torch.cuda.synchronize()
        for each_range in address_range, *pool.ranges:
            each_range.release_memory()
            each_range.map_memory()
        x.fill_(value)
        graph.replay()
        assert y.unique().tolist() == [2 * value + 1]
    del graph, y
    pool.close()


@pytest.mark.parametrize(
    "options",
    [
        dict(graph_mode="eager"),
        dict(graph_mode="piecewise"),
        dict(graph_mode="full", kv_cache_dtype="fp8", host_cache_tokens=1024),
    ],
    ids=["eager", "piecewise", "full_fp8_host_tier"],
)
def test_output_is_unchanged_by_sleep(model, options):
    prompts = create_prompts(200, 150, 100, 17, 1)
    params = [
        create_params(index, 40, logprobs=2, presence_penalty=index / 2) for index in range(5)
    ]
    with LLM(model, **OPTIONS, kv_cache_tokens=1 << 12, **options) as llm:
        weights = create_weights(llm)
        llm.load_weights(weights)
        expected = llm.generate(prompts, params)
        assert [completion.finish_reason for completion in expected] == ["length"] * 5
        runner = get_core(llm).executor.runner
        with mock.patch.object(runner, "warm_up", wraps=runner.warm_up) as warm_up:
            for level in 1, 2, 1:
                replay_count = llm.stats().graph_replays
                llm.sleep(level)
                assert warm_up.call_count == 1
                llm.wake_up()
                if level == 2:
                    llm.load_weights(weights)
                assert llm.generate(prompts, params) == expected
                has_replayed = llm.stats().graph_replays > replay_count
                assert has_replayed == (options["graph_mode"] != "eager")

        stream = llm.submit(prompts[-1], create_params(0, 250))
        next(stream)
        llm.sleep()
        llm.wake_up()
        assert len(stream.result().token_ids) == 250
        llm.sleep()  # closing while asleep must work too


def test_sleep_and_close_return_memory_to_the_driver(model):
    gc.collect()
    allocated_bytes = torch.cuda.memory_allocated()
    # A token takes 8 KiB, so the pool takes 2 GiB.
    with LLM(model, **OPTIONS, kv_cache_tokens=1 << 18, graph_mode="eager") as llm:
        assert torch.cuda.memory_allocated() > allocated_bytes + 2 * GIB
        released_byte_counts = []
        for _ in range(5):
            llm.wake_up()
            free_bytes = get_free_bytes()
            llm.sleep()
            released_byte_counts.append(get_free_bytes() - free_bytes)
        # The median, because other processes allocate and free meanwhile.
        assert sorted(released_byte_counts)[2] > 1.5 * GIB
        assert torch.cuda.memory_allocated() < allocated_bytes + (64 << 20)
        llm.wake_up()
        pool_range = weakref.ref(
            next(iter(llm._lifecycle._memory._transient.values())).address_range
        )
    assert pool_range() is None


def test_memory_utilization_bounds_the_reserved_memory(model):
    gc.collect()
    torch.cuda.empty_cache()
    reserved_bytes = torch.cuda.memory_reserved()
    utilization = 2 * GIB / torch.cuda.mem_get_info()[1]
    options = OPTIONS | dict(max_model_len=32768)  # the default pool would take 2 GiB
    with LLM(model, **options, gpu_memory_utilization=utilization) as llm:
        torch.cuda.empty_cache()  # the compiler's autotuning leaves a large buffer cached
        llm.generate(create_prompts(200, 100), create_params(0, logprobs=2, presence_penalty=1.0))
        assert GIB < torch.cuda.memory_reserved() - reserved_bytes <= 2 * GIB
