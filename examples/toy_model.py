"""A one-layer language model with random weights, shared by several examples."""

import torch
from torch import Tensor, nn

from hotloop import ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB_SIZE = 256
HEAD_COUNT = 2
HEAD_SIZE = 32
PAGE_SIZE = 16
HIDDEN_SIZE = HEAD_COUNT * HEAD_SIZE


class ToyModel(nn.Module):
    """`k_cache` and `v_cache` are separate allocations, [pages, PAGE_SIZE, heads, HEAD_SIZE]."""

    def __init__(self, k_cache: Tensor, v_cache: Tensor) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        self.qkv = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE)
        self.norm_weight = nn.Parameter(torch.ones(HIDDEN_SIZE))
        self.lm_head = nn.Linear(HIDDEN_SIZE, VOCAB_SIZE)
        self.to(k_cache.device).requires_grad_(False)
        # Compiled code and CUDA graphs write a module's buffers in place.
        self.k_cache = nn.Buffer(k_cache)
        self.v_cache = nn.Buffer(v_cache)

    def forward(
        self,
        token_ids: Tensor,
        slots: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        query_starts: Tensor | None = None,
    ) -> Tensor:
        """Return logits per token. Without `query_starts`, each sequence has one token."""
        hidden_states = self.embedding(token_ids)
        q, k, v = self.qkv(hidden_states).view(-1, 3, HEAD_COUNT, HEAD_SIZE).unbind(1)
        ops.write_kv(k, v, self.k_cache, self.v_cache, slots)
        attention_output = ops.paged_attention(
            q, self.k_cache, self.v_cache, block_table, seq_lens, query_starts
        )
        return self.lm_head(
            ops.rms_norm(hidden_states + attention_output.flatten(1), self.norm_weight)
        )


def create_cache(page_count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(page_count, PAGE_SIZE, HEAD_COUNT, HEAD_SIZE, dtype=dtype, device=DEVICE)
