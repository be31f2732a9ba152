"""Attention layers over a paged KV cache."""

from torch import Tensor, nn

from hotloop import ops
from hotloop.models.batch import Batch
from hotloop.models.cache_spec import CacheSpec
from hotloop.models.layers import LayerBuilder, RMSNorm


class CachedAttention(nn.Module):
    """The base class of layers with a KV cache. `CausalLM.bind` sets the tensor attributes."""

    cos_sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    saturated: Tensor | None

    def __init__(self, cache_spec: CacheSpec) -> None:
        super().__init__()
        self.cache_spec = cache_spec


class GroupedQueryAttention(CachedAttention):
    """Causal attention with RoPE. `qk_norm` applies an RMSNorm to each query and key head."""

    def __init__(
        self,
        builder: LayerBuilder,
        name: str,
        *,
        window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
    ) -> None:
        config = builder.config
        local = config.shard_heads(builder.tp_group.size)
        head_size = config.head_size
        if window is None:
            super().__init__(CacheSpec("full", local.kv_heads, head_size))
        else:
            super().__init__(CacheSpec("sliding_window", local.kv_heads, head_size, window))
        self.window = window
        self.qk_norm = qk_norm
        self.qkv_head_counts = (local.heads, local.kv_heads, local.kv_heads)
        self.qkv_shape = (-1, sum(self.qkv_head_counts), head_size)
        q_size = config.heads * head_size
        kv_size = config.kv_heads * head_size
        projections = [
            builder.shard_projection(f"{name}.q_proj", q_size, qkv_bias),
            builder.shard_projection(f"{name}.k_proj", kv_size, qkv_bias),
            builder.shard_projection(f"{name}.v_proj", kv_size, qkv_bias),
        ]
        self.qkv = builder.create_merged_linear(config.hidden_size, projections)
        if qk_norm:
            self.q_norm = builder.create_norm(f"{name}.q_norm", head_size)
            self.k_norm = builder.create_norm(f"{name}.k_norm", head_size)
        self.output = builder.create_row_parallel_linear(f"{name}.o_proj", q_size, output_bias)

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        q, k, v = self.qkv(hidden, norm).view(self.qkv_shape).split(self.qkv_head_counts, 1)
        if self.qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        q, k = ops.rope(q, k, batch.positions, self.cos_sin)
        ops.write_kv(
            k,
            v,
            self.k_cache,
            self.v_cache,
            batch.slots,
            k_scale=self.k_scale,
            v_scale=self.v_scale,
            saturated=self.saturated,
        )
        y = ops.paged_attention(
            q,
            self.k_cache,
            self.v_cache,
            batch.block_table,
            batch.seq_lens,
            query_starts=None if batch.decode_only else batch.query_starts,
            k_scale=self.k_scale,
            v_scale=self.v_scale,
            window=self.window,
        )
        return self.output(y.flatten(1), residual=residual)
