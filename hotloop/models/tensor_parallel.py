"""Sharding and collectives for tensor parallelism."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hotloop.compat.collectives import all_gather_single, all_reduce, wait_tensor


class TensorParallelGroup:
    """This process's rank in `group`. Without a group, every collective returns its input."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    def get_shard_range(self, count: int) -> range:
        """Return this rank's contiguous shard of `range(count)`. The last shards may be shorter."""
        shard_size = self._get_max_shard_size(count)
        return range(count)[self.rank * shard_size : (self.rank + 1) * shard_size]

    def keep_on_rank_zero(self, x: Tensor) -> Tensor | None:
        """Return `x` on rank 0 and None elsewhere, so that `all_reduce_sum` includes it once."""
        return None if self.rank else x

    def all_reduce_sum(self, x: Tensor) -> Tensor:
        return self._all_reduce(x, "sum")

    def all_reduce_max(self, x: Tensor) -> Tensor:
        return self._all_reduce(x, "max")

    def all_gather_columns(self, x: Tensor, column_count: int) -> Tensor:
        """Concatenate all ranks' shards of a matrix with `column_count` columns."""
        if self.group is None:
            return x
        padding = self._get_max_shard_size(column_count) - x.shape[1]
        padded = torch.nn.functional.pad(x, (0, padding))
        gathered = wait_tensor(all_gather_single(padded, 0, self.group))
        shards = gathered.unflatten(0, (self.size, len(x))).unbind()
        return torch.cat(shards, 1)[:, :column_count]

    def _get_max_shard_size(self, count: int) -> int:
        return (count + self.size - 1) // self.size

    def _all_reduce(self, x: Tensor, reduce_op: str) -> Tensor:
        if self.group is None:
            return x
        return wait_tensor(all_reduce(x, reduce_op, self.group))
