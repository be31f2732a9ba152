"""The tokens that a batch has generated, and the stopping conditions of its rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria

from hotloop import ops
from hotloop.hf.sampling import SampleResult


class GenerationState:
    """Each step calls `advance`, which a CUDA graph can capture, and then `record`."""

    def __init__(
        self,
        input_ids: Tensor,
        criteria: Sequence[Any],
        config: Any,
        streamer: Any,
        device: torch.device,
    ) -> None:
        self._python_criteria = []
        max_lengths = []
        eos_token_ids = []
        for criterion in criteria:
            if type(criterion) is MaxLengthCriteria:
                max_lengths.append(criterion.max_length)
            elif type(criterion) is EosTokenCriteria:
                eos_token_ids.append(criterion.eos_token_id.flatten().to(device))
            else:
                self._python_criteria.append(criterion)
        self._prompt_length = input_ids.shape[1]
        self.max_steps = max(min(max_lengths, default=config.max_length) - self._prompt_length, 1)
        self._eos_token_ids = torch.cat(eos_token_ids) if eos_token_ids else None
        # As in transformers, finished rows are padded only if some criterion has an EOS token.
        has_eos = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        pad_token_id = _get_pad_token_id(config) if has_eos else None
        self._pad_token = None if pad_token_id is None else torch.tensor(pad_token_id).to(device)
        self._is_pad_token_negative = pad_token_id is not None and pad_token_id < 0
        self._streamer = streamer
        self._results: list[SampleResult] = []
        # Logits processors and stopping criteria expect these on the device of `input_ids`.
        self.sequences = input_ids.long().contiguous()
        self._is_unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=device)
        self._output_lengths = torch.zeros(len(input_ids), dtype=torch.int64, device=device)

    @property
    def step_count(self) -> int:
        return len(self._results)

    @property
    def requires_check_every_step(self) -> bool:
        return bool(self._python_criteria) or self._streamer is not None

    def advance(self, result: SampleResult) -> SampleResult:
        """Apply padding and EOS to one step's tokens, using only in-place device updates."""
        token_ids = result.token_ids
        if self._pad_token is not None:
            token_ids = token_ids.where(self._is_unfinished, self._pad_token)
        self._output_lengths += self._is_unfinished
        if self._eos_token_ids is not None:
            self._is_unfinished &= (token_ids[:, None] != self._eos_token_ids).all(1)
        return result._replace(token_ids=token_ids)

    def record(self, result: SampleResult) -> None:
        """Store a copy of `result`, because the next graph replay overwrites its tensors."""
        token_ids, logits, scores, logprobs = result
        self._results.append(
            SampleResult(
                token_ids=token_ids.clone(),
                logits=None if logits is None else logits.to(self.sequences.device, copy=True),
                scores=None if scores is None else scores.to(self.sequences.device, copy=True),
                logprobs=None if logprobs is None else ops.Logprobs(*map(torch.clone, logprobs)),
            )
        )

    def check_finished(self) -> bool:
        """Synchronize with the device, update `sequences`, and return whether all rows ended."""
        self._append_recorded_tokens()
        for criterion in self._python_criteria:
            should_stop = criterion(self.sequences, self.get_step_outputs("scores"))
            device = self._is_unfinished.device
            self._is_unfinished &= ~torch.as_tensor(should_stop, dtype=torch.bool, device=device)
        if self._streamer is not None:
            self._streamer.put(self._results[-1].token_ids.cpu())
        if self.step_count < self.max_steps and self._is_unfinished.any():
            return False
        # Discard the steps that were enqueued after the last row had finished.
        del self._results[int(self._output_lengths.max()) :]
        self.sequences = self.sequences[:, : self._prompt_length + self.step_count].contiguous()
        return True

    def get_step_outputs(self, field: str) -> Any:
        """Return a tuple of each step's `SampleResult.<field>`, or None if it was not requested."""
        if getattr(self._results[0], field) is None:
            return None
        return tuple(getattr(result, field) for result in self._results)

    def stack_logprobs(self) -> ops.Logprobs | None:
        """Return each field as [B, steps, ...]. After a row's end, floats are 0 and integers -1."""
        step_logprobs = self.get_step_outputs("logprobs")
        if step_logprobs is None:
            return None
        fields = [torch.stack(field, 1) for field in zip(*step_logprobs, strict=True)]
        is_after_end = self._get_after_end_mask()
        for field in fields:
            field[is_after_end] = 0 if field.is_floating_point() else -1
        return ops.Logprobs(*fields)

    def _append_recorded_tokens(self) -> None:
        first_step = self.sequences.shape[1] - self._prompt_length
        token_ids = torch.stack([result.token_ids for result in self._results[first_step:]], 1)
        is_invalid = token_ids < 0
        if self._is_pad_token_negative:
            is_invalid &= ~self._get_after_end_mask()[:, first_step:]
        if is_invalid.any():
            row_index, step_offset = is_invalid.nonzero()[0].tolist()
            raise RuntimeError(
                f"cannot sample a token for row {row_index} at step {first_step + step_offset}: "
                "its scores contain NaN or +inf, or are all -inf"
            )
        self.sequences = torch.cat([self.sequences, token_ids.to(self.sequences.device)], 1)

    def _get_after_end_mask(self) -> Tensor:
        steps = torch.arange(self.step_count, device=self._output_lengths.device)
        return steps >= self._output_lengths[:, None]


def _get_pad_token_id(config: Any) -> int:
    """As in transformers, the default is the first EOS token."""
    token_ids = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    if token_ids is None:
        raise ValueError("pad_token_id must be set when a stopping criterion has an eos_token_id")
    return int(torch.as_tensor(token_ids).flatten()[0])
