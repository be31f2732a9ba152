"""The Inductor pass that runs the fusions, and the options that install it."""

import contextlib
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.fx import Graph

from hotloop.compat.inductor_internals import (
    CUSTOM_PASS_OPTION,
    CustomGraphPass,
    get_inductor_counters,
)
from hotloop.fake_impls import layers as layer_fakes
from hotloop.ops.gemm.heuristics import FEW_ROWS
from hotloop.passes.aten_patterns import AtenPatternMatcher
from hotloop.passes.linear import fuse_linears
from hotloop.passes.op_patterns import OpPatternMatcher
from hotloop.passes.rotary import fuse_rope_writes

# Inductor may pad a GEMM's operands, which separates it from the adjacent layers in the graph.
NO_SHAPE_PADDING: dict[str, Any] = {"shape_padding": False}
_COUNTER_PREFIX = "hotloop_fused_"


@dataclass(frozen=True)
class FusionPass(CustomGraphPass):
    static_weights: bool = False
    plain_torch: bool = False
    user_passes: Sequence[Callable[[Graph], None]] = ()  # set for the same option; they run first

    def __call__(self, graph: Graph) -> None:
        for user_pass in self.user_passes:
            user_pass(graph)
        matcher = AtenPatternMatcher() if self.plain_torch else OpPatternMatcher()
        fused_counts = fuse_rope_writes(graph) + fuse_linears(graph, matcher, self.static_weights)
        for name, count in fused_counts.items():
            get_inductor_counters()[_COUNTER_PREFIX + name] += count

    def uuid(self) -> str | None:
        """Return Inductor's cache key for this pass, or None to bypass the cache."""
        user_keys = [
            user_pass.uuid() if isinstance(user_pass, CustomGraphPass) else None
            for user_pass in self.user_passes
        ]
        if None in user_keys:
            return None
        return repr((_hash_sources(), FEW_ROWS, self.static_weights, self.plain_torch, user_keys))


@functools.cache
def _hash_sources() -> str:
    """The pass does not run on a cache hit, so its key must change with its source."""
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(layer_fakes.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def options(
    fuse: bool = True, static_weights: bool = False, plain_torch: bool = False
) -> dict[str, Any]:
    """Return Inductor options for `torch.compile(..., options=...)`. No global setting changes.

    `static_weights` guarantees that no kernel launched just before a call of the compiled function
    writes its weights, so that even the first projection may load them before its PDL wait.
    With `plain_torch`, layers written in plain PyTorch are fused as well as hotloop's ops.
    """
    if not fuse:
        return {}
    pass_option = {CUSTOM_PASS_OPTION: FusionPass(static_weights, plain_torch)}
    return pass_option | NO_SHAPE_PADDING if plain_torch else pass_option


@contextlib.contextmanager
def report() -> Iterator[Counter[str]]:
    """Count the layers fused in the graphs compiled in the block. The counter is filled on exit."""
    initial_counters = get_inductor_counters().copy()
    fused_counts: Counter[str] = Counter()
    try:
        yield fused_counts
    finally:
        for name, count in (get_inductor_counters() - initial_counters).items():
            if name.startswith(_COUNTER_PREFIX):
                fused_counts[name.removeprefix(_COUNTER_PREFIX)] = count
