"""What the interpreter cannot test: real model sizes, large offsets and PDL overlap."""

import pytest
import torch

from compile_tests.compare import assert_matches
from hotloop import ops
from tests.attention.cases import E4M3, create_case

pytestmark = pytest.mark.gpu

QWEN = dict(heads=(16, 8), head_size=128)
DEEPSEEK = dict(heads=(16, 1), head_size=576, value_size=512)
FP8 = dict(cache_dtypes=(E4M3, E4M3), scale_shape=())
RAGGED = dict(seq_lens=[i * 37 % 500 for i in range(99)] + [5000])
MIXED = dict(seq_lens=(1500, 700, 3000, 260), query_counts=(1100, 1, 1, 260))


@pytest.mark.parametrize(
    "batch", [dict(seq_lens=(9000,)), RAGGED, MIXED], ids=["long", "ragged", "mixed"]
)
@pytest.mark.parametrize("cache", [{}, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("model", [QWEN, DEEPSEEK], ids=["qwen", "deepseek"])
def test_real_sizes(device, model, cache, batch):
    case = create_case(device, **model, **cache, **batch)
    assert_matches(case.call_op(), case.compute_expected().to(case.q.dtype))


@pytest.mark.parametrize("query_counts", [None, (20,)], ids=["decode", "prefill"])
def test_page_offsets_above_32_bits(device, query_counts):
    case = create_case(device, seq_lens=(32,), query_counts=query_counts, **QWEN, **FP8)
    expected = case.compute_expected()
    page_count = len(case.k_cache)
    page_offset = 2**32 // case.k_cache[0].numel()
    pool_shape = page_offset + 2 * page_count, *case.k_cache.shape[1:]
    pool = torch.empty(pool_shape, dtype=E4M3, device=device)
    pool[page_offset : page_offset + page_count] = case.k_cache
    pool[page_offset + page_count :] = case.v_cache
    case.k_cache = pool[:-page_count]
    case.v_cache = pool[page_count:]
    case.block_table[:, :2] += page_offset
    assert_matches(case.call_op(), expected.to(case.q.dtype))


@pytest.mark.parametrize("query_counts", [None, (1, 90, 1)], ids=["decode", "mixed"])
def test_graph_replay_sees_the_previous_kernels_writes(device, query_counts):
    """`write_kv` starts attention early through PDL. Here it writes the attention metadata."""
    case = create_case(device, seq_lens=(640, 640, 640), query_counts=query_counts, **QWEN)
    shorter_lens = case.seq_lens - case.seq_lens.new_tensor([600, 7, 300])
    versions = [
        torch.cat([case.seq_lens, case.block_table.flatten()]),
        torch.cat([shorter_lens, case.block_table.flip(0).flatten()]),
    ]
    metadata = versions[0].clone()
    case.seq_lens = metadata[:3]
    case.block_table = metadata[3:].view_as(case.block_table)
    slots = metadata.new_zeros(1)

    def view_as_row(integers):
        """As fp32 the integers are subnormals, which `write_kv` preserves. UNUSED_PAGE is NaN."""
        return integers.view(torch.float32).view(1, 1, -1)

    def run_step(version):
        ops.write_kv(view_as_row(version), None, view_as_row(metadata), None, slots)
        return case.call_op()

    expected = []
    for version in versions:
        expected.append(run_step(version))
        assert torch.equal(case.seq_lens, version[:3])
        assert_matches(expected[-1], case.compute_expected().to(case.q.dtype))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [run_step(version) for version in versions * 10]
    expected = torch.stack(expected * 10)
    matches = []
    for _ in range(50):
        graph.replay()
        matches.append((torch.stack(outputs) == expected).all())
    assert torch.stack(matches).all()
