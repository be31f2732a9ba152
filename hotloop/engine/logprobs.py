"""The logprobs of a step's sampled tokens, from the device to packed records on the host.

Up to `MAX_BATCHED_COUNT` top logprobs are computed for the whole batch, inside the sampler's graph.
A request for more is computed after the graph, on its own rows, so that it alone pays for them.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotloop import ops
from hotloop.engine.buffers import BUFFER_COUNT, MappedBuffer, StepInputs, upload_array
from hotloop.engine.logprob_records import pack_records, truncate_records
from hotloop.engine.sampler_state import SamplerState, view_settings
from hotloop.engine.step import IntArray, Step, StepOutput, format_error
from hotloop.ops.sampling.cutoff import find_cutoff

MAX_BATCHED_COUNT = 20
_MODES = "raw", "processed"
_WARM_UP_COUNTS = MAX_BATCHED_COUNT + 1, 200  # the op has another kernel for long lists


class SamplerOutputs(NamedTuple):
    """Valid until the next step."""

    logits: Tensor  # raw, once the sampler stage has ended
    masked_logits: Tensor  # a processed and masked copy in a step with masks, else `logits`
    token_ids: Tensor

    def get_logits(self, mode: str) -> Tensor:
        return self.logits if mode == "raw" else self.masked_logits


class _RowGroup(NamedTuple):
    """Sequences of a step whose logprobs are computed together."""

    mode: str
    indices: IntArray
    counts: IntArray


@dataclass(slots=True)
class PendingLogprobs:
    """The logprobs that one step needs, and the results that are being copied to the host."""

    batched_groups: list[_RowGroup] = field(default_factory=list)
    separate_groups: list[_RowGroup] = field(default_factory=list)
    separate_results: list[tuple[_RowGroup, list[Tensor]]] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)


def group_logprob_rows(step: Step) -> PendingLogprobs | None:
    """Group the sampled sequences by mode, and those with large counts by power of two."""
    if step.logprob_counts is None or step.uses_processed_logprobs is None:
        return None
    counts = step.logprob_counts[: step.sampled_row_count]
    uses_processed = step.uses_processed_logprobs[: step.sampled_row_count]
    is_batched = (counts >= 0) & (counts <= MAX_BATCHED_COUNT)
    pending = PendingLogprobs()
    for mode, has_mode in zip(_MODES, (~uses_processed, uses_processed), strict=True):
        (indices,) = (is_batched & has_mode).nonzero()
        if len(indices):
            pending.batched_groups.append(_RowGroup(mode, indices, counts[indices]))
    separate_indices = defaultdict(list)
    for index in (counts > MAX_BATCHED_COUNT).nonzero()[0].tolist():
        mode = "processed" if uses_processed[index] else "raw"
        separate_indices[mode, int(counts[index]).bit_length()].append(index)
    for (mode, _), group in separate_indices.items():
        pending.separate_groups.append(_RowGroup(mode, np.array(group), counts[group]))
    return pending


class LogprobsProcessor:
    def __init__(self, state: SamplerState, max_batch_size: int, device: torch.device) -> None:
        self._state = state
        self._device = device
        # Raw logprobs do not depend on the temperature, and the op is fastest on greedy rows.
        self._zero_temperatures = torch.zeros(max_batch_size, dtype=torch.float32, device=device)
        # A row's int32 words: n + 1 int64 token ids, n + 1 fp32 logprobs, an int64 rank, and for
        # processed logprobs the cutoff's int64 token id and fp32 logit.
        shape = BUFFER_COUNT, max_batch_size, 3 * (MAX_BATCHED_COUNT + 1) + 5
        self._host_results = {mode: MappedBuffer(shape, torch.int32, device) for mode in _MODES}
        self._column_count = 0  # n + 1, which is smaller for a tiny vocabulary
        self._precompiled: set[tuple[int, torch.dtype]] = set()

    def compute_batched(self, mode: str, outputs: SamplerOutputs, inputs: StepInputs) -> None:
        """Queue the logprobs of all sequences, and their copy to the host. It can be captured."""
        row_count = len(outputs.token_ids)
        records = self._state.batch_records[:row_count]
        logits = outputs.get_logits(mode)
        tensors = self._compute(mode, logits, outputs.token_ids, records, MAX_BATCHED_COUNT)
        self._column_count = tensors[0].shape[1]
        packed = torch.cat([tensor.view(row_count, -1).view(torch.int32) for tensor in tensors], 1)
        target = self._host_results[mode].device[:, :row_count, : packed.shape[1]]
        target.index_copy_(0, inputs.tensors["buffer_index"], packed[None])

    def compute_separate(
        self, mode: str, pending: PendingLogprobs, outputs: SamplerOutputs
    ) -> None:
        """Queue the `mode` logprobs of the separate groups. A failure ends only its request."""
        groups = [group for group in pending.separate_groups if group.mode == mode]
        while groups:
            group = groups.pop()
            try:
                pending.separate_results.append((group, self._compute_group(group, outputs)))
            except Exception as error:
                _, indices, counts = group
                if len(indices) > 1:
                    groups += [
                        _RowGroup(mode, indices[[i]], counts[[i]]) for i in range(len(counts))
                    ]
                else:
                    operation = f"computing logprobs={counts[0]}"
                    pending.errors[int(indices[0])] = format_error(operation, error)

    def precompile_separate(self, outputs: SamplerOutputs) -> None:
        """Compile the kernels of `compute_separate` for groups up to the size of `outputs`."""
        max_count = len(outputs.token_ids)
        for row_count in {max_count, *(1 << bit for bit in range(max_count.bit_length()))}:
            key = row_count, outputs.logits.dtype
            if key in self._precompiled:
                continue
            self._precompiled.add(key)
            logits = outputs.logits[:row_count].contiguous()
            token_ids = outputs.token_ids[:row_count]
            records = self._state.batch_records[:row_count]
            for mode, count in itertools.product(_MODES, _WARM_UP_COUNTS):
                self._compute(mode, logits, token_ids, records, count)

    def read_results(self, pending: PendingLogprobs, buffer_index: int, output: StepOutput) -> None:
        """Add the logprobs of a finished step to `output`."""
        output.errors.update(pending.errors)
        for group in pending.batched_groups:
            self._read_batched(group, buffer_index, output)
        for group, tensors in pending.separate_results:
            arrays = [tensor.numpy() for tensor in tensors]
            for row, (index, count) in enumerate(zip(group.indices, group.counts, strict=True)):
                try:
                    records = pack_records(*(array[row : row + 1] for array in arrays))
                    output.logprobs[int(index)] = truncate_records(records, count)
                except MemoryError as error:
                    output.errors[int(index)] = format_error(f"storing logprobs={count}", error)

    def _compute(
        self, mode: str, logits: Tensor, token_ids: Tensor, records: Tensor, count: int
    ) -> list[Tensor]:
        """Return the arguments of `pack_records`, on the device."""
        count = min(count, logits.shape[1])
        if mode == "raw":
            temperatures = self._zero_temperatures[: len(logits)]
            result = ops.token_logprobs(
                logits, token_ids, temperatures, None, None, None, count, mode
            )
            return [result.token_ids, result.logprobs, result.ranks]
        settings = view_settings(records)
        filters = settings.top_k, settings.top_p, settings.min_p
        result = ops.token_logprobs(logits, token_ids, settings.temperature, *filters, count, mode)
        cutoffs = find_cutoff(logits, settings.temperature, *filters)
        return [result.token_ids, result.logprobs, result.ranks, *cutoffs]

    def _compute_group(self, group: _RowGroup, outputs: SamplerOutputs) -> list[Tensor]:
        indices = upload_array(group.indices, self._device)
        tensors = self._compute(
            group.mode,
            logits=outputs.get_logits(group.mode).index_select(0, indices),
            token_ids=outputs.token_ids.index_select(0, indices),
            records=self._state.batch_records.index_select(0, indices),
            count=int(group.counts.max()),
        )
        return [tensor.to("cpu", non_blocking=True) for tensor in tensors]

    def _read_batched(self, group: _RowGroup, buffer_index: int, output: StepOutput) -> None:
        words = self._host_results[group.mode].host[buffer_index, group.indices]
        floats = words.view(np.float32)
        used_count = min(int(group.counts.max()) + 1, self._column_count)
        logprobs_offset = 2 * self._column_count
        rank_offset = logprobs_offset + self._column_count
        # The low word of each little-endian int64 holds its whole value.
        records = pack_records(
            token_ids=words[:, : 2 * used_count : 2],
            logprobs=floats[:, logprobs_offset : logprobs_offset + used_count],
            ranks=words[:, rank_offset],
            cutoff_token_ids=words[:, rank_offset + 2],
            cutoff_logits=floats[:, rank_offset + 4],
        )
        for count in set(group.counts.tolist()):
            has_count = group.counts == count
            indices = group.indices[has_count].tolist()
            for index, record in zip(
                indices, truncate_records(records[has_count], count), strict=True
            ):
                output.logprobs[index] = [record]
