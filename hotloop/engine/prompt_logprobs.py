"""The logprobs of a step's prompt tokens, from the last layer's output."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from hotloop.engine.buffers import upload_array
from hotloop.engine.logprob_records import pack_records, truncate_records
from hotloop.engine.step import PromptLogprobsChunk, StepOutput, format_error
from hotloop.models import CausalLM


@dataclass(slots=True)
class PendingPromptLogprobs:
    """Results that are being copied to the host, and error messages by sequence index."""

    results: list[tuple[list[PromptLogprobsChunk], list[Tensor]]] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)

    def read_results(self, output: StepOutput) -> None:
        """Add the prompt logprobs of a finished step to `output`."""
        output.prompt_logprob_errors.update(self.errors)
        for chunks, tensors in self.results:
            records = pack_records(*(tensor.numpy() for tensor in tensors))
            start = 0
            for chunk in chunks:
                end = start + len(chunk.next_token_ids)
                chunk_records = truncate_records(records[start:end], chunk.top_count)
                output.prompt_logprobs[chunk.sequence_index] = chunk_records
                start = end


def launch_prompt_logprobs(
    model: CausalLM, hidden: Tensor, chunks: list[PromptLogprobsChunk]
) -> PendingPromptLogprobs:
    """Queue one call per group of chunks whose top counts are within a factor of two."""
    groups = defaultdict(list)
    for chunk in chunks:
        groups[chunk.top_count.bit_length()].append(chunk)
    pending = PendingPromptLogprobs()
    for group in groups.values():
        top_count = min(max(chunk.top_count for chunk in group), model.config.vocab_size)
        try:
            pending.results.append((group, _compute_group(model, hidden, group, top_count)))
        except Exception as error:
            if model.tp_group.group is not None:  # the other ranks are inside a collective
                raise
            message = format_error(f"computing prompt_logprobs={top_count}", error)
            pending.errors.update((chunk.sequence_index, message) for chunk in group)
    return pending


def _compute_group(
    model: CausalLM, hidden: Tensor, chunks: list[PromptLogprobsChunk], top_count: int
) -> list[Tensor]:
    indices = np.concatenate(
        [chunk.token_offset + np.arange(len(chunk.next_token_ids)) for chunk in chunks]
    )
    token_ids = np.concatenate([chunk.next_token_ids for chunk in chunks])
    rows = hidden.index_select(0, upload_array(indices, hidden.device))
    result = model.compute_logprobs(rows, upload_array(token_ids, hidden.device), top_count)
    tensors = result.token_ids, result.logprobs, result.ranks
    return [tensor.to("cpu", non_blocking=True) for tensor in tensors]
