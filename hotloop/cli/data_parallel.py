"""`--data-parallel`: rank 0 reads and writes, and broadcasts the arguments of each `generate`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from hotloop.cli.output_file import SampleKey
from hotloop.cli.submission import (
    Results,
    Submission,
    create_error_results,
    create_requests,
    encode_record,
)
from hotloop.engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hotloop import LLM, Completion

# Replicas idle at the end of a call, which favors large calls, but an interruption loses one call.
REQUESTS_PER_REPLICA = 1024

_Batch = list[tuple[str | list[int], SamplingParams]]


def complete_on_replicas(
    llm: "LLM",
    submissions: Iterable[Submission],
    use_chat: bool,
    replica_count: int,
    on_idle: Callable[[], None],
) -> Results:
    """On rank 0, yield each sample's key and completion. The other ranks call `serve_batches`.

    `on_idle` is called before each wait for a batch.
    """
    channel = _BatchChannel()
    batch: _Batch = []
    keys: list[SampleKey] = []

    def flush_batch() -> Results:
        on_idle()
        yield from zip(keys, _generate_batch(llm, channel.broadcast_batch(batch)), strict=True)
        batch.clear()
        keys.clear()

    for submission in submissions:
        try:
            prompt = encode_record(llm, submission.record, use_chat)
            create_requests(llm, prompt, submission.params)  # `generate` would reject all records
        except (TypeError, ValueError) as error:
            yield from create_error_results(submission, error)
            continue
        batch.append((prompt, submission.params))
        keys.extend(submission.keys)
        # A replica takes whole prompts, so each needs at least one.
        if len(keys) >= replica_count * REQUESTS_PER_REPLICA and len(batch) % replica_count == 0:
            yield from flush_batch()
    if batch:
        yield from flush_batch()
    channel.broadcast_batch([])


def serve_batches(llm: "LLM") -> None:
    """Make rank 0's `generate` calls, until it broadcasts an empty batch."""
    channel = _BatchChannel()
    while batch := channel.broadcast_batch([]):
        _generate_batch(llm, batch)


class _BatchChannel:
    """A process group of all ranks. The imports are local, so the command starts without torch."""

    def __init__(self) -> None:
        from hotloop.engine.distributed import create_control_group

        self._group = create_control_group()

    def broadcast_batch(self, batch: _Batch) -> _Batch:
        """Return rank 0's `batch` on every rank."""
        import torch.distributed as dist

        objects = [batch]
        dist.broadcast_object_list(objects, 0, self._group)
        return objects[0]


def _generate_batch(llm: "LLM", batch: _Batch) -> list["Completion"]:
    prompts = [prompt for prompt, _ in batch]
    return llm.generate(prompts, [params for _, params in batch], use_tqdm=False)
