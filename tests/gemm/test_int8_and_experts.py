"""Guarantees of the int8 and expert ops beyond agreement with their references."""

import functools

import pytest
import torch

from compile_tests.compare import assert_matches
from compile_tests.kernel_runner import run_kernels
from hotloop import ops
from hotloop.ops.registry import REGISTRY

NAN = torch.nan
INF = torch.inf


@pytest.fixture(params=["reference", "kernels"])
def run_op(request):
    if request.param == "kernels":
        return run_kernels
    return lambda name, *args: REGISTRY[name].run_reference(*args)


@pytest.fixture
def create_tensor(device):
    return functools.partial(torch.tensor, device=device)


def test_static_quantization_with_an_offset(run_op, create_tensor):
    """`x` is quantized to [5, -1], whose dot product is 6. `int_bias` cancels the offset."""
    x = create_tensor([[1.0, -2.0]])
    weight = create_tensor([[2, 4]], dtype=torch.int8)
    weight_scale = create_tensor([0.25])
    input_scale = create_tensor([0.5])
    input_offset = create_tensor([3.0])
    int_bias = create_tensor([-18], dtype=torch.int32)
    y = run_op("int8_linear", x, weight, weight_scale, None, input_scale, input_offset, int_bias)
    assert y.tolist() == [[-1.5]]


def test_quantization_rounds_half_to_even_and_saturates(run_op, create_tensor):
    x = create_tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 127.5, -128.5, 1e30, -INF]])
    q, _ = run_op("quantize_int8", x, create_tensor([1.0]))
    assert q.tolist() == [[0, 2, 2, 0, -2, 127, -128, 127, -128]]


@pytest.mark.parametrize("rows", [2, 20])
def test_zero_row_gives_zeros_and_nan_stays_in_its_row(run_op, device, rows):
    x, *other_args = REGISTRY["int8_linear"].inputs(device, rows)
    x[0, 3] = NAN
    x[1] = 0
    y = run_op("int8_linear", x, *other_args)
    assert y[0].isnan().all()
    assert not y[1].any()
    assert y[2:].isfinite().all()


@pytest.mark.parametrize("rows", [1, 20])
def test_int8_weight_without_channels_gives_an_empty_output(run_op, device, rows):
    args = REGISTRY["int8_linear"].inputs(device, rows, n=0)
    assert run_op("int8_linear", *args).shape == (rows, 0)


@pytest.mark.parametrize(
    ("name", "variant", "batched_arg_count"),
    [("int8_linear", dict(static=True), 1), ("expert_linear", dict(scheme="dynamic"), 2)],
    ids=["int8_linear", "expert_linear"],
)
def test_int8_rows_are_batch_invariant(device, name, variant, batched_arg_count):
    args = REGISTRY[name].inputs(device, 300, **variant)
    expected = run_kernels(name, *args)
    for rows in 1, 7, 40:
        batched_args = [arg[:rows] for arg in args[:batched_arg_count]]
        actual = run_kernels(name, *batched_args, *args[batched_arg_count:])
        assert torch.equal(actual, expected[:rows])


@pytest.mark.parametrize("rows", [2, 12, 150])
def test_padding_rows_and_unselected_experts_affect_no_output(run_op, device, rows):
    x, ids, weight, *other_args = REGISTRY["expert_linear"].inputs(device, rows)
    ids[ids == 0] = -1
    expected = run_op("expert_linear", x, ids, weight, *other_args)
    weight[0] = NAN
    x[(ids < 0).all(1)] = NAN
    actual = run_op("expert_linear", x, ids, weight, *other_args)
    assert torch.equal(actual, expected)
    assert not actual[ids < 0].any()
    assert actual[ids > 0].any()


def test_routing_breaks_ties_by_id_and_handles_nan(run_op, create_tensor):
    logits = create_tensor([[0.0, 1.0, -0.0, 1.0], [NAN, -INF, 2.0, NAN], [3.0, 2.0, 1.0, 0.0]])
    slots = create_tensor([0, 1, -1])
    weights, ids = run_op("route_experts", logits, 3, slots)
    assert ids.tolist() == [[1, 3, 0], [2, 0, 1], [-1, -1, -1]]
    torch.testing.assert_close(weights[0], logits[0].softmax(0)[[1, 3, 0]])
    assert weights[1].isnan().all()
    assert not weights[2].any()


def test_out_of_range_expert_id_raises_index_error():
    with pytest.raises(IndexError, match="ids must be below 4"):
        ops.expert_linear(torch.ones(1, 8), torch.tensor([[4]]), torch.ones(4, 8, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["float", "dynamic"])
@pytest.mark.parametrize("rows", [1, 8, 64, 1000])
def test_real_expert_sizes_match_the_reference_and_are_deterministic(device, rows, scheme):
    op = REGISTRY["expert_linear"]
    for shape, gated in ((16, 2816, 2048), True), ((16, 2048, 1408), False):
        args = op.inputs(device, rows, top_k=6, shape=shape, gated=gated, scheme=scheme)
        actual = ops.expert_linear(*args)
        assert_matches(actual, op.run_reference(*args))
        assert all(torch.equal(ops.expert_linear(*args), actual) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(5632, 2048), (2048, 2816)])
@pytest.mark.parametrize("rows", [1, 8, 24, 64, 1000])
def test_real_int8_sizes(device, rows, n, k):
    op = REGISTRY["int8_linear"]
    args = op.inputs(device, rows, n=n, k=k)
    assert_matches(ops.int8_linear(*args), op.run_reference(*args))
