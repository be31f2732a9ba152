"""The contract of `find_cutoff`. docs/sampling.md defines the token order and the filters."""

import torch
from torch import Tensor

from hotloop.fake_impls.sampling import check_rows


def find_cutoff(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the int64 id and the fp32 logit of the last token that `sample` keeps, each [B]."""
    check_rows("logits", logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    row_count = logits.shape[0]
    return (
        logits.new_empty(row_count, dtype=torch.int64),
        logits.new_empty(row_count, dtype=torch.float32),
    )
