"""All-or-nothing weight updates: validate every tensor, then finish every write."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.models.kv_scales import KV_SCALE_PATTERN
from hotloop.models.lora import check_deltas, merge_deltas
from hotloop.models.trainer_weights import (
    PEFT_TENSOR_PATTERN,
    LazyWeight,
    gather_tensor,
    is_dtensor,
    read_module_weights,
    remove_wrapper_names,
)
from hotloop.models.weight_loader import (
    NamedTensors,
    WeightLoaders,
    check_names_expected,
    check_tensor_data,
    check_tensor_metadata,
    check_tensors_equal,
    is_weight_name,
    match_tensor,
    normalize_tensor_name,
)
from hotloop.quantization.weight_loader import WeightLoader, discard_tensor

_MAX_WRITE_ATTEMPTS = 3


@dataclass
class StagedUpdate:
    writes: list[Callable[[], object]] = field(default_factory=list)
    kv_scales: list[tuple[str, Tensor]] = field(default_factory=list)
    # The name and value given for each loader. Its keys are equal on all ranks, unlike `writes`.
    sources: dict[WeightLoader, tuple[str, Tensor | LazyWeight | None]] = field(
        default_factory=dict
    )

    @property
    def is_empty(self) -> bool:
        return not (self.sources or self.kv_scales)


class _LazyWrite:
    """The steps that write a `LazyWeight`, for `run_to_completion`."""

    def __init__(self, loaders: WeightLoaders, name: str, weight: LazyWeight) -> None:
        self._loaders = loaders
        self._name = name
        self._weight = weight
        self._has_started_gather = False
        self._base: Tensor | None = None

    def gather(self) -> None:
        if self._base is not None:
            return
        # A repeated collective could pair with the other ranks' gather of the next tensor.
        if self._has_started_gather and is_dtensor(self._weight.base):
            raise RuntimeError(f"the gather of {self._name} failed, and cannot be repeated")
        self._has_started_gather = True
        self._base = gather_tensor(self._weight.base)

    def write(self) -> None:
        assert self._base is not None
        merged = merge_deltas(self._base, self._weight.deltas)
        for _, tensor, loader in match_tensor(self._loaders, self._name, merged):
            loader.write(tensor)

    def release(self) -> None:
        self._base = None


@torch.no_grad()
def stage_update(loaders: WeightLoaders, source: NamedTensors) -> StagedUpdate:
    """Consume and validate `source`, without writing to the model."""
    weights = read_module_weights(source) if isinstance(source, nn.Module) else source
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    # An iterator may overwrite or free a tensor when it advances.
    needs_host_copy = not isinstance(pairs, Sequence | ItemsView)
    update = StagedUpdate()
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError("named_tensors must be a module, a mapping or (name, tensor) pairs")
        name = normalize_tensor_name(remove_wrapper_names(pair[0]))
        value: Any = pair[1]
        if KV_SCALE_PATTERN.fullmatch(name):
            scale = gather_tensor(value)
            check_tensor_data(name, scale)
            update.kv_scales.append((name, scale.to("cpu", copy=True)))
        if not is_weight_name(name):
            continue
        if PEFT_TENSOR_PATTERN.search(name):
            raise ValueError(
                f"{name:.200} belongs to a PEFT layer, whose scaling a state dict does not hold:"
                " pass the model itself to load_weights"
            )
        check_names_expected(loaders, [name])
        if is_dtensor(value):
            value = LazyWeight(value)
        if isinstance(value, LazyWeight):
            _stage_lazy_weight(update, loaders, name, value, needs_host_copy)
        else:
            _stage_tensor(update, loaders, name, value, needs_host_copy)
    return update


def _stage_tensor(
    update: StagedUpdate, loaders: WeightLoaders, name: str, value: Tensor, needs_host_copy: bool
) -> None:
    for tensor_name, tensor, loader in match_tensor(loaders, name, value):
        if loader not in update.sources:
            source = None
            if loader.write is not discard_tensor:
                source = tensor.to("cpu", copy=True) if needs_host_copy else tensor
                update.writes.append(functools.partial(loader.write, source))
            update.sources[loader] = (tensor_name, source)
            continue
        other_name, other = update.sources[loader]
        if isinstance(other, LazyWeight):
            matches = match_tensor(loaders, other_name, other.materialize())
            other = next(part for _, part, part_loader in matches if part_loader is loader)
        if other is not None:
            check_tensors_equal(tensor_name, tensor, other_name, other)


def _stage_lazy_weight(
    update: StagedUpdate,
    loaders: WeightLoaders,
    name: str,
    weight: LazyWeight,
    needs_host_copy: bool,
) -> None:
    """Validate the metadata of `weight`, and defer its gather and merge until it is written."""
    base: Any = weight.base
    check_tensor_data(name, base.to_local() if is_dtensor(base) else base)
    check_tensor_metadata(name, base, loaders[name])
    check_deltas(name, base, weight.deltas)
    targets = [loaders[target_name] for target_name in loaders[name].component_names or [name]]
    _, other = update.sources.get(loaders[name], (None, None))
    if isinstance(other, LazyWeight) and other.base is base and not (other.deltas or weight.deltas):
        return  # a tied parameter
    # Constraints and duplicates are validated by value.
    if needs_host_copy or any(loader.constraint or loader in update.sources for loader in targets):
        _stage_tensor(update, loaders, name, weight.materialize(), needs_host_copy=True)
        return
    update.sources.update(dict.fromkeys(targets, (name, weight)))
    # A rank that discards the tensor still takes part in the gather.
    lazy_write = _LazyWrite(loaders, name, weight)
    update.writes += [lazy_write.gather, lazy_write.write, lazy_write.release]


def run_to_completion(writes: Sequence[Callable[[], object]]) -> None:
    """Run all of the idempotent `writes`, then raise the first exception that interrupted one.

    An interrupted write is repeated. If it keeps failing, as after a device error, RuntimeError
    reports that the update is incomplete.
    """
    first_error: BaseException | None = None
    index = 0
    failed_index = -1
    attempt_count = 0
    # Inference mode can write both normal tensors and those that were created in it.
    with _defer_signals(), torch.inference_mode():
        while index < len(writes):
            try:
                while index < len(writes):
                    writes[index]()
                    index += 1
            except BaseException as error:
                if first_error is None:
                    first_error = error
                attempt_count = attempt_count + 1 if index == failed_index else 1
                failed_index = index
                if attempt_count == _MAX_WRITE_ATTEMPTS:
                    raise RuntimeError(
                        f"load_weights failed in write {index + 1} of {len(writes)}, so the model"
                        " has both old and new weights: call load_weights again before using it"
                    ) from error
    if first_error is not None:
        raise first_error


@contextlib.contextmanager
def _defer_signals() -> Iterator[None]:
    """Run the Python handlers of SIGINT and SIGTERM at the end of the block, not inside it.

    Repeated signals could otherwise exhaust a write's attempts, or arrive between two attempts.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Python runs signal handlers only in the main thread
        return
    pending: dict[int, FrameType | None] = {}

    def restore_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
        signal.signal(number, handler)
        if number in pending:
            handler(number, pending[number])

    with contextlib.ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM:
            if callable(handler := signal.getsignal(number)):
                stack.callback(restore_handler, number, handler)
                signal.signal(number, pending.__setitem__)
        yield
