"""Scheduling, preemption and failure handling, through `EngineCore.step`."""

import functools
import random
from unittest import mock

import torch
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine.synchronous_engine import SynchronousEngine

PREFIXES = [tuple(random.Random(index).choices(range(96), k=24)) for index in range(2)]
SETTINGS = [
    dict(seed=0),
    dict(seed=1, frequency_penalty=1, repetition_penalty=1.5, logit_bias={3: 2}, logprobs=1),
]


@functools.cache
def generate_alone(prompt, settings_index=0):
    engine = SynchronousEngine(max_step_tokens=64)
    stream = engine.submit(prompt, 10, use_prefix_cache=False, **SETTINGS[settings_index])
    engine.run_to_completion()
    return stream.result(0).token_ids


def inject_launch_error(engine):
    """Return a context in which a step fails before the last layer writes its keys and values."""
    return mock.patch.object(engine.model.layers[-1], "forward", side_effect=MemoryError)


@seed(0)
@settings(max_examples=30, stateful_step_count=40, deadline=None, database=None)
class SchedulerMachine(RuleBasedStateMachine):
    """Whatever happens around it, a request gets a prefix of the tokens that it gets alone."""

    @initialize(host_page_count=st.sampled_from([3, 32, 0]))
    def create_engine(self, host_page_count):
        self.engine = SynchronousEngine(host_page_count=host_page_count)
        self.submissions = []
        self.streams_in_failed_steps = set()

    @rule(
        prefix=st.sampled_from(PREFIXES),
        length=st.sampled_from([17, 1, 3, 4, 5, 8, 24]),
        max_tokens=st.sampled_from([10, 1, 2, 5]),
        settings_index=st.integers(0, 1),
        use_prefix_cache=st.booleans(),
        has_stop_id=st.booleans(),
        step_count=st.integers(0, 3),
    )
    def submit_request(
        self, prefix, length, max_tokens, settings_index, use_prefix_cache, has_stop_id, step_count
    ):
        prompt = prefix[:length]
        expected = generate_alone(prompt, settings_index)[:max_tokens]
        stop_ids = []
        if has_stop_id:
            stop_ids = [expected[max_tokens // 2]]
            expected = expected[: expected.index(stop_ids[0]) + 1]
        stream = self.engine.submit(
            prompt, max_tokens, use_prefix_cache, stop_ids, **SETTINGS[settings_index]
        )
        self.submissions.append((stream, expected))
        self.engine.run_steps(step_count)

    @rule(step_count=st.integers(1, 6))
    def run_steps(self, step_count):
        self.engine.run_steps(step_count)

    @rule()
    def run_failing_step(self):
        unfinished = [stream for stream, _ in self.submissions if not stream._request.finish_reason]
        with inject_launch_error(self.engine):
            self.engine.run_steps(1)
        failed = [stream for stream in unfinished if stream._request.finish_reason == "error"]
        assert len(failed) <= 4  # the batch size
        self.streams_in_failed_steps.update(failed)

    @precondition(lambda self: self.submissions)
    @rule(age=st.integers(1, 4))
    def cancel_request(self, age):
        stream, _ = self.submissions[-age:][0]
        stream.cancel()

    @precondition(lambda self: self.engine.scheduler.running)
    @rule(age=st.integers(1, 4))
    def preempt_request(self, age):
        self.engine.core.drain_steps()
        if running := list(self.engine.scheduler.running):
            self.engine.scheduler.preempt_request(running[-age:][0])

    @rule()
    def evict_and_overwrite_free_pages(self):
        pool = self.engine.pool
        pages = pool.allocator.allocate(pool.allocator.free_pages)
        for cache in (*pool.k, *pool.v):
            cache[pages] = torch.nan
        pool.allocator.release(pages)

    @invariant()
    def check_unreferenced_pages_are_free(self):
        get_pages = self.engine.core.kv_cache.get_pages
        used = {page for state in self.engine.scheduler.running for page in get_pages(state.row)}
        assert self.engine.pool.allocator.free_pages + len(used) == self.engine.pool.pages

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        self.engine.run_to_completion(20 * len(self.submissions) + 5)
        for stream, expected in self.submissions:
            *events, final = stream
            actual = [event.token_id for event in events]
            assert final.done
            assert (final.error is not None) == (stream in self.streams_in_failed_steps)
            if final.finish_reason in ("cancelled", "error"):
                expected = expected[: len(actual)]
            assert actual == expected


TestScheduler = SchedulerMachine.TestCase


def test_small_requests_do_not_starve_a_large_one():
    engine = SynchronousEngine()
    small = [engine.submit(PREFIXES[1][:2], 4, use_prefix_cache=False) for _ in range(4)]
    large = engine.submit(PREFIXES[0], 16)  # needs every page by its end
    for _ in range(30):
        small.append(engine.submit(PREFIXES[1][:2], 4, use_prefix_cache=False))
        engine.run_steps(1)
    assert len(large.result(0).token_ids) == 16
    engine.run_to_completion(60)
    assert {stream.result(0).finish_reason for stream in small} == {"length"}


def test_cancel_in_every_state_frees_every_page():
    visited = set()
    for step_count in range(22):
        engine = SynchronousEngine(host_page_count=16)
        other = engine.submit(PREFIXES[0][:12], 10, use_prefix_cache=False)
        stream = engine.submit(PREFIXES[1][:19], 10, use_prefix_cache=False)
        state = next(reversed(engine.scheduler.waiting))
        engine.run_steps(step_count)
        if engine.scheduler.partial_prefill is state:
            visited.add("prefilling")
        elif state.was_preempted and len(engine.host_tier):
            visited.add("resumed" if state.row >= 0 else "offloaded")
        elif not state.was_preempted:
            visited.add("decoding" if state.row >= 0 else "waiting")
        stream.cancel()
        engine.run_to_completion(20)
        assert sum(event.done for event in stream) == 1
        assert other.result(0).token_ids == generate_alone(PREFIXES[0][:12])
        assert len(engine.host_tier) == 0
    assert visited == {"waiting", "prefilling", "decoding", "offloaded", "resumed"}


def test_failed_step_removes_only_its_own_pages_from_the_prefix_cache():
    engine = SynchronousEngine(page_count=32, max_step_tokens=64)
    engine.submit(PREFIXES[0][:9], 1)
    engine.run_to_completion()
    failing = [engine.submit(PREFIXES[0][:17], 10) for _ in range(4)]
    queued = engine.submit(PREFIXES[0][:17], 10)
    with inject_launch_error(engine):
        engine.run_steps(1)
    hit_count = engine.core.get_stats().prefix_hit_tokens
    engine.run_to_completion()
    assert {stream.result(0).finish_reason for stream in failing} == {"error"}
    assert queued.result(0).token_ids == generate_alone(PREFIXES[0][:17])
    assert engine.core.get_stats().prefix_hit_tokens - hit_count == 8


def test_error_while_reading_a_step_ends_the_steps_in_flight():
    engine = SynchronousEngine(page_count=32)
    failing = engine.submit(PREFIXES[0], 10)  # its prefill fills two steps
    queued = engine.submit(PREFIXES[0], 10)
    with mock.patch.object(engine.core.executor, "read_output", side_effect=OSError("bus error")):
        engine.run_steps(2)
    engine.run_to_completion()
    assert failing.result(0).error == "the step failed with OSError: bus error"
    assert queued.result(0).token_ids == generate_alone(PREFIXES[0])
    assert engine.core.get_stats().prefix_hit_tokens == 0


def test_failed_restore_from_the_host_tier_ends_only_its_own_request():
    engine = SynchronousEngine(host_page_count=16)
    engine.submit(PREFIXES[0][:9], 1)
    engine.run_to_completion()
    engine.pool.allocator.release(engine.pool.allocator.allocate(engine.pool.pages))
    healthy = engine.submit(PREFIXES[1][:3], 10)
    failing = engine.submit(PREFIXES[0][:9], 10)
    with mock.patch.object(engine.host_tier, "restore", side_effect=MemoryError):
        engine.run_to_completion()
    assert failing.result(0).error == "allocating KV pages failed with MemoryError"
    assert healthy.result(0).token_ids == generate_alone(PREFIXES[1][:3])


def test_error_in_output_processing_ends_only_its_own_request():
    engine = SynchronousEngine()
    failing, healthy = (engine.submit(prefix[:3], 10) for prefix in PREFIXES)
    failing._request.append_token = mock.Mock(side_effect=ValueError("invalid token"))
    engine.run_to_completion()
    assert "ValueError: invalid token" in failing.result(0).error
    assert healthy.result(0).token_ids == generate_alone(PREFIXES[1][:3])


def test_output_may_have_several_tokens_per_request():
    engine = SynchronousEngine()
    stream = engine.submit(PREFIXES[0][:3], 10, stop_ids=[7])
    engine.run_steps(1)
    read_output = engine.core.executor.read_output

    def read_four_tokens(launched):
        output = read_output(launched)
        output.token_ids[0] = [5, 6, 7, 8]
        return output

    with mock.patch.object(engine.core.executor, "read_output", read_four_tokens):
        engine.core.drain_steps()
    assert (stream.result(0).token_ids, stream.result(0).finish_reason) == ([5, 6, 7], "stop")
