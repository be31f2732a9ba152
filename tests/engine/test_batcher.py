"""`Batcher` over a toy model, whose next token depends on every token in the cache."""

import asyncio
import threading

import pytest
import torch

from hotloop import Batcher, SamplingParams, Sequence
from hotloop.cache import KVPool

VOCAB_SIZE = 101
PAGE_SIZE = 4
TIMEOUT = 30
GREEDY = SamplingParams(temperature=0)


def compute_next_token(tokens):
    return sum((position + 1) * int(token) for position, token in enumerate(tokens)) % VOCAB_SIZE


def compute_output(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(compute_next_token(tokens))
    return tokens[len(prompt) :]


class ToyModel:
    """Its cache stores the token ids. Each forward pass calls `hook(logits)`."""

    def __init__(self, page_count=16):
        self.pool = KVPool(1, page_count, PAGE_SIZE, 1, 1, torch.float32, "cpu")
        self.cache = self.pool.k[0].view(page_count, PAGE_SIZE)
        self.batch_sizes = []
        self.hook = lambda logits: None

    def __call__(self, batch):
        self.cache.view(-1)[batch.slots] = batch.token_ids.float()
        logits = torch.zeros(len(batch.seq_lens), VOCAB_SIZE)
        for row, (pages, length) in enumerate(zip(batch.block_table, batch.seq_lens, strict=True)):
            assert batch.positions[batch.query_starts[row + 1] - 1] == length - 1
            logits[row, compute_next_token(self.cache[pages].flatten()[:length])] = 1
        self.batch_sizes.append(len(logits))
        self.hook(logits)
        return logits

    def prefill(self, prompt, remaining, eos_id=None, params=GREEDY):
        *history, next_token = prompt
        cache = self.pool.new_sequence()
        self.cache.view(-1)[cache.append(len(history))] = torch.tensor(history).float()
        cache.commit()
        return Sequence(tuple(prompt), cache, history, next_token, remaining, eos_id, params)

    def run_in_step(self, step_number, action):
        self.hook = lambda logits: len(self.batch_sizes) == step_number and action(logits)


@pytest.fixture
def model():
    return ToyModel()


@pytest.fixture(params=[0, 1], ids=["synchronous", "one_step_in_flight"])
def batcher(request, model):
    batcher = Batcher(model, model.pool, max_batch_size=4)
    batcher._core.executor.runner.max_in_flight_steps = request.param
    yield batcher
    batcher.stop()
    assert model.pool.allocator.free_pages == model.pool.pages


def read_stream(stream):
    """Return the tokens and the finish reason. There must be exactly one final event."""
    *events, final = stream
    assert final.done and final.token_id is None and not any(event.done for event in events)
    assert list(stream) == []
    return [event.token_id for event in events], final.finish_reason


def test_sequences_share_each_step(model, batcher):
    prompts = [5, 6, 7], [9]
    streams = [batcher.register(model.prefill(prompt, 3)) for prompt in prompts]
    batcher.start()
    for prompt, stream in zip(prompts, streams, strict=True):
        assert read_stream(stream) == (compute_output(prompt, 3), "length")
    batcher.stop()
    assert model.batch_sizes == [2, 2, 2]


def test_zero_remaining_tokens_launch_no_step(model, batcher):
    batcher.start()
    assert read_stream(batcher.register(model.prefill([1, 2], 0))) == ([], "length")
    assert model.batch_sizes == []


def test_eos_ends_only_its_own_sequence(model, batcher):
    tokens = compute_output([3, 4], 6)
    ignore_eos = SamplingParams(temperature=0, ignore_eos=True)
    stopped = batcher.register(model.prefill([3, 4], 6, tokens[2]))
    other = batcher.register(model.prefill([3, 4], 6, tokens[2], ignore_eos))
    batcher.start()
    assert read_stream(stopped) == (tokens[:3], "stop")
    assert read_stream(other) == (tokens, "length")


def test_each_sequence_has_its_own_settings(model, batcher):
    settings = [SamplingParams(seed=1), SamplingParams(seed=2), SamplingParams(top_k=1), GREEDY]
    streams = [batcher.register(model.prefill([8], 8, params=params)) for params in settings]
    batcher.start()
    first, second, top_one, greedy = (read_stream(stream)[0] for stream in streams)
    assert top_one == greedy == compute_output([8], 8) != first != second
    assert read_stream(batcher.register(model.prefill([8], 8, params=settings[0])))[0] == first


def test_more_sequences_than_rows_and_pages(model, batcher):
    prompts = [[token, token + 1, token + 2] for token in range(7)]
    streams = [batcher.register(model.prefill(prompt, 30)) for prompt in prompts]
    batcher.start()
    for prompt, stream in zip(prompts, streams, strict=True):
        assert read_stream(stream) == (compute_output(prompt, 30), "length")
    assert batcher.stats().preemptions and max(model.batch_sizes) == 4


@pytest.mark.parametrize(("remaining", "reason"), [(62, "length"), (63, "kv_cache_full")])
def test_output_ends_at_the_pools_capacity(model, batcher, remaining, reason):
    batcher.start()
    stream = batcher.register(model.prefill([1, 2], remaining))
    assert read_stream(stream) == (compute_output([1, 2], 62), reason)


def test_sequence_fails_if_the_caller_holds_the_pages(model, batcher):
    external_cache = model.pool.new_sequence()
    external_cache.append(56)
    batcher.start()
    completion = batcher.register(model.prefill([1, 2], 30)).result(TIMEOUT)
    assert completion.finish_reason == "error" and "no free pages" in completion.error
    external_cache.free()


def test_history_may_differ_from_the_cache(model, batcher):
    """The history then serves only the penalties, and may have ids outside the vocabulary."""
    first_token = compute_output([3, 4], 1)[0]
    plain, penalized = (
        model.prefill([3, 4], 4, params=SamplingParams(temperature=0, **settings))
        for settings in ({}, dict(repetition_penalty=2, logit_bias={0: 0.75}))
    )
    plain.history = penalized.history = [first_token, 10**6, 3]
    streams = batcher.register(plain), batcher.register(penalized)
    batcher.start()
    assert read_stream(streams[0]) == (compute_output([3, 4], 4), "length")
    assert read_stream(streams[1])[0][0] == 0


def test_cancel_before_the_start_and_during_a_step(model, batcher):
    early, late, other = (batcher.register(model.prefill([token], 8)) for token in (1, 2, 3))
    early.cancel()
    assert read_stream(early) == ([], "cancelled")
    in_step, resume = threading.Event(), threading.Event()
    model.run_in_step(3, lambda _: (in_step.set(), resume.wait(TIMEOUT)))
    batcher.start()
    assert in_step.wait(TIMEOUT)
    late.cancel()
    late.cancel()
    resume.set()
    tokens, reason = read_stream(late)
    assert reason == "cancelled" and tokens == compute_output([2], len(tokens)) and len(tokens) < 4
    assert read_stream(other) == (compute_output([3], 8), "length")


def test_failed_step_ends_only_the_requests_in_it(model, batcher):
    def raise_memory_error(logits):
        raise MemoryError

    model.run_in_step(2, raise_memory_error)
    streams = [batcher.register(model.prefill([token], 5)) for token in range(6)]
    batcher.start()
    for token, stream in enumerate(streams[:4]):
        assert read_stream(stream) == (compute_output([token], 1), "error")
        assert stream.result().error == "the step failed with MemoryError"
    for token, stream in enumerate(streams[4:], 4):
        assert read_stream(stream) == (compute_output([token], 5), "length")


def test_nan_logits_fail_only_their_own_request(model, batcher):
    model.run_in_step(2, lambda logits: logits[0].fill_(torch.nan))
    failing, healthy = (batcher.register(model.prefill([token], 5)) for token in (1, 2))
    batcher.start()
    assert read_stream(failing) == (compute_output([1], 1), "error")
    assert "NaN" in failing.result().error
    assert read_stream(healthy) == (compute_output([2], 5), "length")


def test_logit_bias_outside_the_vocabulary_fails_only_its_own_request(model, batcher):
    params = SamplingParams(logit_bias={1: 1.0, VOCAB_SIZE: 1.0})
    failing = batcher.register(model.prefill([1], 5, params=params))
    healthy = batcher.register(model.prefill([2], 5))
    batcher.start()
    assert read_stream(failing) == ([], "error") and "logit_bias" in failing.result().error
    assert read_stream(healthy) == (compute_output([2], 5), "length")


def test_logprobs_are_limited_to_the_vocabulary():
    pool = KVPool(1, 8, 4, 1, 1, torch.float32, "cpu")
    logits = torch.tensor([1.0, 3.0, 2.0])
    with Batcher(lambda batch: logits.repeat(len(batch.seq_lens), 1), pool) as batcher:
        for count in 5, 10**30:
            params = SamplingParams(temperature=0, logprobs=count)
            stream = batcher.register(Sequence(0, pool.new_sequence(), [], 0, 1, None, params))
            assert list(stream.result(TIMEOUT).top_logprobs[0]) == [1, 2, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_processors_leave_the_models_own_logits_unchanged(dtype):
    pool = KVPool(1, 8, 4, 1, 1, torch.float32, "cpu")
    logits = torch.tensor([[1.0, 3.0, 2.0]], dtype=dtype)
    params = SamplingParams(temperature=0, presence_penalty=5)
    with Batcher(lambda batch: logits, pool) as batcher:
        stream = batcher.register(Sequence(0, pool.new_sequence(), [], 0, 4, None, params))
        assert stream.result(TIMEOUT).token_ids == [1, 2, 0, 1]
    assert logits.tolist() == [[1, 3, 2]]


def test_stop_ends_running_and_waiting_streams(model, batcher):
    streams = [batcher.register(model.prefill([token], 5)) for token in range(6)]
    model.hook = lambda _: batcher.stop()
    batcher.start()
    assert {read_stream(stream)[1] for stream in streams} == {"cancelled"}
    with pytest.raises(RuntimeError, match="closed"):
        batcher.register(model.prefill([1], 1))


def test_abandoned_reader_blocks_no_request(model, batcher):
    abandoned, other = (batcher.register(model.prefill([token], 20)) for token in (1, 2))

    async def time_out():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(abandoned), 0.01)

    asyncio.run(time_out())  # its event loop closes, with a waiter still registered
    batcher.start()
    assert read_stream(other)[0] == compute_output([2], 20)
    assert read_stream(abandoned)[0] == compute_output([1], 20)


def test_invalid_sequences_are_rejected(model, batcher):
    sequence = model.prefill([1, 2], 3)
    for change, message in [
        (dict(remaining=-1), "remaining"),
        (dict(next_token=-4), "next_token"),
        (dict(cache=ToyModel().pool.new_sequence()), "another pool"),
        (dict(params=SamplingParams(stop="x")), "tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            batcher.register(Sequence(**vars(sequence) | change))
    batcher.register(sequence)
    with pytest.raises(ValueError, match="already registered"):
        batcher.register(sequence)


def test_error_names_the_expected_logits_shape(model):
    with Batcher(lambda batch: torch.zeros(VOCAB_SIZE), model.pool) as batcher:
        assert "logits [1, V]" in batcher.register(model.prefill([1], 1)).result(TIMEOUT).error
