"""The KV cache requirements of one layer."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CacheSpec:
    """What one layer stores per token on this rank.

    A "full" or "sliding_window" layer stores a key and a value, each [head_count, head_size].
    A "latent" (MLA) layer stores one [1, head_size] vector and has no value cache.
    """

    kind: Literal["full", "sliding_window", "latent"]
    head_count: int
    head_size: int
    window: int | None = None  # tokens that a query attends to; only for "sliding_window"
