"""`Batcher`: an `EngineCore` on its own thread, for any model."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

from hotloop.cache import HostTier, KVPool, SequenceCache
from hotloop.compat.torch_internals import release_openmp_threads
from hotloop.engine.compiled import Model
from hotloop.engine.config import create_engine_config, create_graph_config
from hotloop.engine.core import EngineCore
from hotloop.engine.engine_thread import EngineThread
from hotloop.engine.executor import Executor
from hotloop.engine.model_runner import ModelRunner
from hotloop.engine.request import Request, Sequence, create_token_array
from hotloop.engine.sampling_params import SamplingParams, check_integer
from hotloop.engine.stats import Stats as Stats
from hotloop.engine.stream import Stream

_MAX_VOCAB_SIZE = 2**31  # only the model's logits reveal its real vocabulary


class Batcher(EngineThread):
    """Continuous batching for any `model(batch)` that returns a row of logits per sequence.

    Thread-safe. Once stopped, it cannot start again.
    """

    def __init__(
        self,
        model: Model,
        pool: KVPool,
        max_batch_size: int = 256,
        *,
        max_model_len: int | None = None,
        max_step_tokens: int | None = None,
        graph_mode: str = "eager",
        capture_sizes: Iterable[int] | None = None,
        fuse: bool = True,
        static_kernels: bool = False,
        host: HostTier | None = None,
        create_executor: Callable[[ModelRunner], Executor] = Executor,
    ) -> None:
        graphs = create_graph_config(pool.device, graph_mode, capture_sizes, fuse, static_kernels)
        config = create_engine_config(pool, max_batch_size, max_model_len, max_step_tokens, graphs)
        self.graph_mode = graphs.mode
        self.max_length = config.max_length
        self.runner = ModelRunner(model, pool, config)
        executor = create_executor(self.runner)
        self._core = EngineCore(executor, pool, config, host)
        self._is_paused: bool | None = False  # None while a change is unconfirmed
        self._registered: weakref.WeakKeyDictionary[SequenceCache, Request]
        self._registered = weakref.WeakKeyDictionary()
        super().__init__(self._core, pool.device, compiles=graphs.mode != "eager")

    def register(self, sequence: Sequence) -> Stream:
        """Take ownership of a prefilled sequence. Its pages are freed by the final event."""
        cache = sequence.cache
        with self._lifecycle_lock:
            self._commands.check_open()
            owner = self._registered.get(cache)
            if owner is not None and owner.finish_reason is None:
                raise ValueError(f"cache is already registered, for request {owner.request_id!r}")
            self._check_cache(cache)
            request = _create_request(sequence)
            self._wait_for_current_stream()
            self._submit([request], functools.partial(self._core.add_request, request, cache))
            self._registered[cache] = request
        return Stream(request, self.cancel)

    def enqueue(self, requests: list[Request]) -> None:
        """Add validated requests. They arrive together, so their batching is reproducible."""
        self._submit(requests, functools.partial(self._core.add_requests, requests))

    def cancel(self, request: Request) -> None:
        # After `stop` or a fork, the request has ended or is about to.
        with self._lifecycle_lock, contextlib.suppress(RuntimeError):
            self._commands.put(functools.partial(self._core.cancel_request, request))
            if self._thread is None:
                self._commands.run_pending()

    def set_paused(self, is_paused: bool) -> None:
        def set_core_paused() -> None:
            self._core.is_paused = is_paused
            self._core.drain_steps()

        if is_paused != self._is_paused:
            self._is_paused = None
            self._call_on_engine_thread(set_core_paused)
            self._is_paused = is_paused

    def cancel_all(self) -> None:
        with self._lifecycle_lock:
            if self._thread is None:
                self._commands.put(self._core.cancel_all)
                self._commands.run_pending()
                return
        self._call_on_engine_thread(self._core.cancel_all)

    def discard_kv_cache(self) -> None:
        def invalidate_kv_cache() -> None:
            self._core.drain_steps()
            self._core.scheduler.invalidate_kv_cache()

        self._call_on_engine_thread(invalidate_kv_cache)

    def _submit(self, requests: list[Request], command: Callable[[], None]) -> None:
        self._commands.check_open()
        if self._device.type == "cpu":
            # Beside a second OpenMP team, the engine thread's workers would sleep between ops.
            release_openmp_threads()
        self._requests.update(requests)
        self._commands.put(command)

    def _check_cache(self, cache: SequenceCache) -> None:
        if cache.pool is not self._core.pool:
            raise ValueError("cache belongs to another pool")
        if cache.reserved:
            raise ValueError(f"cache has {cache.reserved} reserved slots: commit or truncate them")
        if len(cache) >= self.max_length:
            raise ValueError(
                f"cache has {len(cache)} tokens, so next_token would exceed the maximum sequence"
                f" length of {self.max_length}"
            )


def _create_request(sequence: Sequence) -> Request:
    params = sequence.params or SamplingParams()
    if params.stop:
        raise ValueError("stop strings need a tokenizer: use stop_token_ids, or hotloop.LLM")
    tokens = create_token_array("history", sequence.history, _MAX_VOCAB_SIZE)
    next_token = create_token_array("next_token", [sequence.next_token], _MAX_VOCAB_SIZE)
    includes_next_token = len(tokens) == len(sequence.cache) + 1 and tokens[-1:] == next_token
    if not includes_next_token:
        tokens += next_token
    remaining = check_integer("remaining", sequence.remaining, 0)

    eos_ids: Any = sequence.eos_id
    if eos_ids is None or params.ignore_eos:
        eos_ids = []
    elif isinstance(eos_ids, Integral):
        eos_ids = [eos_ids]
    stop_ids = create_token_array("eos_id", list(eos_ids), _MAX_VOCAB_SIZE)
    return Request(
        tokens,
        dataclasses.replace(params, max_tokens=max(remaining, 1)),
        len(tokens) + remaining,
        [*stop_ids, *params.stop_token_ids],
        request_id=sequence.request_id,
    )
