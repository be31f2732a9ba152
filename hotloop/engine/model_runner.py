"""Launches steps on one device, and reads their results later."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hotloop.cache import KVPool
from hotloop.engine.buffers import BUFFER_COUNT, StepBuffers, StepInputs
from hotloop.engine.compiled import Model
from hotloop.engine.config import EngineConfig
from hotloop.engine.graphs import GraphRunner
from hotloop.engine.logprobs import PendingLogprobs, SamplerOutputs, group_logprob_rows
from hotloop.engine.prompt_logprobs import PendingPromptLogprobs, launch_prompt_logprobs
from hotloop.engine.sampler_stage import SamplerStage, SamplerVariant, select_variant
from hotloop.engine.step import Step, StepOutput, TokenMasks
from hotloop.models import CausalLM

_INVALID_LOGITS = (
    "cannot sample a token: the logits contain NaN or +inf or are all -inf, or a logit_bias id is"
    " outside the vocabulary"
)


@dataclass(slots=True)
class LaunchedStep:
    buffer_index: int
    sampled_row_count: int
    inputs: StepInputs
    variant: SamplerVariant
    logprobs: PendingLogprobs | None
    prompt_logprobs: PendingPromptLogprobs | None = None
    logits: Tensor | None = None  # until `launch_sampler`, in a step with masks


class ModelRunner:
    """At most `max_in_flight_steps` steps may be unread when another is launched."""

    @torch.inference_mode(False)  # the engine thread writes the buffers outside inference mode
    def __init__(self, model: Model, pool: KVPool, config: EngineConfig) -> None:
        is_gpu = pool.device.type == "cuda"
        self.max_in_flight_steps = 1 if is_gpu else 0
        self.replay_count = 0
        self.causal_lm = model if isinstance(model, CausalLM) else None  # for prompt logprobs
        self.has_valid_weights = True
        # Called once before the next step, and again before later ones until it succeeds.
        self.update_kv_scales: Callable[[], None] | None = None
        self._buffers = StepBuffers(pool, config)
        self.sampler = SamplerStage(pool, self._buffers, config.max_batch_size)
        self.graphs = GraphRunner(model, self._buffers, self.sampler, config, pool.device)
        self._saturated_count = self.sampler.saturated_count.host
        self._buffer_index = 0
        self._stream = torch.cuda.default_stream(pool.device) if is_gpu else None
        self._step_events = [torch.cuda.Event() for _ in range(BUFFER_COUNT) if is_gpu]

    @property
    def kv_saturated_count(self) -> int:
        """The pool's FP8 saturation counter after the last finished step. Thread-safe."""
        return int(self._saturated_count)

    def warm_up(self, check_open: Callable[[], None]) -> None:
        """Compile and capture, without writing any slot. `check_open` raises to stop early."""
        self.graphs.warm_up(check_open)

    def launch_step(self, step: Step) -> LaunchedStep:
        """Queue the step. If it has `masked_indices`, `launch_sampler` must follow."""
        if not self.has_valid_weights:
            raise RuntimeError("load_weights failed while writing: load the weights again")
        if self.update_kv_scales is not None:
            self.update_kv_scales()
            self.update_kv_scales = None
        buffer_index = self._buffer_index = (self._buffer_index + 1) % BUFFER_COUNT
        shape = self.graphs.padding.pad_step(len(step.positions), len(step.rows))
        inputs = self._buffers.get_inputs(shape)
        self._buffers.load_step(step, inputs, buffer_index)
        self.sampler.state.load_step(step, inputs, buffer_index)
        logprobs = group_logprob_rows(step)
        variant = select_variant(step, logprobs)
        launched = LaunchedStep(buffer_index, step.sampled_row_count, inputs, variant, logprobs)
        chunks = step.prompt_logprob_chunks
        if chunks or step.masked_indices:
            launched.logits, hidden = self.graphs.run_model(inputs, needs_hidden=bool(chunks))
            if chunks:
                assert self.causal_lm is not None and hidden is not None
                launched.prompt_logprobs = launch_prompt_logprobs(self.causal_lm, hidden, chunks)
            if not step.masked_indices:
                self.launch_sampler(launched, masks=None)
        else:
            self._finish_launch(launched, self.graphs.run_step(inputs, variant))
        self.replay_count = self.graphs.replay_count
        return launched

    def launch_sampler(self, launched: LaunchedStep, masks: TokenMasks | None) -> None:
        """Queue the sampler of the last launched step."""
        logits = launched.logits
        assert logits is not None
        launched.logits = None
        outputs = self.graphs.run_sampler(logits, launched.inputs, launched.variant, masks)
        self._finish_launch(launched, outputs)

    def read_output(self, launched: LaunchedStep) -> StepOutput:
        """Wait for a step to finish, and return its results."""
        buffer_index = launched.buffer_index
        if self._stream is not None:
            self._step_events[buffer_index].synchronize()
        token_ids = self._buffers.read_sampled_tokens(buffer_index, launched.sampled_row_count)
        errors = dict.fromkeys((token_ids < 0).nonzero()[0].tolist(), _INVALID_LOGITS)
        output = StepOutput(token_ids[:, None].tolist(), errors)
        if launched.logprobs is not None:
            self.sampler.logprobs.read_results(launched.logprobs, buffer_index, output)
        if launched.prompt_logprobs is not None:
            launched.prompt_logprobs.read_results(output)
        return output

    def synchronize(self) -> None:
        """Wait for all queued work, including that of a step whose launch raised."""
        if self._stream is not None:
            self._stream.synchronize()

    def close(self) -> None:
        """Free the graphs and the buffers. The counters remain readable."""
        try:
            self.synchronize()
        finally:
            self.graphs.close()
            self.update_kv_scales = None
            self.causal_lm = None
            del self.graphs, self.sampler, self._buffers

    def _finish_launch(self, launched: LaunchedStep, outputs: SamplerOutputs) -> None:
        logprobs = launched.logprobs
        if logprobs is not None and logprobs.separate_groups:
            self.sampler.compute_separate_logprobs(logprobs, outputs, launched.variant)
        if self._stream is not None:
            self._step_events[launched.buffer_index].record(self._stream)
