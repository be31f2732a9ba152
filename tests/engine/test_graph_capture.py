"""Capture and replay on the CPU, with graphs that record and repeat dispatched ops."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

from hotloop.compat.torch_internals import TorchDispatchMode
from hotloop.engine.config import GraphConfig
from tests.engine.helpers import create_prompts
from tests.engine.synchronous_engine import SynchronousEngine

LAYER_COUNT = 2
SETTINGS = [
    dict(temperature=0, prompt_logprobs=1),
    dict(top_k=5, logprobs=2, min_tokens=4, stop_ids=[95]),
    dict(presence_penalty=2, repetition_penalty=1.5),
    dict(logit_bias={3: 4}, logprobs=30),
    dict(top_p=0.8, frequency_penalty=1, logprobs=3, logprobs_mode="processed"),
]


class RecordedGraph:
    """Like a CUDA graph, it repeats its ops on the same memory and runs no other Python."""

    def __init__(self):
        self.calls = []

    def replay(self):
        for op, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
                if output is not None:
                    output.copy_(value)


class GraphRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.graphs = []
        self.is_capturing = False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @contextlib.contextmanager
    def open_capture(self):
        assert not self.is_capturing
        self.graphs.append(RecordedGraph())
        self.is_capturing = True
        yield self.graphs[-1]
        self.is_capturing = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        launches_nothing = op.is_view or "empty" in op.name() or op.name().startswith("aten::set_")
        if self.is_capturing and not launches_nothing:
            assert op.name() != "aten::_local_scalar_dense", "a capture cannot read a tensor"
            self.graphs[-1].calls.append((op, args, kwargs or {}, tree_leaves(result)))
        return result


def warm_up_engine(mode, sizes):
    engine = SynchronousEngine(page_count=12, graphs=GraphConfig(mode, sizes))
    recorder = GraphRecorder()
    patch = mock.patch(
        "hotloop.engine.graphs.create_graph_capturer", return_value=recorder.open_capture
    )
    with patch, torch.no_grad(), recorder:
        engine.core.warm_up(check_open=lambda: None)
    return engine, recorder.graphs


def list_attention_calls(graphs):
    calls = itertools.chain.from_iterable(graph.calls for graph in graphs)
    return [op for op, *_ in calls if op.name() == "hotloop::paged_attention"]


def run_requests(engine):
    """Run each setting alone, and then all together with chunked prefill and preemption."""
    prompts = create_prompts(9, 3, 17, 6, 14, vocab_size=96)
    streams = []
    for indices in [*([index] for index in range(5)), range(5)]:
        streams += [engine.submit(prompts[index], 8, **SETTINGS[index]) for index in indices]
        engine.run_to_completion()
    assert engine.core.get_stats().preemptions
    return [stream.result(0) for stream in streams]


@pytest.mark.parametrize("mode", ["full", "full_decode_only", "piecewise"])
def test_replayed_steps_match_eager(mode):
    # Inductor's CPU kernels bypass the dispatcher, so the recorder needs an uncompiled model.
    with mock.patch("hotloop.engine.graphs.compile_model", lambda model, *_, **__: model):
        engine, graphs = warm_up_engine(mode, (2, 4, 12))
    assert bool(list_attention_calls(graphs)) == (mode != "piecewise")
    expected_completions = run_requests(SynchronousEngine(page_count=12))
    for actual, expected in zip(run_requests(engine), expected_completions, strict=True):
        assert (actual.token_ids, actual.ranks) == (expected.token_ids, expected.ranks)
        assert actual.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-4)
        assert actual.finish_reason == "length"
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    stats = engine.core.get_stats()
    assert 0 < stats.graph_replays <= stats.steps
    assert (stats.graph_replays == stats.steps) == (mode != "full_decode_only")


def test_compiled_model_is_split_at_attention_without_recompiling():
    trace_count = counters["stats"]["unique_graphs"]
    _, graphs = warm_up_engine("piecewise", (4,))
    assert counters["stats"]["unique_graphs"] - trace_count == 2  # decode-only and mixed
    assert not list_attention_calls(graphs)
    sampler_graphs = [
        graph for graph in graphs if any(op.name() == "hotloop::sample" for op, *_ in graph.calls)
    ]
    assert len(graphs) - len(sampler_graphs) == 2 * (LAYER_COUNT + 1)
