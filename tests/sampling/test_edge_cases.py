"""Edge cases: extreme values, ties, invalid rows, large offsets and invalid arguments."""

import math

import pytest
import torch
import triton
import triton.language as tl

from hotloop import ops
from hotloop.ops.sampling.noise import (
    compute_inverse_exponential,
    compute_inverse_exponential_reference,
)
from hotloop.sampler import Sampler, SamplingMetadata
from tests.sampling.oracle import Settings, make_setting_tensors

INF = math.inf
NAN = math.nan


def make_sample_args(logits, settings=Settings()):  # noqa: B008
    """Return the arguments of `sample`, with the same `settings` in every row."""
    temperature, *filters = make_setting_tensors([settings] * len(logits))
    seeds = torch.arange(len(logits))
    return logits, temperature, seeds, torch.zeros_like(seeds), *filters


@triton.jit
def _noise_kernel(words, out):
    offsets = tl.arange(0, 8)
    tl.store(out + offsets, compute_inverse_exponential(tl.load(words + offsets).to(tl.uint32)))


def test_noise_is_finite_for_extreme_random_words(device):
    words = torch.tensor(
        [0, 2**32 - 1, 1, 2**16, 2**27 - 9, 2**27, 2**31, 2**32 - 999], device=device
    )
    noise = torch.empty(8, device=device)
    _noise_kernel[(1,)](words, noise)
    torch.testing.assert_close(
        noise, compute_inverse_exponential_reference(words), rtol=1e-5, atol=0
    )
    assert noise.isfinite().all()
    assert noise.min() > math.exp(-60) * noise.max() > 0


def test_masked_tokens_are_never_sampled(run_op):
    assert (
        run_op("sample", *make_sample_args(torch.tensor([[0, -INF, -60]] * 4))).tolist() == [0] * 4
    )


@pytest.mark.parametrize("row_count", [1, 8, 64])
def test_ties_are_broken_by_lowest_id(run_op, row_count):
    logits = torch.tensor([[2.0, 1, 1, 1, 0]] * row_count)
    filtered_logits = run_op("apply_top_k_top_p", logits, torch.full((row_count,), 2), None)
    assert filtered_logits.tolist() == [[2, 1, -INF, -INF, -INF]] * row_count


def test_negative_zero_ties_with_zero(run_op):
    logits = torch.tensor([[-1.0, -0.0, 0.0, -0.0]])
    ids, _, ranks, entropy = run_op(
        "sample_with_logprobs", *make_sample_args(logits, Settings(0.0)), 4
    )
    assert entropy.item() == pytest.approx(torch.special.entr(logits.softmax(1)).sum().item())
    assert (ids.tolist(), ranks.tolist()) == ([[1, 1, 2, 3, 0]], [0])


@pytest.mark.parametrize(
    "settings", [Settings(0.0), Settings(), Settings(1, 5, 0.9), Settings(1, 0, 0.5)]
)
def test_invalid_rows_do_not_affect_other_rows(run_op, settings):
    valid_logits = torch.randn(5, 1025).bfloat16()
    logits = valid_logits.clone()
    logits[1] = -INF
    logits[2, 1024] = NAN
    logits[3, 9] = INF
    outputs = run_op("sample_with_logprobs", *make_sample_args(logits, settings), 2)
    ids, logprobs, ranks, entropy = outputs
    assert (ids[1:4] == -1).all() and (ranks[1:4] == -1).all()
    assert logprobs[1:4].isnan().all() and entropy[1:4].isnan().all()
    valid_outputs = run_op("sample_with_logprobs", *make_sample_args(valid_logits, settings), 2)
    for actual, expected in zip(outputs, valid_outputs, strict=True):
        assert torch.equal(actual[::4], expected[::4])
    assert torch.equal(run_op("sample", *make_sample_args(logits, settings)), ids[:, 0])


def test_filters_do_not_modify_invalid_rows(run_op):
    logits = torch.tensor([[1.0, NAN, 0.0], [1.0, INF, 0.0]])
    filtered_logits = run_op("apply_top_k_top_p", logits, torch.tensor([1, 1]), None)
    torch.testing.assert_close(filtered_logits, logits, equal_nan=True)


@pytest.mark.parametrize("temperature", [1e-4, 1e-40])
def test_tiny_temperatures_do_not_overflow(run_op, temperature):
    logits = torch.tensor([[10, 11, -100]], dtype=torch.float16)
    ids, logprobs, _, entropy = run_op(
        "sample_with_logprobs", *make_sample_args(logits, Settings(temperature))
    )
    assert ids.item() == 1
    assert logprobs.isfinite().all() and entropy.isfinite().all()


def test_extreme_logits_and_an_infinite_temperature(run_op):
    logits = torch.tensor([[-3e38, 3e38, -INF, 2e38] * 32, [-INF, 1, -INF, -INF] * 32])
    _, _, seeds, positions, *_ = make_sample_args(logits)
    ids, logprobs, _, entropy = run_op(
        "sample_with_logprobs", logits, torch.tensor([1, INF]), seeds, positions
    )
    assert (ids % 4).tolist() == [[1], [1]]
    torch.testing.assert_close([-logprobs[:, 0], entropy], [torch.full((2,), math.log(32))] * 2)


@pytest.mark.parametrize(("mode", "expected"), [("raw", -0.6931), ("processed", -0.4700)])
def test_raw_and_processed_normalization(run_op, mode, expected):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    args = logits, torch.tensor([0]), torch.ones(1), None, torch.tensor([0.7]), None, 0, mode
    assert run_op("token_logprobs", *args)[1].item() == pytest.approx(expected, abs=1e-4)


def test_logprobs_of_filtered_and_out_of_range_tokens(run_op):
    logits = torch.tensor([[3.0, 2, 1, -INF]] * 5)
    tokens = torch.tensor([2, 3, -100, 4, 2**32])
    ids, logprobs, ranks, _ = run_op(
        "token_logprobs", logits, tokens, torch.ones(5), torch.full((5,), 2)
    )
    assert ids[:, 0].tolist() == tokens.tolist()
    assert ranks.tolist() == [2, 3, -1, -1, -1]
    torch.testing.assert_close(
        logprobs[:, 0], torch.tensor([-INF, -INF] + [NAN] * 3), equal_nan=True
    )


def test_gumbel_sample_edge_cases(run_op):
    next_float = torch.tensor(1e30).nextafter(torch.tensor(INF)).item()
    probs = torch.tensor([[0, 1e-42, 0], [1e30, next_float, 0], [0, 0, 0], [1, NAN, 0], [0, 0, 7]])
    seeds = torch.arange(5)
    tokens = run_op("gumbel_sample", probs, torch.tensor([1.0, 0, 1, 1, 5]), seeds, seeds)
    assert tokens.tolist() == [1, 1, -1, -1, 2]


@pytest.mark.gpu
def test_row_offsets_past_32_bits():
    logits = torch.zeros(14136, 151936, dtype=torch.bfloat16, device="cuda")
    logits[-1, 151000] = 100
    for filters in ((), (50, 0.9)):
        assert ops.sample(logits, 1.0, 0, 0, *filters)[-1] == 151000


@pytest.mark.gpu
@pytest.mark.parametrize("row_count", [1, 512])
def test_workspace_is_small(row_count):
    logits = torch.randn(row_count, 151936, device="cuda").bfloat16()
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    ops.sample_with_logprobs(logits, 1.0, 0, 0, 50, 0.9, None, 20)
    assert torch.cuda.max_memory_allocated() - allocated_before < logits.nbytes / 4 + 2**20


def test_scalar_settings_broadcast_and_do_not_recompile():
    logits = torch.randn(4, 300)
    compiled = torch.compile(ops.sample, fullgraph=True, backend="aot_eager")
    for step in range(5):
        scalars = 0.5 + step / 8, 2**40 + step, 2 + step, 9 + step, 0.75 + step / 32
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            tokens = compiled(logits, *scalars)
        assert torch.equal(tokens, ops.sample(logits, *(torch.full((4,), x) for x in scalars)))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", None),
        ("logits", [[0.0]]),
        ("logits", torch.zeros(8)),
        ("logits", torch.zeros(2, 0)),
        ("logits", torch.zeros(8, 2).T),
        ("logits", torch.zeros(2, 8).double()),
        ("logits", torch.zeros(2, 2**20 + 1)),
        ("temperature", torch.ones(2, 1)),
        ("seeds", torch.zeros(2).int()),
        ("positions", torch.zeros(3).long()),
        ("top_k", torch.ones(2)),
        ("top_k", 2.5),
        ("top_p", torch.ones(2, device="meta")),
        ("min_p", "0.1"),
        ("num_logprobs", 9),
        ("num_logprobs", -1),
        ("mode", "unknown"),
    ],
)
def test_errors_name_the_argument(name, value, traced):
    args = dict(logits=torch.zeros(2, 8), temperature=1.0, seeds=0, positions=0) | {name: value}
    call = ops.sample_with_logprobs
    if traced:
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=True, backend="eager")
    with pytest.raises((ValueError, TypeError, RuntimeError), match=f"{name} must"):
        call(**args)


def test_sampler_module():
    logits, temperature, seeds, positions, top_k, top_p, _ = make_sample_args(
        torch.randn(3, 50), Settings(1, 9)
    )
    expected = ops.sample_with_logprobs(
        logits, temperature, seeds, positions, top_k, top_p, None, 2
    )
    metadata = SamplingMetadata(temperature, top_k, top_p, seeds, positions)
    without_logprobs = Sampler()(logits, metadata)
    metadata.max_num_logprobs = 2
    with_logprobs = Sampler()(logits, metadata)
    assert without_logprobs.logprobs_tensors is None
    assert torch.equal(without_logprobs.sampled_token_ids, expected.token_ids[:, :1])
    assert torch.equal(with_logprobs.sampled_token_ids, expected.token_ids[:, :1])
    torch.testing.assert_close(tuple(with_logprobs.logprobs_tensors), expected[:3], rtol=0, atol=0)
