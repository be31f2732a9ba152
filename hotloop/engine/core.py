"""The synchronous engine: each `step` schedules, launches and processes outputs."""

import itertools
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterable

import torch

from hotloop.cache import HostTier, KVPool, SequenceCache
from hotloop.engine.config import EngineConfig
from hotloop.engine.engine_thread import CommandQueue
from hotloop.engine.executor import Executor, WeightUpdate
from hotloop.engine.kv_cache_manager import CacheKey, KVCacheManager
from hotloop.engine.model_runner import LaunchedStep
from hotloop.engine.request import Request
from hotloop.engine.scheduler import RequestState, SampleGroup, ScheduledStep, Scheduler
from hotloop.engine.stats import Stats
from hotloop.engine.step import StepOutput, format_error
from hotloop.engine.stream import finish_request, wake_readers
from hotloop.engine.token_masks import create_token_masks

_logger = logging.getLogger("hotloop")


class EngineCore:
    """Owns the scheduler, the KV cache and the executor. Only `get_stats` is thread-safe."""

    def __init__(
        self,
        executor: Executor,
        pool: KVPool,
        config: EngineConfig,
        host_tier: HostTier | None = None,
    ) -> None:
        self.executor = executor
        self.pool = pool
        self.kv_cache = KVCacheManager(pool, host_tier, config.max_batch_size, config.max_length)
        self.scheduler = Scheduler(self.kv_cache, config.max_batch_size, config.max_step_tokens)
        self.is_paused = False  # if so, `serve` only runs commands
        self._config = config
        self._kv_scales_before_update: list[torch.Tensor] = []
        self._states: dict[Request, RequestState] = {}  # of all unfinished requests
        self._arrival_indices = itertools.count()
        self._in_flight: deque[tuple[ScheduledStep, LaunchedStep]] = deque()
        self._step_count = 0
        self._decode_step_count = 0

    @property
    def has_work(self) -> bool:
        return bool(self._states or self._in_flight)

    def add_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.add_request(request)

    def add_request(self, request: Request, cache: SequenceCache | None = None) -> None:
        """Queue a validated request. `cache`, if given, holds all but the last of its tokens."""
        history_offset = 0 if cache is None else len(request.tokens) - len(cache) - 1
        max_total_tokens = min(request.max_total_tokens, self._config.max_length + history_offset)
        max_tokens = request.params.max_tokens
        is_pool_limited = (
            max_total_tokens == self._config.max_length + history_offset
            and (max_tokens is None or max_total_tokens < request.prompt_length + max_tokens)
            and self._config.max_length != self._config.max_model_len
        )
        if request.first_sample in self._states:
            group = self._states[request.first_sample].group
        else:
            group = SampleGroup(salt=b"" if request.use_prefix_cache else secrets.token_bytes(16))
        is_shared = request.use_prefix_cache or request.params.n > 1 or bool(group.unfinished)
        state = self._states[request] = RequestState(
            request=request,
            group=group,
            arrival_index=next(self._arrival_indices),
            max_total_tokens=max_total_tokens,
            length_finish_reason="kv_cache_full" if is_pool_limited else "length",
            cache_key=None if history_offset else CacheKey(request.tokens, is_shared, group.salt),
            registered_cache=cache,
            history_offset=history_offset,
        )
        self.scheduler.add_request(state)
        if state.next_unscored_position is None:
            if len(request.tokens) >= max_total_tokens:
                self._finish_request(state, state.length_finish_reason)
        elif cache is not None or self.executor.runner.causal_lm is None:
            message = "prompt_logprobs needs a CausalLM, and a prompt that the engine prefills"
            self._finish_request(state, "error", message)

    def cancel_request(self, request: Request) -> None:
        if state := self._states.get(request):
            self._finish_request(state, "cancelled")

    def cancel_all(self) -> None:
        for state in list(self._states.values()):
            self._finish_request(state, "cancelled")

    def step(self) -> None:
        """Launch the next step, if any. On a GPU, process the previous output while it runs."""
        scheduler = self.scheduler
        max_in_flight = 0
        needs_masks = False
        try:
            if scheduled := scheduler.schedule():
                self._in_flight.append((scheduled, self.executor.launch_step(scheduled.step)))
                self._step_count += 1
                if len(scheduled.step.previous_indices):
                    self._decode_step_count += 1
                max_in_flight = self.executor.runner.max_in_flight_steps
                needs_masks = bool(scheduled.step.masked_indices)
        except Exception as error:
            self._handle_launch_error(error)
        if needs_masks:
            self._launch_masked_sampler()
        self._process_outputs(max_in_flight)
        while scheduler.unschedulable:
            state, message = scheduler.unschedulable.pop()
            self._finish_request(state, "error", message)
        self.executor.flush_reports(self.get_stats)

    def get_stats(self) -> Stats:
        return Stats(
            steps=self._step_count,
            decode_steps=self._decode_step_count,
            graph_replays=self.executor.runner.replay_count,
            preemptions=self.scheduler.preemption_count,
            prefix_hit_tokens=self.scheduler.prefix_hit_tokens,
            free_pages=self.pool.allocator.free_pages,
            total_pages=self.pool.allocator.total_pages,
            kv_saturated=self.executor.runner.kv_saturated_count,
        )

    def warm_up(self, check_open: Callable[[], None]) -> None:
        self.executor.warm_up(check_open)

    def serve(self, commands: CommandQueue) -> None:
        """Alternate between `commands` and steps, until the queue is closed."""
        while not commands.is_closed:
            if self.is_paused:
                self.drain_steps()
                self.executor.flush_reports(self.get_stats)
            if self.is_paused or not self.has_work:
                commands.run_next()
            commands.run_pending()
            if not self.is_paused:
                self.step()

    def drain_steps(self) -> None:
        """Process the outputs of all steps in flight."""
        self._process_outputs(max_in_flight=0)

    def begin_weight_update(self) -> None:
        self.drain_steps()
        self._kv_scales_before_update = [scales.clone() for scales in self._list_kv_scales()]
        self.executor.begin_weight_update()

    def end_weight_update(self, update: WeightUpdate) -> None:
        self.executor.end_weight_update(update)
        if not update.has_changed:
            return
        # Scales that came with the weights would misread the FP8 pages written before them.
        if update.keep_kv_cache and all(
            map(torch.equal, self._kv_scales_before_update, self._list_kv_scales())
        ):
            self.scheduler.invalidate_prefix_cache()
        else:
            self.scheduler.invalidate_kv_cache()

    def close(self, error: BaseException | None = None) -> None:
        """Finish every request, with "error" if there is one, and release all resources."""
        try:
            self._in_flight.clear()
            for state in list(self._states.values()):
                if error is None:
                    self._finish_request(state, "cancelled")
                else:
                    self._finish_request(state, "error", format_error("the engine", error))
            self.kv_cache.clear_prefix_cache()
            if error is None:
                self.executor.flush_reports(self.get_stats)
        finally:
            self.executor.close(error)

    def _list_kv_scales(self) -> list[torch.Tensor]:
        all_scales = *self.pool.k_scales, *self.pool.v_scales
        return [scales for scales in all_scales if scales is not None]

    def _launch_masked_sampler(self) -> None:
        """While the last step's forward pass runs, compute its masks from the previous tokens."""
        self._process_outputs(max_in_flight=1)
        if not self._in_flight:  # the previous step failed, and this one with it
            return
        (step, states, _), launched = self._in_flight[0]
        requests = {
            index: states[index].request for index in step.masked_indices if states[index].row >= 0
        }
        try:
            assert launched.logits is not None
            masks, errors = create_token_masks(requests, len(states), launched.logits.shape[1])
            self.executor.launch_sampler(launched, masks)
        except Exception as error:
            self._handle_in_flight_error(error)
        else:
            for index, message in errors.items():
                self._fail_request(states[index], message)

    def _process_outputs(self, max_in_flight: int) -> None:
        while len(self._in_flight) > max_in_flight:
            scheduled, launched = self._in_flight[0]
            try:
                output = self.executor.read_output(launched)
            except Exception as error:
                self._handle_in_flight_error(error)
            else:
                self._in_flight.popleft()
                self._process_output(scheduled, output)

    def _process_output(self, scheduled: ScheduledStep, output: StepOutput) -> None:
        step, states, sequence_ids = scheduled
        for index, message in output.errors.items():
            self._fail_request(states[index], message)
        self.kv_cache.commit(step.rows, sequence_ids, step.seq_lens)
        if step.prompt_logprob_chunks:
            self._store_prompt_logprobs(scheduled, output)
        logprobs = output.logprobs
        requests_with_readers = []
        for index, token_ids in enumerate(output.token_ids):
            state = states[index]
            request = state.request
            try:
                for token_index, token_id in enumerate(token_ids):
                    if request.finish_reason is not None:
                        break
                    if len(request.tokens) >= state.max_total_tokens:  # it ran for prompt_logprobs
                        self._finish_request(state, state.length_finish_reason)
                        break
                    if index in logprobs:
                        request.logprobs.append(logprobs[index][token_index])
                    is_stopped = request.append_token(token_id)
                    if request.grammar is not None and not is_stopped:
                        request.grammar.accept_token(token_id)
                        is_stopped = request.grammar.is_complete
                    if is_stopped:
                        self._finish_request(state, "stop")
                    elif len(request.tokens) >= state.max_total_tokens:
                        self._finish_request(state, state.length_finish_reason)
            except Exception as error:  # such as one from this request's detokenizer or grammar
                _logger.error("Processing a request's output failed.", exc_info=error)
                self._fail_request(state, format_error("processing the output", error))
            if request.waiters:
                requests_with_readers.append(request)
        if requests_with_readers:
            wake_readers(requests_with_readers)

    def _store_prompt_logprobs(self, scheduled: ScheduledStep, output: StepOutput) -> None:
        """Store them even for a finished request, since the prompt's other samples need them."""
        for chunk in scheduled.step.prompt_logprob_chunks:
            index = chunk.sequence_index
            state = scheduled.states[index]
            records = state.request.prompt_logprobs
            if index in output.prompt_logprob_errors:
                for sample in list(state.group.unfinished):
                    self._fail_request(sample, output.prompt_logprob_errors[index])
            elif chunk.position <= len(records):  # otherwise an earlier chunk failed
                records.write(chunk.position, output.prompt_logprobs[index])

    def _handle_launch_error(self, error: Exception) -> None:
        """Fail the requests of a step that could not be scheduled or launched."""
        self.executor.recover_from_error(error)
        _logger.error("A step failed, which ends the requests in it.", exc_info=error)
        # If scheduling failed before any request ran, retrying the same one would loop forever.
        states = list(self.scheduler.running or itertools.islice(self.scheduler.waiting, 1))
        # After the previous step's output, the requests still running are those of the failed one.
        self.drain_steps()
        self._fail_step(states, error)

    def _handle_in_flight_error(self, error: Exception) -> None:
        """Fail the requests of all steps in flight, since each depends on the one before it."""
        self.executor.recover_from_error(error)
        _logger.error("A step in flight failed, which ends its requests.", exc_info=error)
        while self._in_flight:
            scheduled, _ = self._in_flight.popleft()
            self._fail_step(scheduled.states, error)
        # Requests that were cancelled or preempted during those steps left their pages cached.
        self.kv_cache.clear_prefix_cache()

    def _fail_step(self, states: list[RequestState], error: Exception) -> None:
        for state in states:
            # A waiting sample of the same prompt computes the logprobs that the step did not.
            state.group.scheduled_logprob_count = len(state.request.prompt_logprobs)
            self._fail_request(state, format_error("the step", error))

    def _fail_request(self, state: RequestState, message: str) -> None:
        if state.row >= 0:
            self.kv_cache.rollback(state.row)
        self._finish_request(state, "error", message)

    def _finish_request(self, state: RequestState, reason: str, error: str | None = None) -> None:
        request = state.request
        if request.finish_reason is None:
            self.scheduler.remove_request(state)
            del self._states[request]
            finish_request(request, reason, error)
            self.executor.report_finished(request, state.arrival_index)
