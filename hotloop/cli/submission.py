"""Submits records to an `LLM`, and collects their completions in the order in which they finish."""

import dataclasses
import queue
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import hotloop
from hotloop.cli.input_file import Record
from hotloop.cli.output_file import SampleKey
from hotloop.cli.terminal import format_error
from hotloop.engine.sampling_params import SamplingParams
from hotloop.engine.seeds import derive_sample_seed

if TYPE_CHECKING:
    from hotloop import LLM, Completion, Stream
    from hotloop.engine.request import Request

MAX_IN_FLIGHT_REQUESTS = 4096  # keeps the batch full, and bounds the memory of queued requests
IDLE_TIMEOUT_SECONDS = 1.0

Results = Iterator[tuple[SampleKey, "Completion"]]


class Submission(NamedTuple):
    """A record with the parameters of the samples that `keys` lists: all of them, or one."""

    record: Record
    params: SamplingParams
    keys: list[SampleKey]


def plan_submissions(
    records: Sequence[Record], finished_keys: Container[SampleKey]
) -> Iterator[Submission]:
    """Yield the submissions that compute the samples that `finished_keys` lacks."""
    for index, record in enumerate(records):
        params = record.params
        keys = [(index, sample_index) for sample_index in range(params.n)]
        missing_keys = [key for key in keys if key not in finished_keys]
        if missing_keys == keys:
            yield Submission(record, params, keys)
            continue
        for key in missing_keys:
            seed = None if params.seed is None else derive_sample_seed(params.seed, key[1])
            yield Submission(record, dataclasses.replace(params, n=1, seed=seed), [key])


def complete_submissions(
    llm: "LLM", submissions: Iterable[Submission], use_chat: bool, on_idle: Callable[[], None]
) -> Results:
    """Yield each sample's key and completion. A rejected record's finish reason is "error".

    `on_idle` is called whenever no request has finished for `IDLE_TIMEOUT_SECONDS`.
    """
    unsubmitted = deque(submissions)
    in_flight: dict[Stream, SampleKey] = {}
    finished_streams: queue.SimpleQueue[Stream] = queue.SimpleQueue()
    while unsubmitted or in_flight:
        # Finished results take priority, so that an interruption loses none.
        if unsubmitted and len(in_flight) < MAX_IN_FLIGHT_REQUESTS and finished_streams.empty():
            submission = unsubmitted.popleft()
            try:
                prompt = encode_record(llm, submission.record, use_chat)
                streams = llm._start_requests(create_requests(llm, prompt, submission.params))
            except (TypeError, ValueError) as error:
                yield from create_error_results(submission, error)
            else:
                for stream, key in zip(streams, submission.keys, strict=True):
                    in_flight[stream] = key
                    stream.enqueue_when_finished(finished_streams)
            continue
        try:
            stream = finished_streams.get(timeout=IDLE_TIMEOUT_SECONDS)
        except queue.Empty:
            on_idle()
        else:
            yield in_flight.pop(stream), stream.result()


def encode_record(llm: "LLM", record: Record, use_chat: bool) -> str | list[int]:
    """Return the record's prompt, after the chat template if it is a conversation."""
    if record.error:
        raise ValueError(record.error)
    prompt = record.prompt
    if prompt is None:
        return llm.encode_chat(record.messages or [], **record.template_options)
    if use_chat and isinstance(prompt, str):
        return llm.encode_chat([{"role": "user", "content": prompt}], **record.template_options)
    if record.template_options:
        keys = " and ".join(record.template_options)
        raise ValueError(f'the chat template reads {keys}: use "messages", or text with --chat')
    return prompt


def create_requests(llm: "LLM", prompt: str | list[int], params: SamplingParams) -> list["Request"]:
    """Validate a prompt, and return its samples. `LLM.submit` takes only one sample."""
    return llm._inputs.create_samples(prompt, params)


def create_error_results(submission: Submission, error: Exception) -> Results:
    for key in submission.keys:
        completion = hotloop.Completion(
            text="",
            token_ids=[],
            logprobs=None,
            top_logprobs=None,
            ranks=None,
            finish_reason="error",
            seed=submission.params.seed or 0,
            error=format_error(error),
        )
        yield key, completion
