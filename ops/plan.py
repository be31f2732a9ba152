"""A launcher's commands for one layout of arguments, compiled and bound to all but the addresses.

Launchers read only metadata, so calls whose arguments have the same layout run the same commands.
With a plan, a call only allocates and launches. The argument checks, the launcher and Triton's
argument binding together would cost several times as much.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop.compat.torch_internals import disable_autograd, tree_leaves, tree_map_only
from hotloop.compat.triton_internals import load_kernel
from hotloop.ops.launch import Call, DeviceProperties, Launch, LaunchCommand

_WORKSPACE_ALIGNMENT = 256

ItemGetter = Callable[[Sequence[Any]], tuple[Any, ...]]
# Takes the call's tensors, their addresses and the stream.
_BoundCommand = Callable[[list[Tensor], list[int], int], None]


def compute_extent(tensor: Tensor) -> int:
    """Return the number of elements from the first element of `tensor` through its last."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return max(sum((size - 1) * stride for size, stride in dimensions), 0) + 1


def make_meta_tensor(tensor: Tensor) -> Tensor:
    """Return a meta tensor with the layout and alignment of `tensor`, and a storage of its own."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    storage = torch.empty(offset + compute_extent(tensor), dtype=tensor.dtype, device="meta")
    meta: Any = storage.as_strided(tensor.shape, tensor.stride(), offset)
    meta.is_pinned_argument = tensor.is_pinned()
    return meta


def is_on_host(argument: Tensor) -> bool:
    """Whether a launcher's argument, and not a view of it, is in pinned host memory."""
    return getattr(argument, "is_pinned_argument", False)


def create_item_getter(indices: Sequence[int]) -> ItemGetter:
    """Like `itemgetter`, but the result is a tuple for any number of indices."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return lambda items: tuple([items[index] for index in indices])


def create_view(
    base: Tensor, byte_offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Return a view of the memory that starts `byte_offset` bytes past the start of `base`."""
    offset = (base.storage_offset() * base.itemsize + byte_offset) // dtype.itemsize
    if base.dtype == dtype:
        return base.as_strided(shape, strides, offset)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)


class _TensorReference(NamedTuple):
    """Locates `meta` at `byte_offset` past the start of the call's tensor `base_index`."""

    base_index: int
    byte_offset: int
    meta: Tensor


def _resolve_references(value: Any, tensors: list[Tensor]) -> Any:
    """Replace each `_TensorReference` in `value` with a view of one of `tensors`.

    A recursive closure would keep `tensors` in a reference cycle.
    """
    if type(value) is _TensorReference:
        base, meta = tensors[value.base_index], value.meta
        return create_view(base, value.byte_offset, meta.shape, meta.stride(), meta.dtype)
    if type(value) in (tuple, list):
        return type(value)([_resolve_references(item, tensors) for item in value])
    return value


class Plan:
    """The commands of one op call. Its tensors are the arguments, the outputs and the workspace."""

    def __init__(
        self,
        launch: Callable[..., Iterable[LaunchCommand]],
        gpu: DeviceProperties,
        device: torch.device,
        out: Any,
        args: Sequence[Any],
    ) -> None:
        self.device = device
        self.device_index = device.index
        meta_args, meta_out = tree_map_only(Tensor, make_meta_tensor, (args, out))
        metas = [leaf for leaf in tree_leaves((meta_args, meta_out)) if isinstance(leaf, Tensor)]
        # For each meta storage: the index of a tensor, and the storage's byte offset from it.
        self._storage_locations = {
            meta.untyped_storage(): (index, -meta.data_ptr()) for index, meta in enumerate(metas)
        }
        self._workspace_index = len(metas)
        self._workspace_bytes = 0
        self._returns_tuple = isinstance(out, tuple)
        self._commands: list[_BoundCommand] = []
        for command in launch(gpu, meta_out, *meta_args):
            if isinstance(command, Call):
                self._commands.append(self._bind_call(command))
            elif all(command.grid):
                self._commands.append(self._bind_launch(command, gpu))
        outputs = [tensor for tensor in tree_leaves(out) if tensor is not None]
        self._has_outputs = bool(outputs)
        self._allocations: list[tuple[Sequence[int], Sequence[int], torch.dtype]] = [
            (tensor.shape, tensor.stride(), tensor.dtype) for tensor in outputs
        ]
        if self._workspace_bytes:
            self._allocations.append(((self._workspace_bytes,), (1,), torch.uint8))

    def run(
        self, arguments: Sequence[Tensor], stream: int, addresses: list[int] | None = None
    ) -> Any:
        """Run on the call's tensor `arguments`. Their `addresses`, if given, are appended to."""
        tensors = [*arguments]
        first_output = len(arguments)
        addresses = addresses or [tensor.data_ptr() for tensor in tensors]
        for shape, strides, dtype in self._allocations:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        for command in self._commands:
            command(tensors, addresses, stream)
        if self._returns_tuple:
            return tuple(tensors[first_output : self._workspace_index])
        return tensors[first_output] if self._has_outputs else None

    def _locate_tensor(self, meta: Tensor) -> _TensorReference:
        """A storage that belongs to no argument or output gets a region of the workspace."""
        storage = meta.untyped_storage()
        if storage not in self._storage_locations:
            self._storage_locations[storage] = self._workspace_index, self._workspace_bytes
            block_count = storage.nbytes() // _WORKSPACE_ALIGNMENT + 1
            self._workspace_bytes += block_count * _WORKSPACE_ALIGNMENT
        base_index, storage_start = self._storage_locations[storage]
        byte_offset = storage_start + int(meta.storage_offset()) * meta.itemsize
        return _TensorReference(base_index, byte_offset, meta)

    def _bind_call(self, call: Call) -> _BoundCommand:
        args, keywords = tree_map_only(Tensor, self._locate_tensor, (call.args, call.keywords))

        def run_call(tensors: list[Tensor], addresses: list[int], stream: int) -> None:
            # As in any kernel, an argument may require grad or be an inference tensor.
            with disable_autograd():
                resolved = {
                    name: _resolve_references(value, tensors) for name, value in keywords.items()
                }
                call.function(*_resolve_references(args, tensors), **resolved)

        return run_call

    def _bind_launch(self, launch: Launch, gpu: DeviceProperties) -> _BoundCommand:
        keywords = launch.get_keywords(gpu)
        launcher, leading_arguments = load_kernel(
            launch.kernel.warmup(grid=launch.grid, **keywords)
        )

        # Each launch builds the table `addresses + constants` and gathers its arguments from it.
        # Constants have negative indices, and the last one is the stream.
        stream_index = -1
        constants: list[Any] = [None]
        offset_addresses: list[tuple[int, int, int]] = []
        tensor_tuples: list[tuple[int, ItemGetter]] = []

        def add_to_table(value: Any) -> int:
            reference = self._locate_tensor(value) if isinstance(value, Tensor) else None
            if reference and not reference.byte_offset:
                return reference.base_index
            constants.insert(0, value)
            index = -len(constants)
            if reference:
                offset_addresses.append((index, reference.base_index, reference.byte_offset))
            elif isinstance(value, tuple) and any(map(torch.is_tensor, tree_leaves(value))):
                tensor_tuples.append((index, create_item_getter([*map(add_to_table, value)])))
            return index

        values = [keywords.get(param.name, param.default) for param in launch.kernel.params]
        grid_indices = [*map(add_to_table, launch.grid)]
        argument_indices = [*map(add_to_table, (*leading_arguments, *values))]
        gather_arguments = create_item_getter([*grid_indices, stream_index, *argument_indices])

        def run_launch(tensors: list[Tensor], addresses: list[int], stream: int) -> None:
            table = addresses + constants
            table[stream_index] = stream
            for index, base_index, byte_offset in offset_addresses:
                table[index] = table[base_index] + byte_offset
            for index, gather_tuple in tensor_tuples:
                table[index] = gather_tuple(table)
            launcher(*gather_arguments(table))

        return run_launch
