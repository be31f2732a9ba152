"""Writes to views in compiled code: the compiler sees only base tensors.

Inductor regenerates a view that an op writes. It then misaddresses the view if sizes are symbolic,
and copies it if the dtype differs or two inputs share a storage. So during functionalization, a
call that writes views becomes a call of the op's base-tensor variant, which is declared to write
the bases and creates the views when it runs.

Exported programs contain these calls, so their schemas and descriptors are a stored format.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotloop.compat.torch_internals import (
    FakeTensor,
    FunctionalTensor,
    FunctionalTensorMode,
    OpOverload,
    ProxyTorchDispatchMode,
    get_graph_inputs,
    get_mutated_arguments,
    get_producer_ops,
    get_view_base,
    tree_leaves,
)
from hotloop.ops.plan import create_view

# A base-tensor variant takes these in place of the mutated arguments, before the others.
# `forms` is JSON with an entry per mutated argument: null, a view descriptor, or a list of them.
# A descriptor has an index into `bases + aliased_bases`, a dtype and a rank. For each descriptor in
# order, `geometry` has the byte offset from its base, its sizes and its strides.
LEADING_PARAMETERS = "Tensor(z!)[] bases, str forms, SymInt[] geometry"
# Inductor writes in place to only one argument per storage in a call. Further bases in that storage
# are passed here, and a `touch` before and after the call declares the write to each.
KEYWORD_PARAMETERS = "Tensor[]? aliased_bases=None"

_COPY_OPS = torch.ops.aten.clone, torch.ops.aten._to_copy, torch.ops.aten.copy
_WORKAROUND = (
    "Pass the whole pool and take the views inside the function, or give each view an identity of"
    " its own with torch.from_dlpack(view), once, outside it."
)
_parse_descriptors = functools.lru_cache(maxsize=1024)(json.loads)


@dataclass(frozen=True)
class ViewMutationAdapter:
    """Translates between the calls of an op and those of its base-tensor variant."""

    op_name: str
    mutated_arguments: dict[int, str]  # their positions and names, in order
    fill_defaults: Callable[[Sequence[Any]], tuple[Any, ...]]
    touch: Callable[..., None]  # an op that declares a write and does nothing
    opaque_clone: Callable[[Tensor], Tensor]  # a clone that the compiler cannot remove

    def functionalize_call(
        self,
        variant: Callable[..., Any],
        mode: FunctionalTensorMode,
        op: OpOverload,
        types: tuple[Any, ...],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """The op's dispatch rule under `mode`."""
        if not all(tensor_type in (Tensor, FunctionalTensor) for tensor_type in types):
            return mode.__torch_dispatch__(op, types, tuple(args), kwargs)
        args = self.fill_defaults(args)
        base_by_view_id = {
            id(view): _find_base(f"{self.op_name} writes {name}", view)
            for position, name in self.mutated_arguments.items()
            for view in tree_leaves(args[position])
            if view is not None
        }
        bases, aliased_bases = self._prepare_bases(list(base_by_view_id.values()), mode)
        has_views = any(view_id != id(base) for view_id, base in base_by_view_id.items())
        if not has_views and not aliased_bases:
            return mode.__torch_dispatch__(op, types, args, kwargs)

        base_indices = {id(base): index for index, base in enumerate(bases + aliased_bases)}
        geometry: list[Any] = []

        def describe_view(arg: Any) -> Any:
            if not isinstance(arg, FunctionalTensor):
                return None if arg is None else [describe_view(item) for item in arg]
            base = base_by_view_id[id(arg)]
            view = arg.from_functional()
            byte_offset = _get_byte_offset(view) - _get_byte_offset(base.from_functional())
            geometry.extend((byte_offset, *view.shape, *view.stride()))
            dtype = str(view.dtype).removeprefix("torch.")
            return dict(base=base_indices[id(base)], dtype=dtype, rank=view.dim())

        descriptors = [describe_view(args[position]) for position in self.mutated_arguments]
        inputs = [
            arg for position, arg in enumerate(args) if position not in self.mutated_arguments
        ]
        with mode:
            for base in aliased_bases:
                self.touch(base)  # earlier reads of `base` precede the call
            out = variant(
                bases,
                json.dumps(descriptors),
                geometry,
                *inputs,
                aliased_bases=aliased_bases or None,
            )
            for base in aliased_bases:
                self.touch(base, after=bases[0])  # later reads follow it
        return out

    def _prepare_bases(
        self, candidates: list[FunctionalTensor], mode: FunctionalTensorMode
    ) -> tuple[list[FunctionalTensor], list[FunctionalTensor]]:
        """Split the distinct `candidates` into bases in distinct storages, and the others.

        Bases do not overlap, so at most one in a storage has offset 0. Storage identity would not
        serve: after a functionalized write a base has a new storage, which Inductor later undoes.
        """
        distinct = list({id(base): base for base in candidates}.values())
        bases = [base for base in distinct if base.storage_offset() == 0] or distinct[:1]
        base_ids = {id(base) for base in bases}
        for base in distinct:
            if any(op in _COPY_OPS for op in get_producer_ops(base.from_functional())[:1]):
                # Inductor would remove that copy, and write its source if that is mutated too.
                with mode:
                    base.copy_(self.opaque_clone(base))
        return bases, [base for base in distinct if id(base) not in base_ids]

    def call_with_views(
        self,
        function: Callable[..., Any],
        bases: list[Tensor],
        forms: str,
        geometry: list[int],
        *inputs: Any,
        aliased_bases: list[Tensor] | None = None,
    ) -> Any:
        """Call `function` with the op's arguments, given those of the variant."""
        all_bases = [*bases, *aliased_bases] if aliased_bases else bases
        geometry_values = iter(geometry)
        args = list(inputs)
        descriptors = _parse_descriptors(forms)
        for position, descriptor in zip(self.mutated_arguments, descriptors, strict=True):
            if len(args) < position:  # the dispatcher omits trailing defaults
                args = list(self.fill_defaults(args)[:position])
            args.insert(position, _create_views(descriptor, all_bases, geometry_values))
        return function(*args)


def _get_byte_offset(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize


def _create_views(descriptor: Any, bases: list[Tensor], geometry: Iterator[int]) -> Any:
    if descriptor is None:
        return None
    if isinstance(descriptor, list):
        return [_create_views(item, bases, geometry) for item in descriptor]
    base = bases[descriptor["base"]]
    dtype = getattr(torch, descriptor["dtype"])
    byte_offset = next(geometry)
    shape = list(itertools.islice(geometry, descriptor["rank"]))
    strides = list(itertools.islice(geometry, descriptor["rank"]))
    if base.is_meta or isinstance(base, FakeTensor):  # the argument checks need no address
        return base.new_empty_strided(shape, strides, dtype=dtype)
    return create_view(base, byte_offset, shape, strides, dtype)


def reject_misaddressed_copies(
    mode: ProxyTorchDispatchMode,
    op: OpOverload,
    types: tuple[Any, ...],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """A mutating op's dispatch rule under `mode`, in which Inductor traces the copies it needs.

    It copies an input whose old contents are read after the write. Its copy of an input with a
    storage offset is shifted by that offset, and is then written back over the input.
    """
    mutated = [args[position] for position in get_mutated_arguments(op) if position < len(args)]
    for tensor in tree_leaves(mutated):
        producers = get_producer_ops(tensor, mode)
        is_copy = producers == [torch.ops.aten.as_strided, torch.ops.aten.clone]
        if is_copy and tensor.storage_offset():
            raise RuntimeError(
                "a hotloop op writes a view that was passed to the compiled function, which also"
                " uses the view's earlier contents afterwards, and torch.compile would misaddress"
                f" its copy of them. {_WORKAROUND}"
            )
    return mode.__torch_dispatch__(op, types, tuple(args), kwargs)


def _find_base(subject: str, tensor: FunctionalTensor) -> FunctionalTensor:
    """Return the graph input or op result that `tensor` views. `subject` begins error messages."""
    if tensor.is_base_tensor():
        return tensor
    storage = tensor.elem.untyped_storage()
    aliases = [each for each in get_graph_inputs() if each.elem.untyped_storage() is storage]
    if not all(alias.is_base_tensor() for alias in aliases):
        # The compiler has merged them, at offsets that it neither guards nor keys its cache with.
        raise RuntimeError(
            f"{subject}, whose memory interleaves or overlaps with that of another input of the"
            f" compiled function, and torch.compile would misaddress the write. {_WORKAROUND}"
        )
    base = aliases[0] if aliases else get_view_base(tensor)
    if not isinstance(base, FunctionalTensor) or not base.is_base_tensor():
        raise RuntimeError(
            f"{subject}, a detached or reinterpreted view of a tensor that the compiled function"
            " creates, and torch.compile would misaddress the write. Create it in the final dtype."
        )
    return base
