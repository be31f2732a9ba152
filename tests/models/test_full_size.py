"""The full-size Qwen3-0.6B architecture on a GPU, with random weights."""

from unittest import mock

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees

from benchmarks.stock_step import QWEN3_0_6B, create_step_inputs, run_decode_step
from benchmarks.workloads import MODELS
from hotloop import ops
from hotloop.engine.compiled import compile_model
from hotloop.models import parse_config, random_model
from hotloop.ops.plan import Plan
from tests.models.model_helpers import (
    bind_pool,
    compute_paged_logits,
    compute_reference_logits,
    drop_kv_writes,
)

pytestmark = pytest.mark.gpu

STEPS = [(300, 17, 1, 64), (1, 40, 1, 1), *[(1, 1, 1, 1)] * 5]


@pytest.fixture(scope="module")
def model():
    return random_model(parse_config(QWEN3_0_6B), "cuda")


@pytest.fixture(scope="module")
def assert_accurate(model):
    """Check logits against transformers in fp32, allowing twice the error that it has in bf16."""
    config = transformers.AutoConfig.for_model(**QWEN3_0_6B)
    with model.device:
        reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    weights = dict(reference.eval().requires_grad_(False).named_parameters())
    loaders = model.get_weight_loaders()
    for name, weight in weights.items():
        loader = loaders[name]
        weight.copy_(weight.normal_(loader.random_mean, loader.random_std).bfloat16())
    model.load_weights(weights)
    expected = compute_reference_logits(reference, STEPS)
    for weight in weights.values():  # `reference.bfloat16()` would round RoPE's frequencies too
        weight.data = weight.bfloat16()

    def compute_errors(logits):
        error = (logits - expected).flatten(1)
        return torch.stack([error.abs().amax(1), error.square().mean(1).sqrt()])

    baseline_errors = compute_errors(compute_reference_logits(reference, STEPS))

    def check_logits(logits):
        errors = compute_errors(logits)
        print("max and RMS error:", errors.amax(1), "in transformers:", baseline_errors.amax(1))
        assert (errors <= 2 * baseline_errors).all()

    return check_logits


@pytest.fixture
def pool(model):
    torch.compiler.reset()
    counters.clear()
    yield bind_pool(model, pages=64, page_size=16)
    torch.compiler.reset()


def test_the_decode_step_replays_under_stock_compile(model, pool, assert_accurate):
    compiled = torch.compile(run_decode_step, mode="reduce-overhead", fullgraph=True)
    _, temperature, seeds, top_k, top_p = create_step_inputs(model, len(STEPS[0]))
    launched = []

    def record_launch(*args, run=Plan.run):
        launched[-1] = True
        return run(*args)

    def forward(batch):
        if not batch.decode_only:
            return model(batch)
        seeds.add_(100)
        torch.compiler.cudagraph_mark_step_begin()
        launched.append(False)
        with mock.patch.object(Plan, "run", record_launch):
            tokens, logits = compiled(model, batch, temperature, seeds, top_k, top_p)
        positions = batch.positions.long()
        assert torch.equal(tokens, ops.sample(logits, temperature, seeds, positions, top_k, top_p))
        return logits

    assert_accurate(compute_paged_logits(model, STEPS, pool, forward, padding=0))
    assert launched == [True, True, False, False, False], "a warm-up, a capture, then replays"
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert list(cudagraph_trees.get_manager(0, create_if_none_exists=False).get_roots())
    for _ in range(3):  # another size records a second graph, from the first one's checkpoint
        torch.compiler.cudagraph_mark_step_begin()
        compiled(model, *create_step_inputs(model, 1))
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_eager_logits_are_accurate_and_a_dropped_write_is_not(model, pool, assert_accurate):
    assert_accurate(compute_paged_logits(model, STEPS, pool))
    with drop_kv_writes(model.layers[14]):
        faulty = compute_paged_logits(model, STEPS, bind_pool(model, pages=64, page_size=16))
    with pytest.raises(AssertionError):
        assert_accurate(faulty)


def test_fused_logits_are_accurate(model, pool, assert_accurate):
    assert_accurate(
        compute_paged_logits(model, STEPS, pool, compile_model(model, True, {}, dynamic=True))
    )


def assert_replays_are_deterministic(model, batch_size):
    """Kernels overlap only in a graph, so only a replay can expose a race between them."""
    pool = bind_pool(model, pages=40 * batch_size, page_size=16)
    for cache in (*pool.k, *pool.v):
        if cache is not None:
            cache.normal_()
    batch = create_step_inputs(model, batch_size)[0]
    fused = compile_model(model, True, {}, dynamic=False)
    expected = fused(batch)
    graph = torch.cuda.CUDAGraph()
    mismatch_count = torch.zeros((), dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph):
        mismatch_count += (fused(batch) != expected).sum()
    for _ in range(1000):
        graph.replay()
    assert mismatch_count == 0 and expected.std() > 0.1


@pytest.mark.parametrize("batch_size", [1, 8, 64])
def test_graph_replays_are_bitwise_identical(model, pool, batch_size):
    assert_replays_are_deterministic(model, batch_size)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_moe_graph_replays_are_bitwise_identical(pool, batch_size):
    config = parse_config(MODELS["deepseek-v2-lite"] | dict(num_hidden_layers=3))
    assert_replays_are_deterministic(random_model(config, "cuda", quantization="w8a8"), batch_size)
