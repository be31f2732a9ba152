"""The states in which an `LLM` runs no steps: paused, asleep, or without some of its weights."""

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from hotloop.engine.distributed import TensorParallelGroups
from hotloop.engine.engine_thread import EngineThread
from hotloop.engine.sampling_params import check_integer
from hotloop.engine.sleep import EngineMemory
from hotloop.models import CausalLM
from hotloop.models.weight_loader import format_names


class Lifecycle:
    """Serializes the state changes of one engine. Thread-safe, and each change is idempotent."""

    def __init__(
        self,
        engine: EngineThread,
        model: CausalLM,
        memory: EngineMemory,
        groups: TensorParallelGroups | None,
        update_kv_scales: Callable[[], None] | None,
    ) -> None:
        self._engine = engine
        self._model = model
        self._memory = memory
        self._groups = groups
        self._update_kv_scales = update_kv_scales
        self._lock = threading.RLock()
        # The threads that called `pause` and `sleep`. None unless paused or asleep.
        self._pausing_thread: threading.Thread | None = None
        self._sleeping_thread: threading.Thread | None = None
        self._is_asleep = (
            False  # after `wake_up`, `_sleeping_thread` stays until weights are loaded
        )
        self._missing_names: frozenset[str] = frozenset()

    def check_can_generate(self) -> None:
        """Raise if new requests would not run. A pause by another thread only delays them."""
        self._engine.check_open()
        self._check_awake()
        self.check_can_wait()

    def check_can_wait(self) -> None:
        """Raise if the calling thread has itself suspended the engine, so a wait would not end."""
        if self._sleeping_thread is threading.current_thread():
            self._check_awake()
        if self._pausing_thread is threading.current_thread():
            raise RuntimeError("this thread has paused the LLM: call resume() first")

    def pause(self) -> None:
        with self._change_state():
            self._pausing_thread = threading.current_thread()

    def resume(self) -> None:
        with self._change_state():
            self._pausing_thread = None

    def sleep(self, level: int) -> None:
        level = check_integer("level", level, 1, 2)
        with self._change_state():
            self._is_asleep = True
            self._sleeping_thread = threading.current_thread()
            if level == 2:
                self._missing_names = frozenset(self._model.get_weight_names())
            self._engine.set_paused(True)
            self._engine.discard_kv_cache()
            self._run_on_all_ranks(functools.partial(self._memory.release, keep_weights=level == 1))

    def wake_up(self) -> None:
        with self._change_state():
            self._run_on_all_ranks(self._memory.restore)
            self._is_asleep = False

    def load_weights(self, named_tensors: Any, keep_kv_cache: bool) -> None:
        def write_weights() -> None:
            self._missing_names -= self._model.load_weights(named_tensors)

        with self._change_state():
            if self._is_asleep:
                self._run_on_all_ranks(self._memory.restore_weights)
            self._engine.update_weights(
                write_weights,
                get_weights_version=lambda: self._model.weights_version,
                update_kv_scales=self._update_kv_scales,
                # After `sleep` there is no KV to keep, so an FP8 cache can get new scales.
                keep_kv_cache=keep_kv_cache and self._sleeping_thread is None,
            )

    def _check_awake(self) -> None:
        if self._is_asleep:
            raise RuntimeError("the LLM is asleep: call wake_up() first")
        if missing_names := self._missing_names:
            raise RuntimeError(
                "sleep(level=2) discarded the weights, and load_weights has not supplied"
                f" {format_names(sorted(missing_names))}"
            )

    @contextlib.contextmanager
    def _change_state(self) -> Iterator[None]:
        self._engine.check_open()  # first, because a forked child may never acquire the lock
        with self._lock:
            try:
                yield
            finally:
                if not self._is_asleep and not self._missing_names:
                    self._sleeping_thread = None
                self._engine.set_paused(bool(self._pausing_thread or self._sleeping_thread))

    def _run_on_all_ranks(self, action: Callable[[], None]) -> None:
        def run_or_abort() -> None:
            try:
                action()
            except Exception as error:
                if self._groups is not None:  # the other ranks may be inside a collective
                    self._groups.abort_job("".join(traceback.format_exception(error)))
                raise

        self._engine.run_between_steps(run_or_abort)
