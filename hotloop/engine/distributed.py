"""The process groups of a job, and the messages from rank 0 to the others."""

import logging
import os
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

_logger = logging.getLogger("hotloop")

# A rank may wait for work indefinitely. A dead peer closes its socket, so it needs no timeout.
_IDLE_TIMEOUT = timedelta(days=3650)

Message = tuple[Any, ...]


def check_world_size(tensor_parallel: int, data_parallel: int) -> None:
    """Raise unless the job has `tensor_parallel * data_parallel` processes."""
    if dist.is_initialized():
        world_size = dist.get_world_size()
    else:
        world_size = int(os.getenv("WORLD_SIZE", "1"))
    required_size = tensor_parallel * data_parallel
    if world_size != required_size:
        raise ValueError(
            f"with data_parallel={data_parallel}, tensor_parallel={tensor_parallel} needs"
            f" {required_size} processes, and this job has {world_size}: start it with"
            f" `torchrun --nproc-per-node {required_size}`"
        )


def create_control_group(ranks: list[int] | None = None) -> Any:
    """Return a CPU group of `ranks`, or of all. Every rank of the job must make the call."""
    _initialize_default_group()
    return dist.new_group(ranks, backend="gloo", timeout=_IDLE_TIMEOUT)


def _initialize_default_group() -> None:
    if not dist.is_initialized():
        dist.init_process_group("gloo")


class TensorParallelGroups:
    """Two groups of one replica: `model_group` for tensors, and a CPU group for control messages.

    A replica is `size` consecutive ranks, by default the whole job. `rank` is within the replica.
    """

    def __init__(self, device: torch.device, size: int | None = None) -> None:
        _initialize_default_group()
        world_size = dist.get_world_size()
        size = size or world_size
        self.rank = dist.get_rank() % size
        self._first_rank = dist.get_rank() - self.rank
        self.model_group: Any
        for first_rank in range(0, world_size, size):  # every rank must create every group
            ranks = None if size == world_size else list(range(first_rank, first_rank + size))
            if device.type == "cuda":
                # Without `device_id`, torch may bind the group to the device of LOCAL_RANK.
                model_group = dist.new_group(ranks, backend="nccl", device_id=device)
            else:
                model_group = dist.new_group(ranks, backend="gloo")
            control_group = create_control_group(ranks)
            if first_rank == self._first_rank:
                self.model_group = model_group
                self._control_group = control_group

    def all_reduce_min(self, value: int) -> int:
        tensor = torch.tensor(value, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._control_group)
        return int(tensor)

    def send_messages(self, messages: list[Message]) -> None:
        dist.broadcast_object_list([messages], self._first_rank, self._control_group)

    def receive_messages(self) -> list[Message]:
        received: list[Any] = [None]
        dist.broadcast_object_list(received, self._first_rank, self._control_group)
        return received[0]

    def abort_job(self, reason: str) -> NoReturn:
        """Exit this process. The others may be inside a collective, which nothing else ends."""
        _logger.critical("Rank %d aborts the job: %s", self._first_rank + self.rank, reason)
        os._exit(1)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self.model_group)
            dist.destroy_process_group(self._control_group)
