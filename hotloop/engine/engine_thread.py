"""The thread that runs an engine, and the commands through which other threads reach it."""

import atexit
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, Self

import torch

from hotloop.compat.torch_internals import initialize_fake_cuda_device_guard
from hotloop.cuda_graph import ignore_captures_in_other_threads
from hotloop.engine.executor import WeightUpdate
from hotloop.engine.request import Request
from hotloop.engine.stats import Stats
from hotloop.engine.stream import finish_request

_logger = logging.getLogger("hotloop")

_FORKED_MESSAGE = (
    "the engine's thread does not exist in a forked child process: create the LLM or Batcher"
    ' in the child, or use the "spawn" start method'
)


class CommandQueue:
    """Functions for the engine thread to call, in order. Nothing is added after `close`."""

    def __init__(self) -> None:
        self.is_closed = False
        self.is_forked = False
        self._lock = threading.RLock()
        self._queue: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def check_open(self) -> None:
        if self.is_forked:
            raise RuntimeError(_FORKED_MESSAGE)
        if self.is_closed:
            raise RuntimeError("the batcher is closed")

    def put(self, command: Callable[[], object]) -> None:
        self.check_open()  # first without the lock, which a forked child may never acquire
        with self._lock:
            self.check_open()
            self._queue.put(command)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._queue.put(lambda: None)  # wakes `run_next`

    def run_next(self) -> None:
        """Wait for a command and call it. After `close`, do not wait."""
        if not (self.is_closed and self._queue.empty()):
            self._queue.get()()

    def run_pending(self) -> None:
        while not self._queue.empty():
            self._queue.get()()


class Engine(Protocol):
    """What an `EngineThread` runs: an `EngineCore`, or a `FollowerCore` on the other ranks."""

    def warm_up(self, check_open: Callable[[], None]) -> None: ...
    def serve(self, commands: CommandQueue) -> None: ...
    def begin_weight_update(self) -> None: ...
    def end_weight_update(self, update: WeightUpdate) -> None: ...
    def get_stats(self) -> Stats: ...
    def close(self, error: BaseException | None = None) -> None: ...


class EngineThread:
    """Runs `engine` on a thread of its own. Thread-safe. Once stopped, it cannot start again."""

    def __init__(self, engine: Engine, device: torch.device, compiles: bool) -> None:
        self._engine = engine
        self._device = device
        self._compiles = compiles
        self._commands = CommandQueue()
        self._lifecycle_lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()  # for `_disable_after_fork`
        _INSTANCES.add(self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy in a forked child, where the thread does not exist."""
        return self._commands.is_forked

    def start(self) -> None:
        """Start the thread, and wait until the engine has compiled and captured."""
        warmed_up: Future[None] = Future()
        with self._lifecycle_lock:
            self._commands.check_open()
            if self._thread:
                return
            self._wait_for_current_stream()
            if self._compiles:
                initialize_fake_cuda_device_guard()
            thread = threading.Thread(
                target=self._run, args=[warmed_up], name="hotloop", daemon=True
            )
            self._thread = thread
            atexit.register(self.stop)
            thread.start()
        try:
            warmed_up.result()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End every stream with "cancelled", free the caches and the graphs, and end the thread."""
        if self.is_forked:
            return
        with self._lifecycle_lock:
            was_open = not self._commands.is_closed
            self._commands.close()
            if self._thread is None and was_open:
                self._close_engine()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def stats(self) -> Stats:
        return self._engine.get_stats()

    def check_open(self) -> None:
        self._commands.check_open()

    def set_paused(self, is_paused: bool) -> None:
        """Stop or continue launching steps. Only an engine that schedules overrides this."""

    def cancel_all(self) -> None:
        """Cancel every request. Only an engine that schedules overrides this."""

    def discard_kv_cache(self) -> None:
        """Preempt every request, and clear the prefix cache. Only a scheduling engine has them."""

    def run_between_steps(self, action: Callable[[], None]) -> None:
        """Call `action` on the engine thread with no step in flight. Every rank must call this."""

        def run_action() -> None:
            # An update that changes no weight synchronizes the ranks, and has no other effect.
            self._engine.begin_weight_update()
            try:
                action()
            finally:
                self._engine.end_weight_update(WeightUpdate(False, False, None))

        self._commands.check_open()
        self._wait_for_current_stream()
        self._call_on_engine_thread(run_action)

    def update_weights(
        self,
        write_weights: Callable[[], None],
        get_weights_version: Callable[[], int],
        update_kv_scales: Callable[[], None] | None = None,
        keep_kv_cache: bool = False,
    ) -> None:
        """Call `write_weights` between two steps, and discard the KV cache if the version changes.

        With `keep_kv_cache`, only the prefix cache is discarded.
        The engine thread does all the cleanup, so a KeyboardInterrupt here cannot skip any of it.
        """
        has_failed = False
        is_paused = threading.Event()
        write_lock = threading.Lock()

        def pause_engine() -> None:
            try:
                old_version = get_weights_version()
                self._engine.begin_weight_update()
            finally:
                is_paused.set()
            with write_lock:
                if caller_stream is not None:
                    torch.cuda.default_stream(self._device).wait_stream(caller_stream)
                has_changed = get_weights_version() != old_version
                self._engine.end_weight_update(
                    WeightUpdate(has_changed, has_failed, update_kv_scales, keep_kv_cache)
                )

        self._commands.check_open()
        is_gpu = self._device.type == "cuda"
        caller_stream = torch.cuda.current_stream(self._device) if is_gpu else None
        with write_lock:
            self._commands.put(pause_engine)
            is_paused.wait()
            try:
                write_weights()
            except Exception:
                has_failed = True
                raise

    def _call_on_engine_thread(self, function: Callable[[], None]) -> None:
        """Wait for the running engine thread to call `function`, and raise its exception here."""
        outcome: Future[None] = Future()

        def call_function() -> None:
            try:
                function()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        self._commands.put(call_function)
        outcome.result()

    def _wait_for_current_stream(self) -> None:
        """Order later steps, which use the default stream, after the caller's queued work."""
        if self._device.type == "cuda":
            current_stream = torch.cuda.current_stream(self._device)
            torch.cuda.default_stream(self._device).wait_stream(current_stream)

    def _run(self, warmed_up: Future[None]) -> None:
        try:
            with torch.no_grad():
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                    ignore_captures_in_other_threads()
                self._engine.warm_up(self._commands.check_open)
                warmed_up.set_result(None)
                self._engine.serve(self._commands)
        except BaseException as error:
            if warmed_up.done():
                _logger.error("The engine stops after an unrecoverable error.", exc_info=error)
            else:
                warmed_up.set_exception(error)
            self._close_engine(error)
        else:
            self._close_engine()

    def _close_engine(self, error: BaseException | None = None) -> None:
        self._commands.close()
        atexit.unregister(self.stop)
        try:
            self._commands.run_pending()
        finally:
            self._engine.close(error)

    def _disable_after_fork(self) -> None:
        """Make calls and inherited streams fail, using no lock that the parent may have held."""
        self._commands.is_forked = True
        self._lifecycle_lock = threading.RLock()
        for request in list(self._requests):
            request.finished = threading.Event()
            request.waiters = []
            request.finish_callbacks = []
            if request.finish_reason is None:
                finish_request(request, "error", _FORKED_MESSAGE)
            request.finished.set()


_INSTANCES: weakref.WeakSet[EngineThread] = weakref.WeakSet()


def _disable_instances_after_fork() -> None:
    for instance in list(_INSTANCES):
        instance._disable_after_fork()


os.register_at_fork(after_in_child=_disable_instances_after_fork)
