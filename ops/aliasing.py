"""Inputs that overlap an argument which the same call writes.

An op behaves as if it read all its inputs before its first write. A kernel's programs run in no
order, so such an input is copied first. Plans depend only on layouts, so each call is checked.
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from hotloop.compat.torch_internals import disable_autograd, tree_leaves, tree_map_only
from hotloop.ops.plan import compute_extent

_MAX_KNOWN_ADDRESSES = 256  # above a model's layer count


class OverlapCheck:
    """For calls with the layout of `args`, which write the arguments at `mutated_positions`."""

    def __init__(self, args: Sequence[Any], mutated_positions: Collection[int]) -> None:
        self._mutated_positions = mutated_positions
        # Each tensor's index among the call's tensors, and the bytes that it spans.
        self._read_spans: list[tuple[int, int]] = []
        self._written_spans: list[tuple[int, int]] = []
        tensors = [
            (position, leaf)
            for position, arg in enumerate(args)
            for leaf in tree_leaves(arg)
            if isinstance(leaf, Tensor)
        ]
        for index, (position, tensor) in enumerate(tensors):
            if tensor.numel():
                spans = self._written_spans if position in mutated_positions else self._read_spans
                spans.append((index, compute_extent(tensor) * tensor.itemsize))
        self._disjoint_addresses: set[tuple[int, ...]] = set()

    def find_overlapping_inputs(self, addresses: Sequence[int]) -> list[int]:
        """Return the indices of the inputs whose byte range intersects a mutated tensor's."""
        key = tuple(addresses)
        if key in self._disjoint_addresses:
            return []
        indices = [
            read_index
            for read_index, read_bytes in self._read_spans
            for written_index, written_bytes in self._written_spans
            if -read_bytes < addresses[read_index] - addresses[written_index] < written_bytes
        ]
        if not indices:
            if len(self._disjoint_addresses) >= _MAX_KNOWN_ADDRESSES:
                self._disjoint_addresses.clear()
            self._disjoint_addresses.add(key)
        return indices

    def clone_inputs(self, args: Sequence[Any], inputs: Sequence[Tensor]) -> list[Any]:
        """Return `args` with a clone of each of `inputs`, except where the call writes it."""
        with disable_autograd():
            clones = {id(tensor): tensor.clone() for tensor in inputs}
        return [
            arg
            if position in self._mutated_positions
            else tree_map_only(Tensor, lambda tensor: clones.get(id(tensor), tensor), arg)
            for position, arg in enumerate(args)
        ]
