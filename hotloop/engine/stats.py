"""The engine's counters."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Counts since the start. `free_pages` includes cached pages that no request references."""

    steps: int
    decode_steps: int
    graph_replays: int
    preemptions: int
    prefix_hit_tokens: int
    free_pages: int
    total_pages: int
    kv_saturated: int = 0
