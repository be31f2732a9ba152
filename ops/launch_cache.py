"""Runs op calls. The first call with a layout of arguments is checked, and on CUDA planned."""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hotloop.compat import torch_internals
from hotloop.ops.aliasing import OverlapCheck
from hotloop.ops.launch import DeviceProperties, LaunchCommand, get_device_properties
from hotloop.ops.plan import Plan, create_item_getter
from hotloop.ops.precompile import PRECOMPILED_LAYOUTS, precompile_call
from hotloop.ops.tuning import TUNED_PLANS, find_fastest_plan

_MAX_CACHE_KEYS = 4096  # per op; an entry takes a few KB, and about a millisecond to rebuild
_MAX_ENTRIES_PER_KEY = 8
_CACHE_MISS = object()
_get_address = Tensor.data_ptr

# Takes a call's arguments, the tensors among them, and their addresses.
_Runner = Callable[[Sequence[Any], Sequence[Tensor], list[int]], Any]


def _flatten_arguments(args: Sequence[Any]) -> list[Any]:
    """Replace each list with its length followed by its items."""
    flat_args: list[Any] = []
    for arg in args:
        if type(arg) is list or type(arg) is tuple:
            flat_args.append(len(arg))
            flat_args += arg
        else:
            flat_args.append(arg)
    return flat_args


def _compute_cache_key(flat_args: Sequence[Any]) -> tuple[Any, ...]:
    """Replace each tensor with its element count. Entries that share a key differ in layout."""
    return tuple([arg.numel() if isinstance(arg, Tensor) else arg for arg in flat_args])


def _get_layout(arg: Any) -> Hashable:
    if not isinstance(arg, Tensor):
        return arg
    return arg.shape, arg.stride(), arg.dtype, arg.device, arg.is_pinned(), arg.data_ptr() & 15


def _create_layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    if len({*map(id, tensors)}) == len(tensors):
        return torch_internals.create_tensor_guard(tensors)
    guards = [torch_internals.create_tensor_guard([tensor]) for tensor in tensors]
    return lambda *others: all(map(operator.call, guards, others))


class _LaunchCacheEntry:
    """A runner, and the guards that recognize its calls from their flattened arguments."""

    def __init__(self, run: _Runner, args: Sequence[Any]) -> None:
        flat_args = _flatten_arguments(args)
        tensor_indices = [i for i, arg in enumerate(flat_args) if isinstance(arg, Tensor)]
        value_indices = [i for i, arg in enumerate(flat_args) if not isinstance(arg, Tensor)]
        self._run = run
        self._types = [*map(type, flat_args)]
        self._get_tensors = create_item_getter(tensor_indices)
        self._get_values = create_item_getter(value_indices)
        self._values = self._get_values(flat_args)
        tensors = self._get_tensors(flat_args)
        self._check_layouts = _create_layout_guard(tensors)
        self._alignments = [tensor.data_ptr() & 15 for tensor in tensors]
        self._pinned_indices = [i for i, tensor in enumerate(tensors) if tensor.is_pinned()]
        self._has_subclasses = not all(type(tensor) in (Tensor, Parameter) for tensor in tensors)

    def try_run(self, args: Sequence[Any], flat_args: Sequence[Any], dispatched: bool) -> Any:
        """Run the call if it matches this entry, or else return `_CACHE_MISS`."""
        if self._has_subclasses and not dispatched:
            return _CACHE_MISS
        if [*map(type, flat_args)] != self._types or self._get_values(flat_args) != self._values:
            return _CACHE_MISS
        tensors = self._get_tensors(flat_args)
        if not self._check_layouts(*tensors):
            return _CACHE_MISS
        addresses = [*map(_get_address, tensors)]
        if [address & 15 for address in addresses] != self._alignments:
            return _CACHE_MISS
        for index in self._pinned_indices:
            if not tensors[index].is_pinned():
                return _CACHE_MISS
        return self._run(args, tensors, addresses)


def _run_plan(plan: Plan, args: object, tensors: Sequence[Tensor], addresses: list[int]) -> Any:
    device_index = plan.device_index
    stream = torch_internals.get_current_stream_handle(device_index)
    if torch_internals.get_current_device_index() == device_index:
        return plan.run(tensors, stream, addresses)
    with torch.cuda.device(device_index):
        return plan.run(tensors, stream, addresses)


def _get_tensors(args: Sequence[Any]) -> list[Tensor]:
    return [arg for arg in _flatten_arguments(args) if isinstance(arg, Tensor)]


def _call_runner(run: _Runner, args: Sequence[Any]) -> Any:
    tensors = _get_tensors(args)
    return run(args, tensors, [*map(_get_address, tensors)])


class LaunchCache:
    """Maps the layouts of one op's arguments to its reference on a CPU and to plans on CUDA."""

    def __init__(
        self,
        fake: Callable[..., Any],
        reference: Callable[[Sequence[Any]], Any],
        launch: Callable[..., Iterable[LaunchCommand]],
        fill_defaults: Callable[[Sequence[Any]], tuple[Any, ...]],
        mutated_positions: Collection[int],
    ) -> None:
        self._fake = fake
        self._reference = reference
        self._launch = launch
        self._fill_defaults = fill_defaults
        self._mutated_positions = mutated_positions
        self._entries: dict[tuple[Any, ...], tuple[_LaunchCacheEntry, ...]] = {}
        self._latest_entry: _LaunchCacheEntry | None = None
        self._has_list_arguments = False

    def call_op(self, overload: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return `overload(*args)`, bypassing the dispatcher if it would select a cached entry.

        An entry's guard compares the dispatch keys. docs/performance.md has the time saved.
        """
        if not torch_internals.is_dispatcher_observed() and TUNED_PLANS.get() is None:
            out = self._try_run_cached(self._fill_defaults(args), dispatched=False)
            if out is not _CACHE_MISS:
                return out
        return overload(*args)

    def run_cpu(self, *args: Any) -> Any:
        """The op's CPU kernel."""
        args = self._fill_defaults(args)
        if (out := self._try_run_cached(args)) is not _CACHE_MISS:
            return out
        self._fake(*args)
        run = self._add_overlap_check(lambda args, *_: self._reference(args), args, self.run_cpu)
        self._add_entry(run, args)
        return _call_runner(run, args)

    def run_cuda(self, *args: Any) -> Any:
        """The op's CUDA kernel."""
        args = self._fill_defaults(args)
        tuned_plans = TUNED_PLANS.get()
        if tuned_plans is None and (out := self._try_run_cached(args)) is not _CACHE_MISS:
            return out
        # It omits the dispatch keys, since a capture must find the plan that its warm-up tuned.
        layout = self, *map(_get_layout, _flatten_arguments(args))
        if (precompiled_layouts := PRECOMPILED_LAYOUTS.get()) is not None:
            return precompile_call(self._fake, self._launch, args, layout, precompiled_layouts)
        plan = (tuned_plans or {}).get(layout) or self._create_plan(args)
        run = self._add_overlap_check(functools.partial(_run_plan, plan), args, self.run_cuda)
        if tuned_plans is None:
            self._add_entry(run, args)
        else:
            tuned_plans[layout] = plan
        return _call_runner(run, args)

    def _try_run_cached(self, args: Sequence[Any], dispatched: bool = True) -> Any:
        """Run the call through a cached entry, or else return `_CACHE_MISS`."""
        latest_entry = self._latest_entry
        if latest_entry is None:
            return _CACHE_MISS
        flat_args = _flatten_arguments(args) if self._has_list_arguments else args
        if (out := latest_entry.try_run(args, flat_args, dispatched)) is not _CACHE_MISS:
            return out
        try:
            entries = self._entries.get(_compute_cache_key(flat_args), ())
        except TypeError:  # an argument is unhashable, and the dispatcher will name it
            return _CACHE_MISS
        for entry in entries:
            if (out := entry.try_run(args, flat_args, dispatched)) is not _CACHE_MISS:
                self._latest_entry = entry
                return out
        return _CACHE_MISS

    def _add_entry(self, run: _Runner, args: Sequence[Any]) -> None:
        if len(self._entries) >= _MAX_CACHE_KEYS:
            self._entries.clear()
        self._has_list_arguments |= any(type(arg) is list for arg in args)
        entry = self._latest_entry = _LaunchCacheEntry(run, args)
        cache_key = _compute_cache_key(_flatten_arguments(args))
        self._entries[cache_key] = (entry, *self._entries.get(cache_key, ()))[:_MAX_ENTRIES_PER_KEY]

    def _add_overlap_check(
        self, run: _Runner, example_args: Sequence[Any], kernel: Callable[..., Any]
    ) -> _Runner:
        """Wrap `run` so that a call with overlapping inputs goes to `kernel` with their clones."""
        if not self._mutated_positions:
            return run
        check = OverlapCheck(example_args, self._mutated_positions)

        def run_checked(
            args: Sequence[Any], tensors: Sequence[Tensor], addresses: list[int]
        ) -> Any:
            if indices := check.find_overlapping_inputs(addresses):
                return kernel(*check.clone_inputs(args, [tensors[index] for index in indices]))
            return run(args, tensors, addresses)

        return run_checked

    def _create_plan(self, args: Sequence[Any]) -> Plan:
        out = self._fake(*args)
        tensors = _get_tensors(args)
        device = next(tensor.device for tensor in tensors if tensor.is_cuda)
        gpu = get_device_properties(device)

        def create_plan(gpu: DeviceProperties) -> Plan:
            return Plan(self._launch, gpu, device, out, args)

        with torch.cuda.device(device), torch.no_grad():
            if TUNED_PLANS.get() is None or torch.cuda.is_current_stream_capturing():
                return create_plan(gpu)
            mutated = _get_tensors([args[position] for position in self._mutated_positions])
            return find_fastest_plan(create_plan, gpu, tensors, mutated)
