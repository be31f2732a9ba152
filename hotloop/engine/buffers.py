"""A step's inputs and sampled tokens at fixed addresses, and their copies to and from the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotloop.cache import KVPool
from hotloop.compat.torch_internals import create_unowned_alias
from hotloop.engine.config import EngineConfig
from hotloop.engine.padding import StepShape
from hotloop.engine.step import IntArray, Step

# The host prepares a step while the previous one runs, so host buffers are double-buffered.
BUFFER_COUNT = 2
_ALIGNMENT = 16  # bytes; Inductor copies an input that is less aligned
_MAX_CACHED_SHAPES = 128  # the number of unpadded shapes has no bound


class MappedBuffer:
    """Pinned memory, as the `host` array and as a `device` tensor that kernels access directly.

    For a small transfer, switching to a copy engine and back would idle the GPU for longer.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        tensor = torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        self.host: NDArray[Any] = tensor.numpy()  # keeps the memory alive
        self.device = create_unowned_alias(tensor, device)


def upload_array(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `values` to `device` without waiting for it."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _create_input_layout(shape: StepShape) -> np.dtype[np.void]:
    """Return the packed layout of a step's inputs, which one copy uploads."""
    token_count, sequence_count, _ = shape
    fields = [
        ("prefill_token_ids", "i8", token_count),  # first, so that `token_sources` can index it
        ("token_sources", "i8", token_count),
        ("positions", "i8", token_count),
        ("slots", "i8", token_count),
        ("seq_lens", "i4", sequence_count),
        ("query_starts", "i4", sequence_count + 1),
        ("rng_offsets", "i8", sequence_count),
        ("rows", "i8", sequence_count),
        ("new_token_sources", "i8", sequence_count),
        ("buffer_index", "i8", 1),
    ]
    layout: dict[str, Any] = dict(names=[], formats=[], offsets=[], itemsize=0)
    for name, element_type, count in fields:
        field_type = np.dtype((element_type, (count,)))
        layout["names"].append(name)
        layout["formats"].append(field_type)
        layout["offsets"].append(layout["itemsize"])
        layout["itemsize"] += -(-field_type.itemsize // _ALIGNMENT) * _ALIGNMENT
    return np.dtype(layout)  # type: ignore[call-overload]


def _view_fields(data: NDArray[np.uint8], layout: np.dtype[np.void]) -> dict[str, NDArray[Any]]:
    return {name: data.view(layout)[name][0] for name in layout.names or ()}


@dataclass(frozen=True)
class _StagingBuffer:
    """Three views of the same pinned memory."""

    tensor: Tensor
    data: NDArray[np.uint8]
    fields: dict[str, NDArray[Any]]


@dataclass(frozen=True)
class StepInputs:
    """Views of the input buffers for one shape."""

    shape: StepShape
    tensors: dict[str, Tensor]  # the fields of the layout, and "block_table"
    device_data: Tensor
    staging_buffers: list[_StagingBuffer]
    padding_data: NDArray[np.uint8]  # the inputs of a step that is all padding


class StepBuffers:
    """`_tokens` holds the last step's sampled tokens, a constant -1, and then the packed inputs.

    A step gathers its token ids from `_tokens`, so a sampled token reaches the next step without
    a round trip through the host.
    """

    def __init__(self, pool: KVPool, config: EngineConfig) -> None:
        device = pool.device
        max_batch_size = config.max_batch_size
        self._padding_row = max_batch_size
        self._no_token_index = max_batch_size
        self._inputs_start = (max_batch_size + 2) // 2 * 2  # a multiple of `_ALIGNMENT` bytes
        largest_shape = StepShape(config.max_step_tokens, max_batch_size, decode_only=False)
        byte_count = _create_input_layout(largest_shape).itemsize
        token_count = self._inputs_start + byte_count // torch.int64.itemsize
        self._tokens = torch.zeros(token_count, dtype=torch.int64, device=device)
        self._tokens[self._no_token_index] = -1
        self._device_data = self._tokens[self._inputs_start :].view(torch.uint8)
        is_pinned = device.type == "cuda"
        self._staging_data = torch.empty(
            BUFFER_COUNT, byte_count, dtype=torch.uint8, device="cpu", pin_memory=is_pinned
        )

        # Initially the rows name different pages, so that a warm-up step reads as a real one does.
        max_pages = -(-config.max_length // pool.page_size)
        pages = np.arange(max_batch_size * max_pages).reshape(max_pages, -1).T % pool.pages
        self._block_table = torch.from_numpy(pages.astype(np.int32, order="C")).to(device)
        self._staged_block_tables = [
            MappedBuffer((pages.size,), torch.int32, device) for _ in range(BUFFER_COUNT)
        ]
        self._sampled_tokens = MappedBuffer((BUFFER_COUNT, max_batch_size), torch.int64, device)
        self._inputs_by_shape: dict[StepShape, StepInputs] = {}

    def get_inputs(self, shape: StepShape) -> StepInputs:
        if shape not in self._inputs_by_shape:
            if len(self._inputs_by_shape) >= _MAX_CACHED_SHAPES:
                del self._inputs_by_shape[next(iter(self._inputs_by_shape))]
            self._inputs_by_shape[shape] = self._create_inputs(shape)
        return self._inputs_by_shape[shape]

    def load_step(self, step: Step, inputs: StepInputs, buffer_index: int) -> None:
        """Queue the upload of `step`. The last step with this `buffer_index` must have finished."""
        staging = inputs.staging_buffers[buffer_index]
        fields = staging.fields
        token_count = len(step.positions)
        sequence_count = len(step.rows)
        decode_count = len(step.previous_indices)
        staging.data[:] = inputs.padding_data
        fields["token_sources"][:decode_count] = step.previous_indices
        if step.prefill_token_ids is not None:
            fields["prefill_token_ids"][decode_count:token_count] = step.prefill_token_ids
        fields["positions"][:token_count] = step.positions
        fields["slots"][:token_count] = step.slots
        fields["seq_lens"][:sequence_count] = step.seq_lens
        fields["query_starts"][1 : sequence_count + 1] = step.token_counts.cumsum()
        fields["query_starts"][sequence_count + 1 :] = token_count
        fields["rng_offsets"][:sequence_count] = step.rng_offsets
        fields["rows"][:sequence_count] = step.rows
        if step.uses_logits_processors:
            fields["new_token_sources"][:decode_count] = step.previous_indices
        fields["buffer_index"][0] = buffer_index
        inputs.device_data.copy_(staging.tensor, non_blocking=True)
        if (table := step.block_table) is not None:
            staged_table = self._staged_block_tables[buffer_index]
            staged_table.host[: table.size] = table.ravel()
            source = staged_table.device.as_strided(table.shape, (table.shape[1], 1))
            self._block_table.as_strided(table.shape, self._block_table.stride()).copy_(source)

    def load_dummy_inputs(self, inputs: StepInputs, context_length: int) -> None:
        """Load a step that writes no slot, and reads `context_length` tokens per sequence."""
        token_count, sequence_count, _ = inputs.shape
        data = inputs.padding_data.copy()
        fields = _view_fields(data, _create_input_layout(inputs.shape))
        # The first sequence is a prefill, and the others decode.
        prefill_length = min(token_count - sequence_count + 1, context_length)
        fields["query_starts"][1:] = prefill_length + np.arange(sequence_count)
        fields["seq_lens"][:] = context_length
        inputs.device_data.copy_(torch.from_numpy(data))

    def gather_token_ids(self, inputs: StepInputs) -> Tensor:
        """Return the step's input tokens, [T]."""
        return self._tokens.index_select(0, inputs.tensors["token_sources"])

    def gather_new_tokens(self, inputs: StepInputs) -> Tensor:
        """Return the token that each sequence sampled in the previous step, or -1, as [B]."""
        return self._tokens.index_select(0, inputs.tensors["new_token_sources"])

    def store_sampled_tokens(self, token_ids: Tensor, inputs: StepInputs) -> None:
        """Queue the writes of `token_ids` for the next step and for `read_sampled_tokens`."""
        count = len(token_ids)
        # The next step is already scheduled, and must not embed the -1 of an invalid row.
        torch.clamp(token_ids, min=0, out=self._tokens[:count])
        buffer_index = inputs.tensors["buffer_index"]
        self._sampled_tokens.device[:, :count].index_copy_(0, buffer_index, token_ids[None])

    def read_sampled_tokens(self, buffer_index: int, count: int) -> IntArray:
        return self._sampled_tokens.host[buffer_index, :count]

    def _create_inputs(self, shape: StepShape) -> StepInputs:
        layout = _create_input_layout(shape)
        padding_data = np.zeros(layout.itemsize, np.uint8)
        padding = _view_fields(padding_data, layout)
        padding["token_sources"][:] = self._inputs_start + np.arange(shape.token_count)
        padding["slots"][:] = -1
        padding["rows"][:] = self._padding_row
        padding["new_token_sources"][:] = self._no_token_index

        views = {"block_table": self._block_table[: shape.sequence_count]}
        for name, field in padding.items():
            offset = layout.fields[name][1]  # type: ignore[index]
            field_data = self._device_data[offset : offset + field.nbytes]
            views[name] = field_data.view(getattr(torch, field.dtype.name))
        # With a storage of its own, a view has no offset for the compiler to specialize on.
        tensors = {name: torch.from_dlpack(view) for name, view in views.items()}
        staging_buffers = [
            _StagingBuffer(tensor, tensor.numpy(), _view_fields(tensor.numpy(), layout))
            for tensor in self._staging_data[:, : layout.itemsize]
        ]
        device_data = self._device_data[: layout.itemsize]
        return StepInputs(shape, tensors, device_data, staging_buffers, padding_data)
