"""On a busy GPU, the programs of a row time out waiting for each other. No bit may change."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer, smid

from compile_tests.compare import assert_matches
from hotloop import ops

pytestmark = pytest.mark.gpu

FREE_SM_COUNTS = [1, 2, 3, 5, 11]


@triton.jit(do_not_specialize=["free_sm_count"])
def _occupy_sm_kernel(free_sm_count, DURATION_NS: tl.constexpr):
    if smid() >= free_sm_count:
        now = globaltimer()
        deadline = now + DURATION_NS
        while now < deadline:
            now = globaltimer()


@contextlib.contextmanager
def occupy_sms(free_sm_count):
    """For 50 ms, fill the thread slots of all but `free_sm_count` SMs from another stream."""
    properties = torch.cuda.get_device_properties(0)
    programs_per_sm = properties.max_threads_per_multi_processor // 512
    grid = (properties.multi_processor_count * programs_per_sm,)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        _occupy_sm_kernel[grid](free_sm_count, DURATION_NS=50_000_000, num_warps=16)
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def make_arguments():
    """Arguments of `sample_with_logprobs` for which every row takes many scans."""
    logits = (2 * torch.randn(4, 151936, device="cuda")).bfloat16()
    temperature = torch.ones(4, device="cuda")
    seeds = torch.arange(4, device="cuda")
    top_k = torch.tensor([999, 0, 20_000, 0], device="cuda")
    top_p = torch.tensor([0.8, 0.9, 0.5, 0.1], device="cuda")
    return logits, temperature, seeds, seeds, top_k, top_p, None, 5


def test_contention_from_another_stream_changes_no_bit():
    args = make_arguments()
    expected = ops.sample_with_logprobs(*args)
    for free_sm_count in FREE_SM_COUNTS:
        with occupy_sms(free_sm_count):
            results = [ops.sample_with_logprobs(*args) for _ in range(10)]
        for actual in results:
            assert_matches(actual, expected, exact=True)


def test_poll_limit_of_one_changes_no_bit(device):
    # Imported here, so that the test above depends on the public API alone.
    from hotloop.ops.launch import get_device_properties
    from tests.sampling.launch_helpers import RowLaunch

    args = make_arguments()
    expected = tuple(ops.sample_with_logprobs(*args))
    gpu = get_device_properties(device)
    timeout_count = 0
    for free_sm_count in [gpu.sm_count, *FREE_SM_COUNTS]:
        with occupy_sms(free_sm_count):
            launches = []
            for _ in range(10):
                launches.append(RowLaunch(gpu, "sample_with_logprobs", args, MAX_POLL_COUNT=1))
                launches[-1].run_kernel()
        for launch in launches:
            assert_matches(launch.outputs, expected, exact=True)
            _, private_buffers = launch.get_exchange_buffers()
            timeout_count += private_buffers.any(2).sum().item()
    assert timeout_count > 0
