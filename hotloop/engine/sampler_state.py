"""The sampler's per-request state. It stays on the device, and is uploaded only at admission."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotloop import ops
from hotloop.engine.buffers import BUFFER_COUNT, MappedBuffer, StepInputs, upload_array
from hotloop.engine.step import Admission, Step
from hotloop.fake_impls.sparse_processors import OUTPUT_INCREMENT, PROMPT_FLAG


class SamplingSettings(NamedTuple):
    """The columns of a table of settings records."""

    row: Tensor
    seed: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    state_index: Tensor  # `row` if the request has penalties or a logit bias, else -1


_RECORD_FORMATS = "i8", "i8", "f4", "i4", "f4", "f4", "f4", "f4", "f4", "i4"
_RECORD = np.dtype(list(zip(SamplingSettings._fields, _RECORD_FORMATS, strict=True)), align=True)
_RECORD_WORDS = _RECORD.itemsize // torch.int64.itemsize


def view_settings(records: Tensor) -> SamplingSettings:
    """Return the columns of `records`, which is int64 [B, `_RECORD_WORDS`]."""
    columns = []
    for name in SamplingSettings._fields:
        field_type, offset = _RECORD.fields[name][:2]  # type: ignore[index]
        typed_records = records.view(getattr(torch, field_type.name))
        columns.append(typed_records[:, offset // field_type.itemsize])
    return SamplingSettings(*columns)


class ProcessorTables(NamedTuple):
    """The state of `ops.apply_sparse_processors`: a list of up to V distinct tokens per row."""

    entry_counts: Tensor
    token_ids: Tensor
    saved_logits: Tensor
    occurrences: Tensor
    biases: Tensor


def _create_tables(row_count: int, vocab_size: int, device: torch.device | str) -> ProcessorTables:
    shape = row_count, vocab_size
    return ProcessorTables(
        entry_counts=torch.zeros(row_count, dtype=torch.int32, device=device),
        token_ids=torch.empty(shape, dtype=torch.int32, device=device),
        saved_logits=torch.empty(shape, dtype=torch.float32, device=device),
        occurrences=torch.empty(shape, dtype=torch.int32, device=device),
        biases=torch.empty(shape, dtype=torch.float32, device=device),
    )


def count_table_bytes(max_batch_size: int, vocab_size: int) -> int:
    return sum(table.nbytes for table in _create_tables(max_batch_size, vocab_size, "meta"))


class SamplerState:
    """A settings record, and a list of penalized or biased tokens, for each scheduler row.

    `batch_records` has the records in the order of the current step's sequences. It is gathered
    again only when that order changes.
    """

    def __init__(self, max_batch_size: int, device: torch.device) -> None:
        self._max_batch_size = max_batch_size
        self._device = device
        # The extra row is for padding sequences, which are greedy and have no processors.
        records = np.zeros(max_batch_size + 1, _RECORD)
        records["state_index"] = -1
        words = records.view(np.int64).reshape(-1, _RECORD_WORDS)
        self._records = torch.tensor(words, device=device)
        self.batch_records = self._records[:max_batch_size].clone()
        self._gathered_count = 0
        staging_shape = max_batch_size, _RECORD_WORDS
        self._staged_records = [
            MappedBuffer(staging_shape, torch.int64, device) for _ in range(BUFFER_COUNT)
        ]
        self.tables: ProcessorTables | None = None
        self._pending_admissions: list[Admission] = []  # until the tables exist

    def load_step(self, step: Step, inputs: StepInputs, buffer_index: int) -> None:
        """Queue the uploads for the step's admissions, and update `batch_records`."""
        if step.admissions:
            self._upload_records(step.admissions, buffer_index)
            self._pending_admissions = step.admissions
            if self.tables is not None:
                self._upload_entries(self.tables)
        count = inputs.shape.sequence_count
        if step.rows_changed or count != self._gathered_count:
            rows = inputs.tensors["rows"]
            torch.index_select(self._records, 0, rows, out=self.batch_records[:count])
            self._gathered_count = count

    def apply_processors(self, logits: Tensor, new_tokens: Tensor) -> None:
        """Count `new_tokens`, and apply the batch's penalties and biases to `logits` in place."""
        if self.tables is None:  # only logits reveal the size of a model's vocabulary
            self.tables = _create_tables(self._max_batch_size, logits.shape[1], self._device)
            self._upload_entries(self.tables)
        settings = view_settings(self.batch_records[: len(logits)])
        penalties = settings.repetition, settings.presence, settings.frequency
        ops.apply_sparse_processors(
            logits, settings.state_index, *self.tables, new_tokens, *penalties
        )

    def swap_logits(self, logits: Tensor) -> None:
        """After `apply_processors`, switch `logits` between their processed and raw values."""
        tables = self.tables
        assert tables is not None
        state_indices = view_settings(self.batch_records[: len(logits)]).state_index
        ops.swap_sparse_logits(
            logits, state_indices, tables.entry_counts, tables.token_ids, tables.saved_logits
        )

    def _upload_records(self, admissions: list[Admission], buffer_index: int) -> None:
        staged = self._staged_records[buffer_index]
        count = len(admissions)
        staged.host.view(_RECORD)[:count, 0] = [_create_record(entry) for entry in admissions]
        records = staged.device[:count]
        self._records.index_copy_(0, records[:, 0], records)

    def _upload_entries(self, tables: ProcessorTables) -> None:
        admissions = [
            admission
            for admission in self._pending_admissions
            if admission.params.has_penalties or admission.params.logit_bias
        ]
        self._pending_admissions = []
        if not admissions:
            return
        vocab_size = tables.token_ids.shape[1]
        entry_lists = [_create_entries(admission, vocab_size) for admission in admissions]
        rows = np.array([admission.row for admission in admissions], np.int64)
        counts = np.array([len(entries.token_ids) for entries in entry_lists], np.int32)
        offsets = np.concatenate(
            [row * vocab_size + np.arange(count) for row, count in zip(rows, counts, strict=True)]
        )
        device_offsets = upload_array(offsets, self._device)
        for name in _Entries._fields:
            values = np.concatenate([getattr(entries, name) for entries in entry_lists])
            table = getattr(tables, name).view(-1)
            table.index_copy_(0, device_offsets, upload_array(values, self._device))
        tables.entry_counts.index_copy_(
            0, upload_array(rows, self._device), upload_array(counts, self._device)
        )


class _Entries(NamedTuple):
    token_ids: NDArray[np.int32]
    occurrences: NDArray[np.int32]
    biases: NDArray[np.float32]


def _create_entries(admission: Admission, vocab_size: int) -> _Entries:
    """Return an entry for each distinct token of a request's history and logit bias."""
    history = np.array(admission.history or [], np.int32)
    prompt, output = np.split(history, [admission.prompt_length])
    # A registered history may contain ids that the model has no logit for.
    prompt = prompt[prompt < vocab_size]
    logit_bias: Any = admission.params.logit_bias or {}
    if max(logit_bias, default=0) >= vocab_size:
        logit_bias = {0: np.nan}  # invalidates the row, which fails only this request
    biased_ids = np.array(list(logit_bias), np.int32)

    all_ids = np.concatenate([prompt, output, biased_ids])
    token_ids, entry_indices = np.unique(all_ids, return_inverse=True)
    prompt_indices, output_indices, bias_indices = np.split(
        entry_indices, [len(prompt), len(prompt) + len(output)]
    )
    occurrences = np.bincount(output_indices, minlength=len(token_ids)) * OUTPUT_INCREMENT
    occurrences[prompt_indices] |= PROMPT_FLAG
    biases = np.zeros(len(token_ids), np.float32)
    biases[bias_indices] = list(logit_bias.values())
    return _Entries(token_ids, occurrences.astype(np.int32), biases)


def _create_record(admission: Admission) -> tuple[float, ...]:
    params = admission.params
    signed_seed = (admission.seed + 2**63) % 2**64 - 2**63
    return (
        admission.row,
        signed_seed,
        params.temperature,
        min(params.top_k, 2**31 - 1),
        params.top_p,
        params.min_p,
        params.repetition_penalty,
        params.presence_penalty,
        params.frequency_penalty,
        admission.row if params.has_penalties or params.logit_bias else -1,
    )
