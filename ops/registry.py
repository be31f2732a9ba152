"""The one user of `torch.library`: turns a fake, a reference and a launcher into an op."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from hotloop.compat.torch_internals import (
    FunctionalTensorMode,
    OpOverload,
    ProxyTorchDispatchMode,
    disable_autocast,
    disable_autograd,
    get_mutated_arguments,
    tree_leaves,
)
from hotloop.ops import view_mutation
from hotloop.ops.launch import LaunchCommand
from hotloop.ops.launch_cache import LaunchCache

_OPTIONAL_TENSOR_LIST = Sequence[Tensor] | None
_OP_LIBRARY = torch.library.Library("hotloop", "DEF")
_REFERENCE_LIBRARY = torch.library.Library("hotloop_reference", "DEF")
_VIEW_LIBRARY = torch.library.Library("hotloop_views", "DEF")


@dataclass(frozen=True)
class Op:
    """Everything known about one op. The generic tests and `hotloop bench` read this."""

    fake: Callable[..., Any]
    # Plain PyTorch with the fake's parameters, all passed by position. It returns new tensors.
    reference: Callable[..., Any]
    # `launch(gpu, out, *arguments)`, where `out` is what the fake returned. See `launch.py`.
    launch: Callable[..., Iterable[LaunchCommand]]
    # `inputs(device, rows, **variant)` creates random arguments; `rows` is the batch dimension.
    inputs: Callable[..., tuple[Any, ...]]
    # Keywords for `inputs`: small test cases, of which the first is typical, and real shapes.
    samples: Mapping[str, Mapping[str, Any]]
    benchmarks: Mapping[str, Mapping[str, Any]]
    mutates: Sequence[str] = ()
    # Whether the kernel's result equals the reference's bit for bit.
    exact: bool = False
    # The minimum bytes that a call moves, from its arguments. None: every tensor, once.
    traffic: Callable[..., int] | None = None

    @property
    def name(self) -> str:
        return self.fake.__name__

    @property
    def overload(self) -> OpOverload:
        return getattr(torch.ops.hotloop, self.name).default

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.fake).parameters

    @functools.cached_property
    def _defaults(self) -> tuple[Any, ...]:
        return tuple(parameter.default for parameter in self.parameters.values())

    def fill_defaults(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Append the trailing defaults, which the dispatcher omits."""
        return (*args, *self._defaults[len(args) :])

    def run_fake(self, *args: Any) -> Any:
        """Check the arguments and allocate the outputs.

        The dispatcher rejects every wrong type but None, which it accepts for any tensor.
        """
        for (name, parameter), arg in zip(self.parameters.items(), args, strict=False):
            if arg is None and parameter.annotation is Tensor:
                raise TypeError(f"{name} must be a Tensor, got None")
            if isinstance(arg, list | tuple) and any(item is None for item in arg):
                raise TypeError(f"{name} must contain only Tensors, got None")
        return self.fake(*args)

    def run_reference(self, *args: Any) -> Any:
        """Check the arguments and run the reference, on whatever device they are."""
        args = self.fill_defaults(args)
        self.run_fake(*args)
        return self.run_unchecked_reference(args)

    def run_unchecked_reference(self, args: Sequence[Any]) -> Any:
        with disable_autograd(), disable_autocast():
            out = self.reference(*args)
            if isinstance(out, tuple):
                return tuple(map(Tensor.contiguous, out))
            return out if out is None else out.contiguous()

    def raise_unsupported_device(self, *args: Any) -> NoReturn:
        """The kernel for calls with no tensor at all, and for devices other than CPU and CUDA."""
        self.run_fake(*args)
        devices = {str(leaf.device) for leaf in tree_leaves(args) if isinstance(leaf, Tensor)}
        raise ValueError(f"{self.name} needs tensors on cpu or cuda, got {sorted(devices)}")


REGISTRY: dict[str, Op] = {}


def _infer_schema(op: Op) -> str:
    """`infer_schema` of the fake. It rejects optional tensor lists, so those pass as lists."""
    optional_lists = [
        name
        for name, parameter in op.parameters.items()
        if parameter.annotation == _OPTIONAL_TENSOR_LIST
    ]
    parameters = [
        parameter.replace(annotation=Sequence[Tensor]) if name in optional_lists else parameter
        for name, parameter in op.parameters.items()
    ]
    prototype: Any = functools.wraps(op.fake)(lambda: None)
    prototype.__signature__ = inspect.signature(op.fake).replace(parameters=parameters)
    schema = torch.library.infer_schema(prototype, mutates_args=op.mutates, op_name=op.name)
    for name in optional_lists:
        schema = re.sub(rf"\[\] {name}\b", f"[]? {name}", schema)
    return schema


def _declare_op(
    library: torch.library.Library,
    schema: str,
    fake: Callable[..., Any],
    kernels: Mapping[str, Callable[..., Any]],
) -> OpOverload:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    for dispatch_key, kernel in {**kernels, "Autograd": torch.library.fallthrough_kernel}.items():
        library.impl(name, kernel, dispatch_key)
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    overload = getattr(getattr(torch.ops, library.ns), name).default
    if get_mutated_arguments(overload):
        rule = view_mutation.reject_misaddressed_copies
        torch.library.register_torch_dispatch(overload, ProxyTorchDispatchMode, rule, lib=library)
    return overload


def _declare_view_helper(schema: str, body: Callable[..., Any]) -> OpOverload:
    return _declare_op(_VIEW_LIBRARY, schema, body, dict(CPU=body, CUDA=body))


_touch = _declare_view_helper(
    "touch(Tensor(a!) tensor, Tensor? after=None) -> ()", lambda tensor, after=None: None
)
_opaque_clone = _declare_view_helper(
    "copy(Tensor tensor) -> Tensor", lambda tensor: tensor.detach().clone()
)


def _register_op(
    library: torch.library.Library, op: Op, **kernels: Callable[..., Any]
) -> OpOverload:
    """Define `op` and, if it mutates, its base-tensor variant (see `view_mutation.py`)."""
    schema = _infer_schema(op)
    all_kernels = kernels | {"CompositeExplicitAutograd": op.raise_unsupported_device}
    overload = _declare_op(library, schema, op.run_fake, all_kernels)
    if not op.mutates:
        return overload
    adapter = view_mutation.ViewMutationAdapter(
        op_name=op.name,
        mutated_arguments=get_mutated_arguments(overload),
        fill_defaults=op.fill_defaults,
        touch=_touch,
        opaque_clone=_opaque_clone,
    )
    parameters, results = schema.partition("(")[2].split(") -> ")
    variant_parameters = [
        view_mutation.LEADING_PARAMETERS,
        *(parameter for parameter in parameters.split(", ") if "!" not in parameter),
        "*",
        view_mutation.KEYWORD_PARAMETERS,
    ]
    variant = _declare_op(
        _VIEW_LIBRARY,
        f"{library.ns}_{op.name}({', '.join(variant_parameters)}) -> {results}",
        functools.partial(adapter.call_with_views, op.run_fake),
        {
            key: functools.partial(adapter.call_with_views, kernel)
            for key, kernel in kernels.items()
        },
    )
    rule = functools.partial(adapter.functionalize_call, variant)
    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule, lib=library)
    return overload


def define[**P, R](fake: Callable[P, R], **parts: Any) -> Callable[P, R]:
    """Register `torch.ops.hotloop.<fake's name>` and return a wrapper typed like the fake.

    `parts` are the other fields of `Op`.
    """
    op = REGISTRY[fake.__name__] = Op(fake, **parts)
    cache = LaunchCache(
        fake=op.run_fake,
        reference=op.run_unchecked_reference,
        launch=op.launch,
        fill_defaults=op.fill_defaults,
        mutated_positions=[i for i, name in enumerate(op.parameters) if name in op.mutates],
    )
    overload = _register_op(_OP_LIBRARY, op, CPU=cache.run_cpu, CUDA=cache.run_cuda)
    call_op = cache.call_op

    @functools.wraps(fake)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling() or kwargs:
            return overload(*args, **kwargs)
        return call_op(overload, args)

    # Dynamo counts recompilations per code object, so each op gets its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=op.name)  # type: ignore[attr-defined]
    return wrapper


def define_reference(name: str) -> OpOverload:
    """Register a copy of op `name` that runs the reference on every device, compiled or not."""
    op = REGISTRY[name]
    return _register_op(_REFERENCE_LIBRARY, op, CPU=op.run_reference, CUDA=op.run_reference)
