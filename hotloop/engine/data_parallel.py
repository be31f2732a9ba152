"""Data parallelism: each replica runs a share of a call's prompts, and all get every result."""

import hashlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from hotloop.engine.distributed import create_control_group
from hotloop.engine.request import Request
from hotloop.engine.stream import Completion


class _RankResult(NamedTuple):
    digest: bytes  # of the requests of all replicas
    completions: list[Completion]  # empty except on a replica's first rank
    error: str | None


class ReplicaGroup:
    """All ranks of a job, as `replica_count` replicas of consecutive ranks."""

    def __init__(self, replica_count: int) -> None:
        self._group = create_control_group()
        self._replica_count = replica_count
        self._replica_size = dist.get_world_size() // replica_count
        self._replica_index, self._rank_in_replica = divmod(dist.get_rank(), self._replica_size)
        self._lock = threading.Lock()

    def all_reduce_min(self, value: int) -> int:
        return min(self._all_gather(value))

    def run_requests(
        self, requests: list[Request], run_locally: Callable[[list[Request]], list[Completion]]
    ) -> list[Completion]:
        """Run this replica's prompts, and return the completions of all `requests` in order."""
        digest = _compute_digest(requests)
        replica_indices = [request.prompt_index % self._replica_count for request in requests]
        local_requests = [
            request
            for request, replica_index in zip(requests, replica_indices, strict=True)
            if replica_index == self._replica_index
        ]
        with self._lock:
            try:
                completions = run_locally(local_requests)
            except Exception as error:
                self._all_gather(_RankResult(digest, [], repr(error)))  # the others are waiting
                raise
            sent_completions = completions if self._rank_in_replica == 0 else []
            results = self._all_gather(_RankResult(digest, sent_completions, None))
        for rank, result in enumerate(results):
            if result.error is not None:
                raise RuntimeError(f"the call failed on rank {rank}: {result.error}")
            if result.digest != digest:
                raise ValueError(
                    "with data_parallel, every rank must pass the same prompts and n, but rank"
                    f" {rank} passed others than this rank"
                )
        iterators = [iter(result.completions) for result in results[:: self._replica_size]]
        return [next(iterators[replica_index]) for replica_index in replica_indices]

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self._group)

    def _all_gather[T](self, value: T) -> list[T]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values


def _compute_digest(requests: list[Request]) -> bytes:
    digest = hashlib.sha256()
    for request in requests:
        digest.update(f"{request.prompt_index},{request.prompt_length};".encode())
        digest.update(request.tokens)
    return digest.digest()
