"""The common form of a `paged_attention` or `mla_attention` call."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class AttentionArgs:
    """The arguments of `paged_attention` for one layer. A latent cache has no `v_cache`."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor | None
    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    scale: float | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    window: int | None
    value_size: int

    @property
    def is_latent(self) -> bool:
        return self.v_cache is None

    @property
    def batch_size(self) -> int:
        return len(self.seq_lens)

    @property
    def page_size(self) -> int:
        return self.k_cache.shape[1]

    @property
    def max_seq_len(self) -> int:
        """The number of tokens that a row of `block_table` covers."""
        return self.block_table.shape[1] * self.page_size
