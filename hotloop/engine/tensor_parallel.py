"""The engine under tensor parallelism: rank 0 schedules, and the other ranks repeat its steps.

All ranks have the same logits and sampler state, so they sample the same tokens. Each rank numbers
its requests in order of arrival. A follower that makes the same calls as rank 0 therefore gets the
same completions.
"""

import dataclasses
import itertools
import sys
import threading
import traceback
from array import array
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from hotloop.cache import HostTier, KVPool
from hotloop.engine.compiled import Model
from hotloop.engine.config import EngineConfig
from hotloop.engine.distributed import Message, TensorParallelGroups
from hotloop.engine.engine_thread import CommandQueue, EngineThread
from hotloop.engine.executor import Executor, WeightUpdate
from hotloop.engine.logprob_records import LogprobRecords
from hotloop.engine.model_runner import LaunchedStep, ModelRunner
from hotloop.engine.request import Request
from hotloop.engine.stats import Stats
from hotloop.engine.step import Step, TokenMasks
from hotloop.engine.stream import finish_request

_CLOSE_TIMEOUT = 10  # seconds for rank 0 to close, once a follower closes because of an error


class RequestResult(NamedTuple):
    prompt: "array[int]"
    output: "array[int]"
    logprobs: LogprobRecords
    prompt_logprobs: LogprobRecords
    seed: int
    finish_reason: str
    error: str | None


class RankExecutor(Executor):
    """Runs steps on one rank. Ranks cannot resynchronize after an error, so any aborts the job."""

    def __init__(self, groups: TensorParallelGroups, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.groups = groups
        self.is_serving = False

    def warm_up(self, check_open: Callable[[], None]) -> None:
        super().warm_up(check_open)
        self.is_serving = True

    def recover_from_error(self, error: Exception) -> None:
        self.groups.abort_job("".join(traceback.format_exception(error)))

    def end_weight_update(self, update: WeightUpdate) -> None:
        all_changed = self.groups.all_reduce_min(int(update.has_changed))
        if update.has_changed and not all_changed:
            self.groups.abort_job("load_weights changed this rank's weights, but not all ranks'")
        super().end_weight_update(update)

    def close(self, error: BaseException | None) -> None:
        if self.is_serving and error is not None:
            self.groups.abort_job("".join(traceback.format_exception(error)))
        super().close(error)


class DistributedExecutor(RankExecutor):
    """Rank 0's executor. It broadcasts each step, with the messages queued since the last one."""

    def __init__(
        self, groups: TensorParallelGroups, host_tier: HostTier | None, runner: ModelRunner
    ) -> None:
        super().__init__(groups, runner)
        messages: list[Message] = []
        self._messages = messages
        if host_tier is not None:
            host_tier.on_copy = lambda *arguments: messages.append(("copy_pages", *arguments))

    def launch_step(self, step: Step) -> LaunchedStep:
        # Followers get the logprobs with the request's result.
        self._send(("step", dataclasses.replace(step, logprob_counts=None)))
        return super().launch_step(step)

    def launch_sampler(self, launched: LaunchedStep, masks: TokenMasks) -> None:
        self._send(("sample", masks))
        super().launch_sampler(launched, masks)

    def report_finished(self, request: Request, arrival_index: int) -> None:
        assert request.finish_reason is not None
        result = RequestResult(
            prompt=request.tokens[: request.prompt_length],
            output=request.tokens[request.prompt_length :],
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            seed=request.seed,
            finish_reason=request.finish_reason,
            error=request.error,
        )
        self._messages.append(("finish", arrival_index, result))

    def flush_reports(self, get_stats: Callable[[], Stats]) -> None:
        if self._messages and self.is_serving:
            # First, so that a follower's reader sees the stats that include its request.
            self._messages.insert(0, ("stats", get_stats()))
            self._send()

    def begin_weight_update(self) -> None:
        self._send(("update_weights",))

    def close(self, error: BaseException | None) -> None:
        if self.is_serving and error is None:
            self._send(("close",))
        super().close(error)

    def _send(self, *messages: Message) -> None:
        self.groups.send_messages([*self._messages, *messages])
        self._messages.clear()


class FollowerCore:
    """The engine of a rank other than 0: it executes rank 0's messages, and has no scheduler."""

    def __init__(self, executor: RankExecutor, pool: KVPool, host_tier: HostTier | None) -> None:
        self._executor = executor
        self._host_tier = host_tier
        self._in_flight: deque[LaunchedStep] = deque()
        self._began_weight_update = False
        self._stats = Stats(0, 0, 0, 0, 0, free_pages=pool.pages, total_pages=pool.pages)
        # `serve` blocks on rank 0, so callers add requests under this lock instead of by command.
        self._lock = threading.Lock()
        self._arrival_indices = itertools.count()
        # By arrival index, whichever of the request and its result came first.
        self._requests: dict[int, Request] = {}
        self._results: dict[int, RequestResult] = {}

    def add_requests(self, requests: list[Request], check_open: Callable[[], None]) -> None:
        with self._lock:
            for request in requests:
                arrival_index = next(self._arrival_indices)
                if arrival_index in self._results:
                    _apply_result(request, self._results.pop(arrival_index))
                else:
                    check_open()
                    self._requests[arrival_index] = request

    def warm_up(self, check_open: Callable[[], None]) -> None:
        self._executor.warm_up(check_open)

    def serve(self, commands: CommandQueue) -> None:
        """Execute messages until rank 0 closes, even if `commands` is closed sooner."""
        while True:
            for message in self._executor.groups.receive_messages():
                match message:
                    case "step", step:
                        self._in_flight.append(self._executor.launch_step(step))
                        if not step.masked_indices:
                            self._wait_for_steps(self._executor.runner.max_in_flight_steps)
                    case "sample", masks:
                        self._executor.launch_sampler(self._in_flight[-1], masks)
                        self._wait_for_steps(self._executor.runner.max_in_flight_steps)
                    case "copy_pages", host_indices, pages, to_host:
                        assert self._host_tier is not None
                        self._host_tier.copy_pages(host_indices, pages, to_host)
                    case "finish", arrival_index, result:
                        self._add_result(arrival_index, result, keep=not commands.is_closed)
                    case "stats", stats:
                        self._stats = stats
                    case ("update_weights",):
                        self._began_weight_update = False
                        commands.run_next()
                        if not self._began_weight_update:
                            raise RuntimeError("every rank must call load_weights")
                    case ("close",):
                        return

    def begin_weight_update(self) -> None:
        self._wait_for_steps(max_in_flight=0)
        self._began_weight_update = True

    def end_weight_update(self, update: WeightUpdate) -> None:
        self._executor.end_weight_update(update)

    def get_stats(self) -> Stats:
        kv_saturated = self._executor.runner.kv_saturated_count  # of this rank's heads
        return dataclasses.replace(self._stats, kv_saturated=kv_saturated)

    def close(self, error: BaseException | None = None) -> None:
        try:
            self._executor.close(error)
        finally:
            with self._lock:
                while self._requests:
                    finish_request(self._requests.popitem()[1], "cancelled")

    def _wait_for_steps(self, max_in_flight: int) -> None:
        while len(self._in_flight) > max_in_flight:
            self._executor.read_output(self._in_flight.popleft())

    def _add_result(self, arrival_index: int, result: RequestResult, keep: bool) -> None:
        with self._lock:
            if arrival_index in self._requests:
                _apply_result(self._requests.pop(arrival_index), result)
            elif keep:
                self._results[arrival_index] = result


class Follower(EngineThread):
    """Replaces `Batcher` on a rank other than 0.

    Its streams get all their tokens when rank 0's finish, and `stop` waits until rank 0 stops.
    """

    def __init__(
        self,
        groups: TensorParallelGroups,
        model: Model,
        pool: KVPool,
        config: EngineConfig,
        host_tier: HostTier | None,
    ) -> None:
        self._groups = groups
        executor = RankExecutor(groups, ModelRunner(model, pool, config))
        self.runner = executor.runner
        self._core = FollowerCore(executor, pool, host_tier)
        super().__init__(self._core, pool.device, compiles=config.graphs.mode != "eager")

    def enqueue(self, requests: list[Request]) -> None:
        if self.is_forked:  # otherwise a result may be waiting, even after rank 0 has closed
            self._commands.check_open()
        self._requests.update(requests)
        self._core.add_requests(requests, self._commands.check_open)

    def cancel(self, request: Request) -> None:
        """Do nothing: only rank 0 cancels."""

    def stop(self) -> None:
        # After an error here, rank 0 may be waiting for this process in the program's own code.
        reason = f"it failed, and rank 0 did not close within {_CLOSE_TIMEOUT} s"
        timer = threading.Timer(_CLOSE_TIMEOUT, self._groups.abort_job, [reason])
        if sys.exception() or hasattr(sys, "last_value"):
            timer.daemon = True
            timer.start()
        super().stop()
        timer.cancel()


def _apply_result(request: Request, result: RequestResult) -> None:
    if request.tokens != result.prompt:
        message = "this rank did not submit the same prompts as rank 0, in the same order"
        finish_request(request, "error", message)
        return
    request.seed = result.seed
    request.logprobs = result.logprobs
    request.prompt_logprobs = result.prompt_logprobs
    for token_id in result.output:
        request.append_token(token_id)
    finish_request(request, result.finish_reason, result.error)
