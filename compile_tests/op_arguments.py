"""The calls that the generic tests make, from each op's own `inputs` and `samples`."""

import inspect

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hotloop import ops
from hotloop.ops.registry import REGISTRY


def get_typical_sample(op):
    return next(iter(op.samples))


def create_arguments(op, device, sample=None, seed=0, **changes):
    """All of the op's arguments for a sample, by default the typical one."""
    torch.manual_seed(seed)
    return op.fill_defaults(
        op.inputs(device, **{**op.samples[sample or get_typical_sample(op)], **changes})
    )


def name_arguments(op, args):
    return dict(zip(inspect.signature(op.fake).parameters, args, strict=True))


def get_mutated_arguments(op, args):
    return [name_arguments(op, args)[name] for name in op.mutates]


def get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def view_storage_bytes(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def clone_arguments(args):
    """Copy arguments with their strides, offsets, pinning and shared storages."""
    copies = {}

    def copy(tensor):
        storage = tensor.untyped_storage()
        if storage not in copies:
            raw_bytes = view_storage_bytes(tensor)
            copies[storage] = (
                raw_bytes.clone().pin_memory() if tensor.is_pinned() else raw_bytes.clone()
            )
        view_arguments = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(copies[storage].untyped_storage(), *view_arguments)

    return tree_map_only(Tensor, copy, args)


def enable_requires_grad(args):
    return tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), args)


def compute_eager_results(op, args):
    """The outputs and mutated arguments of an eager call on a copy of `args`."""
    args = clone_arguments(args)
    return get_tensors((op.overload(*args), get_mutated_arguments(op, args)))


def find_batch_dimensions(op, device):
    """For each tensor argument, the dimensions whose size depends on the number of rows."""
    few, many = (get_tensors(create_arguments(op, device, rows=rows)) for rows in (2, 37))
    return [
        [dim for dim in range(a.dim()) if a.shape[dim] != b.shape[dim]]
        for a, b in zip(few, many, strict=True)
    ]


class OpModule(torch.nn.Module):
    """A user's module: takes the tensors among `args`, and calls the op's public function."""

    def __init__(self, name, args):
        super().__init__()
        self.function = getattr(ops, name)
        self.template = tree_map_only(Tensor, lambda _: ..., REGISTRY[name].fill_defaults(args))

    def forward(self, *inputs):
        remaining = iter(inputs)

        def fill(arg):
            if isinstance(arg, list):
                return [fill(item) for item in arg]
            return next(remaining) if arg is ... else arg

        out = self.function(*[fill(arg) for arg in self.template])
        return tuple(out) if isinstance(out, tuple) else (out,)
