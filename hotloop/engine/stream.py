"""Output processing: a request's tokens as a stream of events, or as one completion."""

import asyncio
import contextlib
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from hotloop.engine.detokenizer import Detokenizer
from hotloop.engine.request import Request


@dataclass(frozen=True)
class Event:
    """One token, or with `done` the end of the stream. The final event has no token."""

    token_id: int | None
    text: str = ""
    done: bool = False
    finish_reason: str | None = None
    error: str | None = None
    logprob: float | None = None  # if `logprobs` is set


@dataclass(frozen=True)
class Completion:
    """A finished request. The logprobs, ranks and cutoffs are None unless requested.

    The three prompt lists start with None, for the first token. They are None if the request was
    cancelled or failed before its prefill ended.

    With processed logprobs, the cutoff is the last token that the filters kept at each step, in
    order of descending logit and then ascending id. Its logit includes penalties and `logit_bias`,
    and is not divided by the temperature.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    ranks: list[int] | None
    finish_reason: str
    seed: int
    error: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_index: int = 0
    sample_index: int = 0
    stop_reason: str | int | None = None  # the entry of `stop` or `stop_token_ids` that matched
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    prompt_ranks: list[int | None] | None = None
    cutoff_logits: list[float] | None = None
    cutoff_token_ids: list[int] | None = None


def wake_readers(requests: Iterable[Request]) -> None:
    """Wake the readers of `requests`, with one callback per asyncio event loop."""
    futures_by_loop = defaultdict(list)
    for request in requests:
        while request.waiters:
            waiter = request.waiters.pop()
            if isinstance(waiter, threading.Event):
                waiter.set()
            else:
                futures_by_loop[waiter.get_loop()].append(waiter)
    for loop, futures in futures_by_loop.items():
        with contextlib.suppress(RuntimeError):  # the event loop is closed
            loop.call_soon_threadsafe(_resolve_futures, futures)


def finish_request(request: Request, reason: str, error: str | None = None) -> None:
    """Set the request's finish reason, and wake its readers."""
    request.error = error
    request.finish_reason = reason
    request.finished.set()
    wake_readers([request])
    _run_finish_callbacks(request)


def _run_finish_callbacks(request: Request) -> None:
    # The engine and a reader may both get here. `pop` is atomic, so each callback runs once.
    with contextlib.suppress(IndexError):
        while request.finish_callbacks:
            request.finish_callbacks.pop()()


def _resolve_futures(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _unpack_logprobs(request: Request) -> dict[str, Any]:
    """Return the `Completion` fields that come from the request's logprob records."""
    fields: dict[str, Any] = dict(logprobs=None, top_logprobs=None, ranks=None)
    if request.params.logprobs is not None:
        output = request.logprobs.unpack()
        fields.update(
            logprobs=output.logprobs, top_logprobs=output.top_logprobs, ranks=output.ranks
        )
        if request.params.logprobs_mode == "processed":
            fields.update(
                cutoff_logits=output.cutoff_logits, cutoff_token_ids=output.cutoff_token_ids
            )
    if request.params.prompt_logprobs is not None and request.has_all_prompt_logprobs:
        prompt = request.prompt_logprobs.unpack()
        fields.update(
            prompt_logprobs=[None, *prompt.logprobs],
            prompt_top_logprobs=[None, *prompt.top_logprobs],
            prompt_ranks=[None, *prompt.ranks],
        )
    return fields


class Stream:
    """A request's events, for `for` or `async for`. The engine never blocks on a reader."""

    def __init__(
        self,
        request: Request,
        cancel: Callable[[Request], None],
        on_end: Callable[[], object] = lambda: None,
        check_can_wait: Callable[[], None] = lambda: None,
    ) -> None:
        self._request = request
        self._cancel_request = cancel
        self._on_end = on_end
        self._check_can_wait = check_can_wait  # raises if a wait without a timeout could never end
        self._lock = threading.Lock()
        self._read_count = 0  # tokens already returned as events
        self._is_exhausted = False
        self._detokenizer: Detokenizer | None = request.detokenizer

    @property
    def request_id(self) -> Hashable:
        return self._request.request_id

    def cancel(self) -> None:
        """Finish the request with "cancelled", unless it finishes for another reason first."""
        if self._request.finish_reason is None:
            self._cancel_request(self._request)

    def enqueue_when_finished(self, finished_streams: "queue.SimpleQueue[Stream]") -> None:
        """Put this stream on `finished_streams` once the request has finished."""
        self._request.finish_callbacks.append(lambda: finished_streams.put(self))
        if self._request.finished.is_set():
            _run_finish_callbacks(self._request)

    def result(self, timeout: float | None = None) -> Completion:
        """Block until the request finishes, and return all output, including events read before."""
        request = self._request
        self._wait_for_event(request.finished, timeout)
        assert request.finish_reason is not None
        self._on_end()
        token_ids = request.tokens[request.prompt_length :].tolist()
        return Completion(
            text=self._decode_output(token_ids),
            token_ids=token_ids,
            finish_reason=request.finish_reason,
            seed=request.seed,
            error=request.error,
            prompt_token_ids=request.tokens[: request.prompt_length].tolist(),
            prompt_index=request.prompt_index,
            sample_index=request.sample_index,
            stop_reason=request.get_stop_reason(),
            **_unpack_logprobs(request),
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while (event := self._poll_event()) is None:
            if self._is_exhausted:
                raise StopIteration
            waiter = threading.Event()
            self._request.waiters.append(waiter)
            if not self._has_event():  # a token may have arrived before the waiter was added
                self._wait_for_event(waiter)
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := self._poll_event()) is None:
            if self._is_exhausted:
                raise StopAsyncIteration
            waiter = asyncio.get_running_loop().create_future()
            self._request.waiters.append(waiter)
            if not self._has_event():
                await waiter
        return event

    def _decode_output(self, token_ids: list[int]) -> str:
        request = self._request
        if request.detokenizer:
            return "".join(request.text_deltas) + request.detokenizer.get_remaining_text()
        if request.create_detokenizer is None:
            return ""
        detokenizer = request.create_detokenizer()
        text_ids = [token_id for token_id in token_ids if token_id not in request.stop_ids]
        return detokenizer.append_tokens(text_ids) + detokenizer.get_remaining_text()

    def _wait_for_event(self, event: threading.Event, timeout: float | None = None) -> None:
        if timeout is None and not event.is_set():
            self._check_can_wait()
        try:
            if not event.wait(timeout):
                raise TimeoutError(f"the request is still running after timeout={timeout} s")
        except KeyboardInterrupt:
            self.cancel()
            raise

    def _has_event(self) -> bool:
        request = self._request
        unread_count = len(request.tokens) - request.prompt_length - self._read_count
        return unread_count > 0 or request.finish_reason is not None

    def _poll_event(self) -> Event | None:
        """Return the next event, or None if there is none yet or the final one was returned."""
        request = self._request
        finish_reason = request.finish_reason  # read before the tokens, as no token follows it
        with self._lock:
            if self._detokenizer is None and request.create_detokenizer:
                self._detokenizer = request.create_detokenizer()
            detokenizer = self._detokenizer
            index = self._read_count
            if request.prompt_length + index < len(request.tokens):
                self._read_count += 1
                token_id = request.tokens[request.prompt_length + index]
                if detokenizer is None or token_id in request.stop_ids:
                    text = ""
                elif request.detokenizer:
                    text = request.text_deltas[index]
                else:
                    text = detokenizer.append_tokens([token_id])
                has_logprobs = request.params.logprobs is not None
                logprob = request.logprobs.get_logprob(index) if has_logprobs else None
                return Event(token_id, text, logprob=logprob)
            if finish_reason is None or self._is_exhausted:
                return None
            self._is_exhausted = True
        self._on_end()
        text = detokenizer.get_remaining_text() if detokenizer else ""
        return Event(None, text, done=True, finish_reason=finish_reason, error=request.error)
