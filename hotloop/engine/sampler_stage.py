"""The sampler stage: logits processors, one sample per sequence, and logprobs."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotloop import ops
from hotloop.cache import KVPool
from hotloop.engine.buffers import MappedBuffer, StepBuffers, StepInputs, upload_array
from hotloop.engine.logprobs import LogprobsProcessor, PendingLogprobs, SamplerOutputs
from hotloop.engine.sampler_state import SamplerState, view_settings
from hotloop.engine.step import Step, TokenMasks


class SamplerVariant(NamedTuple):
    """The optional work in a step. Each variant has its own CUDA graph."""

    uses_logits_processors: bool = False
    logprob_modes: tuple[str, ...] = ()


PLAIN_VARIANT = SamplerVariant()
# From the least work to the most.
VARIANTS = list(
    itertools.starmap(
        SamplerVariant,
        itertools.product((False, True), [(), ("raw",), ("processed",), ("raw", "processed")]),
    )
)


def select_variant(step: Step, logprobs: PendingLogprobs | None) -> SamplerVariant:
    modes = () if logprobs is None else tuple(group.mode for group in logprobs.batched_groups)
    return SamplerVariant(step.uses_logits_processors, modes)


class SamplerStage:
    """`sample_tokens` reads and writes only fixed addresses, so a CUDA graph can replay it."""

    def __init__(self, pool: KVPool, buffers: StepBuffers, max_batch_size: int) -> None:
        self.state = SamplerState(max_batch_size, pool.device)
        self.logprobs = LogprobsProcessor(self.state, max_batch_size, pool.device)
        # Each step copies the FP8 saturation counter here, so that reading it needs no CUDA call.
        self.saturated_count = MappedBuffer((), torch.int64, pool.device)
        self._device_saturated_count = None if pool.k_scales[0] is None else pool.saturated
        self._buffers = buffers

    def sample_tokens(
        self,
        logits: Tensor,
        inputs: StepInputs,
        variant: SamplerVariant,
        masks: TokenMasks | None = None,
    ) -> SamplerOutputs:
        """Sample from `logits` [B, V], and queue the copies of the results to the host.

        A call with `masks` cannot be captured.
        """
        settings = view_settings(self.state.batch_records[: len(logits)])
        if variant.uses_logits_processors:
            # In place, and undone below: a copy would cost more than the rest of the stage.
            logits = logits.float().contiguous()
            self.state.apply_processors(logits, self._buffers.gather_new_tokens(inputs))
        masked_logits = logits if masks is None else _apply_masks(logits, masks)
        token_ids = ops.sample(
            masked_logits,
            settings.temperature,
            settings.seed,
            inputs.tensors["rng_offsets"],
            settings.top_k,
            settings.top_p,
            settings.min_p,
        )
        self._buffers.store_sampled_tokens(token_ids, inputs)
        if self._device_saturated_count is not None:
            # A kernel, because `copy_` would use a copy engine.
            torch.add(self._device_saturated_count, 0, out=self.saturated_count.device)
        outputs = SamplerOutputs(logits, masked_logits, token_ids)
        if "processed" in variant.logprob_modes:
            self.logprobs.compute_batched("processed", outputs, inputs)
        if variant.uses_logits_processors:
            self.state.swap_logits(logits)
        if "raw" in variant.logprob_modes:
            self.logprobs.compute_batched("raw", outputs, inputs)
        return outputs

    def compute_separate_logprobs(
        self, pending: PendingLogprobs, outputs: SamplerOutputs, variant: SamplerVariant
    ) -> None:
        """After `sample_tokens`, queue the logprobs that its graph does not compute."""
        self.logprobs.compute_separate("raw", pending, outputs)
        needs_swap = (
            variant.uses_logits_processors
            and outputs.masked_logits.data_ptr() == outputs.logits.data_ptr()
            and any(group.mode == "processed" for group in pending.separate_groups)
        )
        if needs_swap:
            self.state.swap_logits(outputs.logits)
        self.logprobs.compute_separate("processed", pending, outputs)
        if needs_swap:  # the model may own the tensor
            self.state.swap_logits(outputs.logits)


def _apply_masks(logits: Tensor, masks: TokenMasks) -> Tensor:
    """Return a masked copy of `logits`, whose padding rows are not masked."""
    mask_indices = np.zeros(len(logits), np.int64)
    mask_indices[: len(masks.mask_indices)] = masks.mask_indices
    bitmask = upload_array(masks.bitmask, logits.device)
    row_bitmask = bitmask.index_select(0, upload_array(mask_indices, logits.device))
    return ops.apply_token_bitmask(logits, row_bitmask)
