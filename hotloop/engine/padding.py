"""The shapes that steps are padded to, and which of them have a CUDA graph."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from hotloop.engine.config import EngineConfig

# Padding costs a decode step little, since padding rows read no cache. A step above the last size
# keeps the GPU busy for longer than the host takes to launch it without a graph.
_DECODE_SIZES = 1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 64)
_SMALL_MIXED_SIZES = 16, 32, 64, 128
_MIXED_SIZES = *_SMALL_MIXED_SIZES, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096
_UNCAPTURED_SIZE_INTERVAL = 256


class StepShape(NamedTuple):
    """A step's size after padding."""

    token_count: int
    sequence_count: int
    decode_only: bool


class StepPadding:
    """`captured_shapes` have a graph. `padded_shapes` are all that `pad_step` can round up to.

    On a GPU, steps without a graph are padded too, so that the warm-up compiles every kernel.
    Both lists are sorted largest first, so that later graphs fit in the memory of the first.
    """

    def __init__(self, config: EngineConfig, is_gpu: bool) -> None:
        mode = config.graphs.mode
        capture_sizes = config.graphs.capture_sizes
        self._max_batch_size = config.max_batch_size
        decode_sizes: list[int] = []
        mixed_sizes: list[int] = []
        if mode != "eager":
            decode_sizes = _clamp_sizes(capture_sizes or _DECODE_SIZES, config.max_batch_size)
        if mode in ("piecewise", "full"):
            mixed_sizes = _clamp_sizes(capture_sizes or _MIXED_SIZES, config.max_step_tokens)
        self.captured_shapes = self._create_shapes(decode_sizes, mixed_sizes)
        if mode != "eager" and is_gpu:
            decode_sizes = _extend_sizes(decode_sizes, _DECODE_SIZES, config.max_batch_size)
            mixed_sizes = _extend_sizes(mixed_sizes, _SMALL_MIXED_SIZES, config.max_step_tokens)
        self.padded_shapes = self._create_shapes(decode_sizes, mixed_sizes)
        self._decode_sizes = decode_sizes
        self._mixed_sizes = mixed_sizes

    def pad_step(self, token_count: int, sequence_count: int) -> StepShape:
        decode_only = token_count == sequence_count
        sizes = self._decode_sizes if decode_only else self._mixed_sizes
        index = bisect.bisect_left(sizes, token_count)
        if index == len(sizes):
            return StepShape(token_count, sequence_count, decode_only)
        return self._create_shape(sizes[index], decode_only)

    def _create_shape(self, token_count: int, decode_only: bool) -> StepShape:
        return StepShape(token_count, min(token_count, self._max_batch_size), decode_only)

    def _create_shapes(self, decode_sizes: list[int], mixed_sizes: list[int]) -> list[StepShape]:
        shapes = [self._create_shape(size, decode_only=True) for size in decode_sizes]
        shapes += [self._create_shape(size, decode_only=False) for size in mixed_sizes if size > 1]
        return sorted(shapes, reverse=True)


def _clamp_sizes(sizes: Iterable[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})


def _extend_sizes(sizes: list[int], small_sizes: Iterable[int], limit: int) -> list[int]:
    """Continue `sizes` up to `limit`, through `small_sizes` and then at regular intervals."""
    interval = _UNCAPTURED_SIZE_INTERVAL
    candidates = _clamp_sizes([*small_sizes, *range(interval, limit + interval, interval)], limit)
    return sizes + [size for size in candidates if size > max(sizes, default=0)]
