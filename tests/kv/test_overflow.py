"""In a 16- or 32-bit cache, every op that writes keeps an overflow non-finite."""

from math import inf, nan

import pytest
import torch

from compile_tests.compare import assert_matches
from compile_tests.op_arguments import name_arguments
from hotloop.ops.registry import REGISTRY


def create_arguments(name, device, **options):
    """Return the op's arguments for one fp16 token in slot 0, by parameter name."""
    op = REGISTRY[name]
    arguments = name_arguments(op, op.inputs(device, rows=1, dtype=torch.float16, **options))
    arguments["slots"].zero_()
    return arguments


@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_write_kv_stores_what_a_cast_gives(run_op, device, cache_dtype):
    k = torch.tensor([[65519, 65520, -1e5, 3.4e38, inf, -inf, nan]], device=device)
    cache = torch.zeros(1, 1, 7, dtype=cache_dtype, device=device)
    slots = torch.tensor([0], device=device)
    saturated = torch.tensor(0, device=device)
    run_op("write_kv", k, None, cache, None, slots, None, None, None, saturated)
    assert_matches(cache[0], k.to(cache_dtype), exact=True)
    assert saturated == 0


def test_rope_write_kv_stores_infinities(run_op, device):
    arguments = create_arguments(
        "rope_write_kv", device, qk_norm=False, stored=torch.float16, scales=None
    )
    arguments["cos_sin"].fill_(0.5**0.5)
    arguments["k"].fill_(6e4)  # the second half rotates to 84,853
    arguments["v"].fill_(-inf)
    run_op("rope_write_kv", *arguments.values())
    assert (arguments["k_cache"][0, 0, :, 16:] == inf).all()
    assert (arguments["v_cache"][0, 0] == -inf).all()


def test_mla_write_kv_stores_infinities(run_op, device):
    arguments = create_arguments("mla_write_kv", device)
    arguments["cos_sin"].fill_(0.5**0.5)
    arguments["kv"].fill_(6e4)  # the odd rotary columns rotate to 84,853
    arguments["norm_weight"] = torch.full((32,), 1e5, device=device)
    run_op("mla_write_kv", *arguments.values())
    stored = arguments["cache"][0, 0, 0]
    assert (stored[:32] == inf).all()
    assert (stored[33::2] == inf).all()
