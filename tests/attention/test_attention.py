"""The references and the kernels of both attention ops, against a float64 oracle."""

import dataclasses

import pytest
import torch

from compile_tests.compare import assert_matches
from compile_tests.kernel_runner import INTERPRETER_GPU, run_kernels
from hotloop import ops
from tests.attention.cases import BF16, E4M3, E5M2, create_case

MIXED = dict(seq_lens=(150, 70, 0, 33, 9, 200), query_counts=(70, 1, 0, 33, 0, 1))
FP8 = dict(cache_dtypes=(E4M3, E4M3), scale_shape=())
LATENT = dict(heads=(16, 1), head_size=576, value_size=512)
VARIANTS = {
    "decode": {},
    "split": dict(seq_lens=(1500,)),
    "many_sequences": dict(seq_lens=(3, 0, 40, 1, 17) * 7 + (300, 2), heads=(2, 1)),
    "long_among_short": dict(
        seq_lens=(2100, *[0, 3] * 130, 3300, 1025), heads=(2, 1), head_size=16
    ),
    "all_long_mixed": dict(
        seq_lens=(2200,) * 10, query_counts=(1,) * 9 + (2,), head_size=16, page_size=64
    ),
    "mixed": MIXED | dict(padding_rows=(2, 3)),
    "padding_rows_in_a_sequence": dict(seq_lens=(5, 0, 0), query_counts=(9, 1, 4)),
    "prompts_in_different_sequence_blocks": dict(
        seq_lens=(5, *[0] * 300, 20, 6), query_counts=(5, *[0] * 300, 7, 1), heads=(2, 1)
    ),
    "no_sequence": dict(seq_lens=(0,), query_counts=(0,), padding_rows=(0, 3)),
    "size_64_group_3_page_1": MIXED | dict(head_size=64, heads=(3, 1), page_size=1),
    "size_128_group_1_page_256": dict(
        seq_lens=(300, 513), query_counts=(130, 1), head_size=128, heads=(1, 1), page_size=256
    ),
    "size_256_fp16": MIXED | dict(head_size=256, heads=(2, 1), dtype=torch.float16),
    "size_80_group_20_page_24": MIXED | dict(head_size=80, heads=(20, 1), page_size=24),
    "fp32": MIXED | dict(dtype=torch.float32),
    "window": MIXED | dict(window=40),
    "window_of_one": MIXED | dict(window=1),
    "window_split": dict(seq_lens=(900, 5), window=333),
    "window_long_prompt": dict(seq_lens=(700,), query_counts=(330,), heads=(1, 1), window=300),
    "negative_scale": dict(seq_lens=(300, 150), query_counts=(20, 1), scale=-4.0),
    "zero_scale": MIXED | dict(scale=0.0),
    "fp8_scale_per_head": MIXED | FP8 | dict(head_size=128, scale_shape=(2,)),
    "fp8_odd_size": MIXED | FP8 | dict(head_size=21),
    "e5m2_values": MIXED | dict(cache_dtypes=(BF16, E5M2), scale_shape=(1,)),
    "latent": LATENT | dict(seq_lens=(150, 0, 40), query_counts=(1, 0, 9)),
    "latent_fp8": LATENT | FP8 | dict(seq_lens=(150, 0, 40), query_counts=(1, 0, 9)),
    "latent_many_heads": dict(heads=(40, 1), head_size=48, value_size=32),
    "latent_all_values": MIXED | dict(heads=(2, 1), value_size=32),
}


def assert_case_matches(run_op, case, **options):
    assert_matches(run_op(*case.get_call(), **options), case.compute_expected().to(case.q.dtype))


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_float64_attention(run_op, device, variant):
    assert_case_matches(run_op, create_case(device, **VARIANTS[variant]))


@pytest.mark.parametrize("variant", ["fp8_scale_per_head", "fp8_odd_size"])
def test_fp8_on_a_gpu_without_e4m3_conversion(device, variant):
    gpu = dataclasses.replace(INTERPRETER_GPU, capability=80)
    assert_case_matches(run_kernels, create_case(device, **VARIANTS[variant]), gpu=gpu)


@pytest.mark.parametrize("query_counts", [None, (60,)], ids=["decode", "prefill"])
def test_fp8_relative_error_is_under_half_a_percent(device, query_counts):
    case = create_case(device, seq_lens=(700,), query_counts=query_counts, head_size=128, **FP8)
    expected = case.compute_expected()
    assert (run_kernels(*case.get_call()) - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("exponent", [-40, 40])
def test_fp8_cache_with_queries_outside_the_fp16_range(device, exponent):
    case = create_case(device, **VARIANTS["fp8_scale_per_head"])
    case.q *= 2.0**exponent
    case.k_scale *= 2.0**-exponent
    assert_case_matches(run_kernels, case)


def test_fp8_cache_with_an_outlier_key_channel(device):
    case = create_case(device, **VARIANTS["fp8_scale_per_head"])
    case.k_scale.fill_(1000 / 448)
    case.k_cache.view(torch.uint8)[..., 5] = 0x7E  # 448 in e4m3
    assert_case_matches(run_kernels, case)


def test_scales_invert_those_of_write_kv(run_op, device):
    k_cache, v_cache = (torch.zeros(1, 16, 1, 32, device=device).to(E4M3) for _ in "kv")
    x = torch.full((1, 1, 32), 6.0, dtype=BF16, device=device)
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    scales = torch.tensor([0.5, 2.0], device=device).unbind()
    ops.write_kv(x, x, k_cache, v_cache, slots, *scales)
    block_table, seq_lens = slots[None], slots + 1
    out = run_op("paged_attention", x, k_cache, v_cache, block_table, seq_lens, None, None, *scales)
    assert torch.equal(out, x)


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=str)
def test_strided_arguments(run_op, device, cache_dtype):
    def make_strided(x):
        return torch.stack([x, x], -1)[..., 1]

    case = create_case(device, **MIXED, cache_dtypes=(cache_dtype, cache_dtype))
    head_first = torch.stack([case.k_cache.transpose(1, 2), case.v_cache.transpose(1, 2)], 1)
    case.k_cache, case.v_cache = head_first.transpose(2, 3).unbind(1)
    case.q = torch.cat([case.q[..., :1], case.q], -1)[..., 1:]
    case.block_table = make_strided(case.block_table.long())
    case.seq_lens = make_strided(case.seq_lens)
    case.query_starts = make_strided(case.query_starts)
    assert_case_matches(run_op, case)


def test_nan_does_not_reach_other_sequences(run_op, device):
    case = create_case(device, **MIXED)
    case.k_cache[case.block_table[5, 3], 0, 0, 0] = torch.nan
    out = run_op(*case.get_call())
    assert out[-1, :2].isnan().all()
    assert_matches(out, case.compute_expected().to(BF16))
