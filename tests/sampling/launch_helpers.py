"""Run an op's launches one by one, so that a test controls the workspace and the row kernel."""

import torch

from hotloop.ops.registry import REGISTRY
from hotloop.ops.sampling.workspace import (
    MAX_PROGRAMS_PER_ROW,
    SHARED_BUFFER_COUNT,
    STATISTIC_COUNT,
)


class RowLaunch:
    """The row kernel's launch for one op call, after the chunk statistics kernel has run.

    The workspace starts with `stale_entry` in every int64, as an earlier call could leave it.
    """

    def __init__(self, gpu, name, args, stale_entry=0, **overrides):
        op = REGISTRY[name]
        args = op.fill_defaults(args)
        self.outputs = op.fake(*args)
        statistics_launch, row_launch = op.launch(gpu, self.outputs, *args)
        self.kernel = row_launch.kernel
        self.grid = row_launch.grid
        self.keywords = row_launch.get_keywords(gpu) | overrides
        self.programs_per_row = self.keywords["programs_per_row"]
        self.keywords["workspace"].view(torch.int64).fill_(stale_entry)
        statistics_launch.kernel[statistics_launch.grid](**statistics_launch.get_keywords(gpu))

    def get_exchange_buffers(self):
        """Return int64 views [rows, buffers, entries] of the shared and the private buffers."""
        chunk_count = self.keywords["chunk_count"]
        entry_count = chunk_count + 2 * MAX_PROGRAMS_PER_ROW.value
        shared_count = SHARED_BUFFER_COUNT.value
        buffer_count = shared_count + self.programs_per_row
        statistics_size = STATISTIC_COUNT.value * chunk_count
        entries = self.keywords["workspace"][:, statistics_size:].view(torch.int64)
        buffers = entries[:, : buffer_count * entry_count].unflatten(1, (-1, entry_count))
        return buffers[:, :shared_count], buffers[:, shared_count:]

    def run_kernel(self):
        self.kernel[self.grid](**self.keywords)
        return self.outputs
