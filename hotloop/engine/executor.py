"""The boundary between the engine core and the devices that run its steps."""

from collections.abc import Callable
from typing import NamedTuple

from hotloop.engine.model_runner import LaunchedStep, ModelRunner
from hotloop.engine.request import Request
from hotloop.engine.stats import Stats
from hotloop.engine.step import Step, StepOutput, TokenMasks


class WeightUpdate(NamedTuple):
    has_changed: bool  # False if the update was rejected, or interrupted before its first write
    has_failed: bool  # the write raised an exception other than KeyboardInterrupt
    update_kv_scales: Callable[[], None] | None
    keep_kv_cache: bool = False  # running requests keep their keys and values


class Executor:
    """Runs steps in this process. `DistributedExecutor` also forwards each call to other ranks."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    def warm_up(self, check_open: Callable[[], None]) -> None:
        self.runner.warm_up(check_open)

    def launch_step(self, step: Step) -> LaunchedStep:
        return self.runner.launch_step(step)

    def launch_sampler(self, launched: LaunchedStep, masks: TokenMasks) -> None:
        self.runner.launch_sampler(launched, masks)

    def read_output(self, launched: LaunchedStep) -> StepOutput:
        return self.runner.read_output(launched)

    def recover_from_error(self, error: Exception) -> None:
        """Prepare for further steps after one has failed, or raise if that is impossible."""
        self.runner.synchronize()

    def report_finished(self, request: Request, arrival_index: int) -> None:
        """Record the result of a finished request for other ranks."""

    def flush_reports(self, get_stats: Callable[[], Stats]) -> None:
        """Send the recorded results to other ranks, before the engine blocks on its commands."""

    def begin_weight_update(self) -> None:
        """Prepare for the weights to be written. No step is in flight."""

    def end_weight_update(self, update: WeightUpdate) -> None:
        if update.has_changed:
            if (
                not update.keep_kv_cache
            ):  # kept FP8 pages need the scales that they were written with
                # Deferred to the next step, so that a series of partial updates calibrates once.
                self.runner.update_kv_scales = update.update_kv_scales
            self.runner.has_valid_weights = not update.has_failed

    def close(self, error: BaseException | None) -> None:
        self.runner.close()
