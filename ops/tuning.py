"""Opt-in autotuning: time the candidates that launchers pass to `DeviceProperties.choose`."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
import triton.testing
from torch import Tensor
from triton.runtime.errors import OutOfResources

from hotloop.ops.launch import DeviceProperties
from hotloop.ops.plan import Plan, make_meta_tensor

# Inside `enable_autotuning()`: the plan for each op and layout of arguments.
TUNED_PLANS: ContextVar[dict[Hashable, Plan] | None] = ContextVar(
    "hotloop_tuned_plans", default=None
)
# Timing a kernel alone omits its overlap with adjacent kernels, so a near-tie keeps the default.
_MAX_TIME_RATIO = 0.95


@contextlib.contextmanager
def enable_autotuning() -> Iterator[None]:
    """Within this block, CUDA ops called on this thread use the fastest tiles for each layout.

    The first call with a layout does the timing, unless it is being captured. Tuned plans end with
    the block, but the graphs captured within it keep their kernels.
    """
    token = TUNED_PLANS.set({})
    try:
        yield
    finally:
        TUNED_PLANS.reset(token)


@dataclass(frozen=True)
class _TrialProperties(DeviceProperties):
    """The n-th `choose` returns candidate `selections[n]`, and records its number of candidates."""

    selections: dict[int, int]
    candidate_counts: list[int] = field(default_factory=list)

    def choose[T](self, default: T, *alternatives: T) -> T:
        candidates = default, *alternatives
        index = self.selections.get(len(self.candidate_counts), 0)
        self.candidate_counts.append(len(candidates))
        return candidates[index] if index < len(candidates) else default


def find_fastest_plan(
    create_plan: Callable[[DeviceProperties], Plan],
    gpu: DeviceProperties,
    tensors: list[Tensor],
    mutated: list[Tensor],
) -> Plan:
    """Run coordinate descent over the `choose` calls. Trials leave `mutated` unchanged."""
    mutated_ids = {id(tensor) for tensor in mutated}
    trial_tensors = [
        _create_zeros_like(tensor) if id(tensor) in mutated_ids else tensor for tensor in tensors
    ]
    stream = torch.cuda.current_stream().cuda_stream

    def time_plan(plan: Plan) -> float:
        def run_plan() -> None:
            plan.run(trial_tensors, stream)

        return triton.testing.do_bench(run_plan, warmup=0, rep=3, return_mode="median")

    def create_trial(selections: dict[int, int]) -> _TrialProperties:
        return _TrialProperties(gpu.capability, gpu.sm_count, gpu.shared_memory, selections)

    best_trial = create_trial({})
    best_plan = create_plan(best_trial)
    if max(best_trial.candidate_counts, default=1) == 1:
        return best_plan
    best_time = time_plan(best_plan)
    for choice_index, candidate_count in enumerate(best_trial.candidate_counts):
        for candidate_index in range(1, candidate_count):
            trial = create_trial(best_trial.selections | {choice_index: candidate_index})
            with contextlib.suppress(OutOfResources):
                plan = create_plan(trial)
                if (time := time_plan(plan)) < _MAX_TIME_RATIO * best_time:
                    best_trial, best_plan, best_time = trial, plan, time
    return best_plan


def _create_zeros_like(tensor: Tensor) -> Tensor:
    """Return zeros with the layout and alignment of `tensor`."""
    meta = make_meta_tensor(tensor)
    element_count = meta.untyped_storage().nbytes() // meta.itemsize
    storage = torch.zeros(
        element_count, dtype=meta.dtype, device=tensor.device, pin_memory=tensor.is_pinned()
    )
    return storage.as_strided(meta.shape, meta.stride(), meta.storage_offset())
