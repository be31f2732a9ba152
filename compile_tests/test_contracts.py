"""What PyTorch assumes of a custom op, and what callers may assume of ours."""

import re
from types import NoneType
from typing import get_args

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compile_tests.compare import assert_matches, view_bits
from compile_tests.op_arguments import (
    clone_arguments,
    create_arguments,
    enable_requires_grad,
    get_mutated_arguments,
    get_tensors,
    get_typical_sample,
    name_arguments,
)
from hotloop import ops


def is_fp8(tensor):
    return tensor.is_floating_point() and tensor.itemsize == 1


@pytest.fixture
def allclose_for_fp8(monkeypatch):
    """opcheck looks for mutations with `allclose`, which has no float8 kernel."""
    allclose = torch.allclose

    def compare(a, b, **options):
        return torch.equal(view_bits(a), view_bits(b)) if is_fp8(a) else allclose(a, b, **options)

    monkeypatch.setattr(torch, "allclose", compare)


@pytest.mark.usefixtures("allclose_for_fp8")
def test_opcheck_schema_and_fake(op, sample, device):
    args = create_arguments(op, device, sample)
    # opcheck cannot copy an empty tensor that is a strided view.
    args = tree_map_only(Tensor, lambda t: t if t.numel() else t.new_empty(t.shape), args)
    torch.library.opcheck(op.overload, args, test_utils=("test_schema", "test_faketensor"))


def test_opcheck_aot_dispatch(op, device):
    """This part traces, so it takes only the typical sample and the first with FP8."""
    fp8 = (s for s in op.samples if any(map(is_fp8, get_tensors(create_arguments(op, device, s)))))
    for sample in {get_typical_sample(op), next(fp8, get_typical_sample(op))}:
        args = create_arguments(op, device, sample)
        torch.library.opcheck(op.overload, args, test_utils="test_aot_dispatch_dynamic")


def test_opcheck_autograd_and_no_output_requires_grad(op, device):
    args = enable_requires_grad(create_arguments(op, device))
    torch.library.opcheck(op.overload, args, test_utils="test_autograd_registration")
    assert not any(out.requires_grad for out in get_tensors(op.overload(*args)))
    assert all(written.grad_fn is None for written in get_tensors(get_mutated_arguments(op, args)))


def test_autocast_changes_nothing(op, sample, device):
    args = create_arguments(op, device, sample)
    expected = op.overload(*clone_arguments(args))
    with torch.autocast(device.type, torch.bfloat16):
        actual = op.overload(*args)
    assert_matches(actual, expected, exact=True)


def collect_errors(op, device, corrupt):
    """Corrupt each tensor argument in turn, in the first sample that has it. Yield the errors."""
    seen = set()
    for sample in op.samples:
        args = name_arguments(op, create_arguments(op, device, sample))
        for name in [name for name in args if name not in seen and get_tensors(args[name])]:
            seen.add(name)
            corrupted = args | {name: tree_map_only(Tensor, corrupt, args[name])}
            try:
                op.overload(*corrupted.values())
            except (TypeError, ValueError) as error:
                yield name, str(error)
            else:
                yield name, None


def mentions_name(name, message):
    return message is not None and re.search(rf"\b{name}\b", message)


def create_complex_like(tensor):
    return torch.empty_like(tensor, dtype=torch.complex64)


def test_wrong_dtype_is_named(op, device):
    errors = collect_errors(op, device, create_complex_like)
    assert not {name: message for name, message in errors if not mentions_name(name, message)}


@pytest.mark.parametrize("value", [None, "text", [None], {}], ids=repr)
@pytest.mark.parametrize("namespace", [ops, torch.ops.hotloop], ids=["wrapper", "torch.ops"])
def test_wrong_type_is_named(op, device, namespace, value):
    function, args = getattr(namespace, op.name), name_arguments(op, create_arguments(op, device))
    function(*args.values())  # a cached layout must not hide the error
    for name, parameter in op.parameters.items():
        accepted_types = {parameter.annotation, *get_args(parameter.annotation)}
        if bool in accepted_types or {NoneType, str} & accepted_types & {type(value)}:
            continue  # torch converts None to False
        with pytest.raises((TypeError, RuntimeError), match=rf"\b{name}\b"):
            function(*(args | {name: value}).values())


def test_wrong_device_is_named(op, device):
    """When the argument that sets the device is moved, the error asks another to follow it."""
    if len(get_tensors(create_arguments(op, device))) == 1:
        pytest.skip("the op has one tensor argument, which sets the device")
    for name, message in collect_errors(op, device, lambda tensor: tensor.to("meta")):
        assert mentions_name(name, message) or mentions_name("must be on meta", message), (
            name,
            message,
        )


@pytest.mark.usefixtures("fresh_compiler")
def test_wrong_dtype_is_named_while_tracing(op, device):
    args = name_arguments(op, create_arguments(op, device))
    name = next(name for name in args if get_tensors(args[name]))
    args[name] = tree_map_only(Tensor, create_complex_like, args[name])
    compiled = torch.compile(lambda *args: op.overload(*args), fullgraph=True, backend="eager")
    with pytest.raises(Exception, match=rf"Error\(.{name}\b"):
        compiled(*args.values())
