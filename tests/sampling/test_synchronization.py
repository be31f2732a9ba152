"""The row kernel's synchronization, with deterministic schedules in Triton's interpreter."""

import functools
import inspect
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl  # noqa: F401 (the interpreter looks for it in a kernel's globals)
from triton.runtime.interpreter import GridExecutor, interpreter_builder

from compile_tests.compare import assert_matches
from compile_tests.kernel_runner import INTERPRETER_GPU, run_kernels
from hotloop.ops import overlap
from tests.sampling.launch_helpers import RowLaunch

pytestmark = [
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="needs Triton's interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy, on arithmetic with infinities
]

OP_NAME = "sample_with_logprobs"


def make_arguments(top_k=900, top_p=0.5):
    """Return logits, temperature, seeds, positions, top_k and top_p for a row of 3 programs."""
    logits = 2 * torch.randn(1, 10_000, generator=torch.Generator().manual_seed(0))
    settings = [torch.tensor([value]) for value in (1.0, 3, 4, top_k, top_p)]
    return logits.bfloat16(), *settings


@functools.cache
def compute_single_program_result(name, **settings):
    args = make_arguments(**settings)
    return run_kernels(name, *args, gpu=replace(INTERPRETER_GPU, sm_count=1))


def run_with_scheduler(launch, schedule_programs):
    """Run the row kernel through `schedule_programs(run_program)` instead of in grid order."""
    function = launch.kernel.rewrite()

    def run_grid(**arguments):
        def run_program(program_id):
            interpreter_builder.set_grid_dim(*launch.grid)
            interpreter_builder.set_grid_idx(program_id, 0, 0)
            function(**arguments)

        schedule_programs(run_program)

    run_grid.__signature__ = inspect.signature(function)
    run_grid.__annotations__ = function.__annotations__
    GridExecutor(run_grid, launch.kernel.arg_names, (1,))(**launch.keywords)
    return launch.outputs


def install_memory_hooks(monkeypatch, before_volatile_load, before_store):
    load = interpreter_builder.create_masked_load
    store = interpreter_builder.create_masked_store

    def load_with_hook(*args):
        is_volatile = args[-1]
        if is_volatile:
            before_volatile_load()
        return load(*args)

    def store_with_hook(*args):
        before_store()
        return store(*args)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", load_with_hook)
    monkeypatch.setattr(interpreter_builder, "create_masked_store", store_with_hook)


class RandomScheduler:
    """Runs each program in a thread, one thread at a time, and switches in a seeded order."""

    def __init__(self, program_count, switch_probability):
        self.generator = random.Random(0)
        self.switch_probability = switch_probability
        self.unfinished = list(range(program_count))
        self.semaphores = [threading.Semaphore(0) for _ in range(program_count)]
        self.current = None

    def resume_random_program(self):
        if self.unfinished:
            self.current = self.generator.choice(self.unfinished)
            self.semaphores[self.current].release()

    def preempt_program(self):
        if self.generator.random() < self.switch_probability:
            semaphore = self.semaphores[self.current]
            self.resume_random_program()
            semaphore.acquire()

    def run_programs(self, run_program):
        def run_thread(program_id):
            self.semaphores[program_id].acquire()
            try:
                run_program(program_id)
            finally:
                self.unfinished.remove(program_id)
                self.resume_random_program()

        with ThreadPoolExecutor(len(self.unfinished)) as pool:
            futures = [pool.submit(run_thread, program_id) for program_id in self.unfinished]
            self.resume_random_program()
        for future in futures:
            future.result()


@pytest.mark.parametrize(
    ("max_poll_count", "switch_probability", "stale_epoch"),
    [(32, 1.0, 1), (1, 0.5, 2), (1, 0.05, 1)],
    ids=["no_timeouts", "frequent_timeouts", "programs_many_scans_apart"],
)
def test_interleaved_programs_match_a_single_program(
    monkeypatch, max_poll_count, switch_probability, stale_epoch
):
    expected = compute_single_program_result(OP_NAME)
    stale_entry = stale_epoch << 32 | 12345
    launch = RowLaunch(
        INTERPRETER_GPU, OP_NAME, make_arguments(), stale_entry, MAX_POLL_COUNT=max_poll_count
    )
    scheduler = RandomScheduler(launch.programs_per_row, switch_probability)
    install_memory_hooks(monkeypatch, scheduler.preempt_program, scheduler.preempt_program)

    def run_programs(run_program):
        def run_and_compare(program_id):
            run_program(program_id)
            # Every program stores the outputs, so the last one could hide another's mismatch.
            assert_matches(launch.outputs, expected, exact=True)

        scheduler.run_programs(run_and_compare)

    run_with_scheduler(launch, run_programs)
    _, private_buffers = launch.get_exchange_buffers()
    assert (private_buffers != stale_entry).any() == (max_poll_count == 1)


def test_program_terminates_when_shared_entries_are_always_overwritten(monkeypatch):
    """Programs in other scans may overwrite a shared entry between any store and the next poll."""
    expected = compute_single_program_result(OP_NAME)
    launch = RowLaunch(INTERPRETER_GPU, OP_NAME, make_arguments(), MAX_POLL_COUNT=1)
    shared_buffers, _ = launch.get_exchange_buffers()
    load_count = 0

    def overwrite_shared_entries():
        nonlocal load_count
        load_count += 1
        assert load_count < 200, "livelock: the program repeats one scan"
        shared_buffers.fill_(1000 << 32 | 12345)

    install_memory_hooks(monkeypatch, overwrite_shared_entries, before_store=lambda: None)
    actual = run_with_scheduler(launch, lambda run_program: run_program(1))
    assert_matches(actual, expected, exact=True)


@pytest.mark.parametrize(
    ("argument_index", "stale_value"),
    [(1, 0.0), (1, float("nan")), (1, 9.0), (2, 3 + 2**32), (3, 5), (4, 1), (5, 0.0)],
    ids=["greedy", "nan_temperature", "temperature", "seed", "position", "top_k", "top_p"],
)
def test_values_loaded_before_the_pdl_wait_are_verified(monkeypatch, argument_index, stale_value):
    """An argument holds `stale_value` until the wait. Rank 1 must not exit on a stale setting."""
    expected = compute_single_program_result("sample", top_k=0, top_p=0.99)
    args = make_arguments(top_k=0, top_p=0.99)
    launch = RowLaunch(INTERPRETER_GPU, "sample", args, PDL=True, MAX_POLL_COUNT=1)
    argument = args[argument_index]
    final_value = argument.item()
    argument.fill_(stale_value)

    def check_store_follows_wait():
        assert argument.item() == final_value, "store before the PDL wait"

    install_memory_hooks(monkeypatch, lambda: None, check_store_follows_wait)
    monkeypatch.setattr(overlap, "gdc_wait", lambda: argument.fill_(final_value))
    monkeypatch.setattr(overlap, "gdc_launch_dependents", lambda: None)
    monkeypatch.setitem(launch.kernel.fn.__globals__, "prefetch", lambda *args: None)
    launch.outputs.fill_(-2)
    actual = run_with_scheduler(launch, lambda run_program: run_program(1))
    assert_matches(actual, expected, exact=True)
