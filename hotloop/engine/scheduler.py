"""Decides which tokens each step computes. It holds no tensors.

Requests are served in order of arrival, and the newest is preempted when pages run out. A step is
scheduled while the previous one may still be running, so its input tokens may not be known yet.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hotloop.cache import OutOfPages, SequenceCache
from hotloop.engine.kv_cache_manager import CacheKey, KVCacheManager
from hotloop.engine.request import Request
from hotloop.engine.step import Admission, IntArray, PromptLogprobsChunk, Step, format_error

_MAX_COUNT = 2**31  # of top logprobs or of sampled tokens; no vocabulary or sequence reaches it


@dataclass(eq=False, slots=True)
class SampleGroup:
    """What the samples of one prompt share. Whichever runs first prefills the prompt for all."""

    salt: bytes = b""  # of the pages' hashes; random if other prompts must not match them
    unfinished: dict["RequestState", None] = field(default_factory=dict)
    # With a salt, the keys of finished samples, whose pages stay cached for the unfinished ones.
    finished_keys: list[CacheKey] = field(default_factory=list)
    scheduled_logprob_count: int = 0  # prompt logprobs that are computed or in flight


@dataclass(eq=False, slots=True)
class RequestState:
    """The engine's state for one unfinished request."""

    request: Request
    arrival_index: int
    max_total_tokens: int  # of the prompt and the output
    length_finish_reason: str  # the finish reason at `max_total_tokens`
    # None if the request's tokens are not those in its cache, so it cannot be recomputed.
    cache_key: CacheKey | None
    registered_cache: SequenceCache | None = None  # prefilled by the caller; None once admitted
    history_offset: int = 0  # position p holds `request.tokens[p + history_offset]`
    group: SampleGroup = field(default_factory=SampleGroup)
    row: int = -1  # -1 unless running
    was_preempted: bool = False
    has_stale_cache: bool = False  # `registered_cache` was computed with earlier weights

    @property
    def uses_logits_processors(self) -> bool:
        return self.request.params.has_penalties or bool(self.request.params.logit_bias)

    @property
    def shares_pages(self) -> bool:
        return self.cache_key is not None and self.cache_key.is_shared

    @property
    def masked_token_count(self) -> int:
        """The number of output tokens, from the first, that are sampled under a mask."""
        if self.request.grammar is not None:
            return _MAX_COUNT
        return min(self.request.params.min_tokens, _MAX_COUNT) if self.request.stop_ids else 0

    @property
    def next_unscored_position(self) -> int | None:
        """The first position whose output is still needed for `prompt_logprobs`, if any."""
        position = self.group.scheduled_logprob_count
        is_requested = self.request.params.prompt_logprobs is not None
        return position if is_requested and position < self.request.prompt_length - 1 else None


class ScheduledStep(NamedTuple):
    """A step, with what the engine needs to process its output."""

    step: Step
    states: list[RequestState]
    sequence_ids: IntArray


class _PrefillChunk(NamedTuple):
    state: RequestState
    start: int
    end: int
    scored_positions: range  # whose outputs give prompt logprobs


class Scheduler:
    """Each running request has a row in a few arrays, so a decode step is a few array operations.

    Every decoding request is in every step, so its input token is always in the previous output.
    """

    def __init__(self, kv_cache: KVCacheManager, max_batch_size: int, max_step_tokens: int) -> None:
        self.preemption_count = 0
        self.prefix_hit_tokens = 0
        self.waiting: OrderedDict[RequestState, None] = OrderedDict()
        self.running: dict[RequestState, None] = {}
        self.partial_prefill: RequestState | None = None
        # Removed requests that can never run, with the reason. The caller finishes them.
        self.unschedulable: list[tuple[RequestState, str]] = []
        self._waiting_with_cache: dict[RequestState, None] = {}
        self._kv_cache = kv_cache
        self._max_step_tokens = max_step_tokens
        self._admissions: list[Admission] = []
        self._previous_rows: IntArray = np.zeros(0, np.int64)
        self._block_table_version = -1  # at the previous step
        self._logits_processor_count = 0  # of running requests that use any
        self._logprob_request_count = 0
        self._masked_request_count = 0

        self._states = np.full(max_batch_size, None, object)
        self._is_decoding = np.zeros(max_batch_size, bool)
        # The sequence lengths at which a row samples its first and its last token.
        self._first_sample_lengths = np.zeros(max_batch_size, np.int64)
        self._last_sample_lengths = np.zeros(max_batch_size, np.int64)
        self._logprob_counts = np.zeros(max_batch_size, np.int64)
        self._uses_processed_logprobs = np.zeros(max_batch_size, bool)
        self._masked_token_counts = np.zeros(max_batch_size, np.int64)
        self._ones = np.ones(max_batch_size, np.int64)

    def add_request(self, state: RequestState) -> None:
        self.waiting[state] = None
        state.group.unfinished[state] = None
        if state.registered_cache is not None:
            self._waiting_with_cache[state] = None

    def remove_request(self, state: RequestState) -> None:
        """Remove a waiting or running request, and release its pages."""
        self.waiting.pop(state, None)
        group = state.group
        group.unfinished.pop(state, None)
        is_reusable = not group.salt or bool(group.unfinished)
        self._release_pages(state, cache_pages=is_reusable)
        if group.salt and state.cache_key is not None:
            group.finished_keys.append(state.cache_key)
        while group.finished_keys and not is_reusable:
            self._kv_cache.discard_cached_pages(group.finished_keys.pop())

    def preempt_request(self, state: RequestState) -> None:
        """Release a request's pages. When it resumes, it matches the full ones not yet evicted."""
        was_running = state.row >= 0
        self._release_pages(state, cache_pages=True)
        state.was_preempted = True
        self.preemption_count += 1
        if state.cache_key is None:
            reason = "it was preempted, and its history does not match its cache"
            self._reject_request(
                state, f"the KV pool has no free pages for this sequence: {reason}"
            )
        elif was_running:
            self.waiting[state] = None
            self.waiting.move_to_end(state, last=False)

    def invalidate_kv_cache(self) -> None:
        """Discard all keys and values, so requests recompute theirs. No step may be in flight."""
        for state in reversed([*self.running, *self._waiting_with_cache]):
            self.preempt_request(state)
        for state in self.waiting:
            if state.next_unscored_position:  # a prompt's logprobs must come from the same weights
                state.group.scheduled_logprob_count = 0
        self._kv_cache.clear_prefix_cache()

    def invalidate_prefix_cache(self) -> None:
        """Empty the prefix cache. Requests keep their pages, which can never enter it."""
        for state in self._waiting_with_cache:
            state.has_stale_cache = True
        self._kv_cache.disable_caching_of_rows()
        self._kv_cache.clear_prefix_cache()

    def schedule(self) -> ScheduledStep | None:
        """Return the next step. The outputs of all steps but the last must have been processed."""
        kv_cache = self._kv_cache
        preemption_count = self.preemption_count
        self._admissions = []
        previous_indices, rows, positions = self._schedule_decodes()
        # A request that was just preempted may not have received its latest token yet.
        can_admit = self.preemption_count == preemption_count
        chunks = self._schedule_prefills(self._max_step_tokens - len(rows), can_admit)

        token_counts = self._ones[: len(rows)]
        token_rows = rows
        prefill_token_ids = None
        prompt_logprob_chunks = []
        if chunks:
            prompt_logprob_chunks = _list_prompt_logprob_chunks(chunks, decode_count=len(rows))
            rows = np.concatenate([rows, [chunk.state.row for chunk in chunks]])
            token_counts = np.concatenate(
                [token_counts, [chunk.end - chunk.start for chunk in chunks]]
            )
            token_rows = rows.repeat(token_counts)
            chunk_positions = [np.arange(chunk.start, chunk.end) for chunk in chunks]
            positions = np.concatenate([positions, *chunk_positions])
            prefill_token_ids = np.concatenate([_get_chunk_tokens(chunk) for chunk in chunks])

        rows_changed = bool(chunks) or len(rows) != len(self._previous_rows)
        self._previous_rows = rows
        if not len(rows):
            return None
        seq_lens = kv_cache.lengths[rows]
        self._is_decoding[rows] = seq_lens < self._last_sample_lengths[rows]
        sampled_row_count = len(rows)
        if self.partial_prefill is not None:
            self._is_decoding[self.partial_prefill.row] = False
            sampled_row_count -= 1
        block_table = None
        if rows_changed or kv_cache.block_table_version != self._block_table_version:
            self._block_table_version = kv_cache.block_table_version
            block_table = kv_cache.block_table[rows, : -(-seq_lens.max() // kv_cache.page_size)]

        rng_offsets = seq_lens - self._first_sample_lengths[rows]
        masked_indices = []
        if self._masked_request_count:
            is_masked = rng_offsets < self._masked_token_counts[rows]
            masked_indices = is_masked[:sampled_row_count].nonzero()[0].tolist()
        needs_logprobs = self._logprob_request_count > 0
        step = Step(
            rows=rows,
            token_counts=token_counts,
            seq_lens=seq_lens,
            rng_offsets=rng_offsets,
            positions=positions,
            slots=kv_cache.get_slots(token_rows, positions),
            previous_indices=previous_indices,
            prefill_token_ids=prefill_token_ids,
            sampled_row_count=sampled_row_count,
            block_table=block_table,
            rows_changed=rows_changed,
            admissions=self._admissions,
            uses_logits_processors=self._logits_processor_count > 0,
            logprob_counts=self._logprob_counts[rows] if needs_logprobs else None,
            uses_processed_logprobs=self._uses_processed_logprobs[rows] if needs_logprobs else None,
            prompt_logprob_chunks=prompt_logprob_chunks,
            masked_indices=masked_indices,
        )
        return ScheduledStep(step, self._states[rows].tolist(), kv_cache.sequence_ids[rows])

    def _schedule_decodes(self) -> tuple[IntArray, IntArray, IntArray]:
        """Allocate a token per decoding request. Return previous indices, rows and positions."""
        while True:
            (previous_indices,) = self._is_decoding[self._previous_rows].nonzero()
            rows = self._previous_rows[previous_indices]
            try:
                return previous_indices, rows, self._kv_cache.allocate(rows, 1)
            except OutOfPages:
                self.preempt_request(next(reversed(self._waiting_with_cache or self.running)))

    def _schedule_prefills(self, token_budget: int, can_admit: bool) -> list[_PrefillChunk]:
        kv_cache = self._kv_cache
        chunks = []
        while token_budget > 0:
            state = self.partial_prefill
            if state is None and can_admit:
                state = self._admit_next_request()
            if state is None:
                break
            length = len(state.request.tokens) - state.history_offset
            start = int(kv_cache.lengths[state.row])
            end = min(length, start + token_budget)
            kv_cache.allocate(np.array([state.row]), end - start)  # admission reserved the pages
            if state.shares_pages:
                kv_cache.share_allocated_pages(state.row)
            self.partial_prefill = state if end < length else None
            token_budget -= end - start
            scored_positions = range(0)
            if (position := state.next_unscored_position) is not None and position < end:
                scored_positions = range(position, min(end, state.request.prompt_length - 1))
                state.group.scheduled_logprob_count = scored_positions.stop
            chunks.append(_PrefillChunk(state, start, end, scored_positions))
        return chunks

    def _admit_next_request(self) -> RequestState | None:
        """Start the first waiting request if it fits. None overtakes it, so none starves."""
        while self.waiting and self._kv_cache.has_free_row:
            state = next(iter(self.waiting))
            try:
                row = self._acquire_row(state)
            except OutOfPages as error:
                if self.running:
                    break
                victim = next(reversed(self._waiting_with_cache), state)
                if victim is state:  # the pages belong to sequences outside the engine
                    message = f"the KV pool has no free pages for this sequence: {error}"
                    self._reject_request(state, message)
                else:
                    self.preempt_request(victim)
            except Exception as error:  # such as a failed restore from the host tier
                self._reject_request(state, format_error("allocating KV pages", error))
            else:
                self._start_request(state, row)
                return state
        return None

    def _acquire_row(self, state: RequestState) -> int:
        if state.registered_cache is not None:
            key = None if state.has_stale_cache else state.cache_key
            row = self._kv_cache.adopt_sequence(state.registered_cache, key)
            state.registered_cache = None
            return row
        assert state.cache_key is not None
        # Reserving a page per running request keeps the next step from preempting this one.
        row = self._kv_cache.add_sequence(
            state.cache_key,
            reserved_page_count=len(self.running),
            max_cached_length=state.next_unscored_position,  # cached pages give no logprobs
        )
        if not state.was_preempted:
            self.prefix_hit_tokens += int(self._kv_cache.lengths[row])
        return row

    def _start_request(self, state: RequestState, row: int) -> None:
        request = state.request
        params = request.params
        del self.waiting[state]
        self._waiting_with_cache.pop(state, None)
        self.running[state] = None
        self._count_sampler_features(state, 1)
        state.row = row
        self._states[row] = state
        self._first_sample_lengths[row] = request.prompt_length - state.history_offset
        self._last_sample_lengths[row] = state.max_total_tokens - 1 - state.history_offset
        # The sampler stage clamps the count to the model's vocabulary size.
        logprob_count = -1 if params.logprobs is None else min(params.logprobs, _MAX_COUNT)
        self._logprob_counts[row] = logprob_count
        self._masked_token_counts[row] = state.masked_token_count
        self._uses_processed_logprobs[row] = params.logprobs_mode == "processed"
        history = request.tokens[:] if params.has_penalties else None
        self._admissions.append(
            Admission(row, params, request.seed, request.prompt_length, history)
        )

    def _reject_request(self, state: RequestState, message: str) -> None:
        self.remove_request(state)
        self.unschedulable.append((state, message))

    def _release_pages(self, state: RequestState, cache_pages: bool) -> None:
        if state.registered_cache is not None:
            del self._waiting_with_cache[state]
            state.registered_cache.free()
            state.registered_cache = None
        if state.row < 0:
            return
        self._kv_cache.free(state.row, cache_pages)
        del self.running[state]
        self._count_sampler_features(state, -1)
        self._is_decoding[state.row] = False
        self._states[state.row] = None
        state.row = -1
        if self.partial_prefill is state:
            self.partial_prefill = None

    def _count_sampler_features(self, state: RequestState, increment: int) -> None:
        if state.uses_logits_processors:
            self._logits_processor_count += increment
        if state.request.params.logprobs is not None:
            self._logprob_request_count += increment
        if state.masked_token_count:
            self._masked_request_count += increment


def _list_prompt_logprob_chunks(
    chunks: list[_PrefillChunk], decode_count: int
) -> list[PromptLogprobsChunk]:
    scored_chunks = []
    token_offset = decode_count
    for index, (state, start, end, positions) in enumerate(chunks, decode_count):
        if positions:
            request = state.request
            next_token_ids = request.tokens[positions.start + 1 : positions.stop + 1]
            scored_chunks.append(
                PromptLogprobsChunk(
                    sequence_index=index,
                    token_offset=token_offset + positions.start - start,
                    position=positions.start,
                    next_token_ids=np.array(next_token_ids, np.int64),
                    top_count=request.params.prompt_logprobs or 0,
                )
            )
        token_offset += end - start
    return scored_chunks


def _get_chunk_tokens(chunk: _PrefillChunk) -> IntArray:
    offset = chunk.state.history_offset
    return np.array(chunk.state.request.tokens[chunk.start + offset : chunk.end + offset], np.int64)
