"""Sampling, logprobs and logits processors.

The sampler never sorts a row. `chunk_statistics.py` reads the logits once and reduces each chunk of
128 tokens to a maximum and a softmax mass. `row_kernel.py` then processes each row from those
statistics, and reloads only the chunks that can affect the result:

- `top_k_candidates.py` selects and sorts the candidates of a small top-k.
- `rejection_sampling.py` samples under top-p and min-p without computing their thresholds.
- `threshold_search.py` finds the exact threshold of a large top-k, or of top-p where it is needed.
- `logprobs.py` computes logprobs, ranks and entropy.

The last three are built on `row_scan.py`. `sort_keys.py` defines the token order and thresholds,
`weights.py` the fixed-point arithmetic, `noise.py` the RNG, and `workspace.py` the memory layout.
"""

from hotloop.ops.sampling.cutoff import find_cutoff
from hotloop.ops.sampling.fused import Logprobs, sample, sample_with_logprobs, token_logprobs
from hotloop.ops.sampling.linear_logprobs import linear_logprobs
from hotloop.ops.sampling.processors import apply_logit_bias, apply_penalties, apply_token_bitmask
from hotloop.ops.sampling.sparse_processors import apply_sparse_processors, swap_sparse_logits
from hotloop.ops.sampling.stages import apply_temperature, apply_top_k_top_p, gumbel_sample

__all__ = [
    "Logprobs",
    "apply_logit_bias",
    "apply_penalties",
    "apply_sparse_processors",
    "apply_temperature",
    "apply_token_bitmask",
    "apply_top_k_top_p",
    "find_cutoff",
    "gumbel_sample",
    "linear_logprobs",
    "sample",
    "sample_with_logprobs",
    "swap_sparse_logits",
    "token_logprobs",
]
