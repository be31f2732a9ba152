"""A test that takes `op` runs for every registered op, and with `sample` for each sample."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from hotloop.ops.registry import REGISTRY


def pytest_generate_tests(metafunc):
    if "sample" in metafunc.fixturenames:
        cases = {f"{op.name}-{s}": (op, s) for op in REGISTRY.values() for s in op.samples}
        metafunc.parametrize(("op", "sample"), cases.values(), ids=cases)
    elif "op" in metafunc.fixturenames:
        metafunc.parametrize("op", REGISTRY.values(), ids=REGISTRY)


@pytest.fixture
def fresh_compiler():
    """Forget earlier graphs. The disk caches are off, as they do not notice an edited fake."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    torch.compiler.reset()


@pytest.fixture(scope="module")
def run_in_subprocess():
    """Call a function in the test module's own new process, where Triton's interpreter is off."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()
