"""Multi-head latent attention (MLA)."""

from dataclasses import dataclass

from torch import Tensor

from hotloop import ops
from hotloop.config_reader import JsonConfigReader
from hotloop.fake_impls.attention import MAX_LATENT_EXTRA, MAX_LATENT_SIZE
from hotloop.models.attention import CachedAttention
from hotloop.models.batch import Batch
from hotloop.models.cache_spec import CacheSpec
from hotloop.models.layers import LayerBuilder, RMSNorm
from hotloop.quantization.base import get_fusion_kwargs
from hotloop.quantization.weight_loader import create_parameter

_LATENT_NORM_EPS = 1e-6  # transformers does not apply `rms_norm_eps` to the two latent norms


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    q_lora_rank: int  # 0 if queries have a single projection
    kv_lora_rank: int
    qk_nope_head_size: int
    qk_rope_head_size: int
    v_head_size: int
    bias: bool

    @property
    def latent_size(self) -> int:
        """The number of cached values per token."""
        return self.kv_lora_rank + self.qk_rope_head_size


def parse_mla_config(reader: JsonConfigReader) -> MLAConfig:
    return MLAConfig(
        q_lora_rank=reader.get_int("q_lora_rank", 0, minimum=0),
        kv_lora_rank=reader.get_int("kv_lora_rank", maximum=MAX_LATENT_SIZE),
        qk_nope_head_size=reader.get_int("qk_nope_head_dim", maximum=MAX_LATENT_SIZE),
        qk_rope_head_size=reader.get_int("qk_rope_head_dim", maximum=MAX_LATENT_EXTRA),
        v_head_size=reader.get_int("v_head_dim", maximum=MAX_LATENT_SIZE),
        bias=reader.get_bool("attention_bias"),
    )


class LatentAttention(CachedAttention):
    """MLA with weight absorption: `kv_b_proj` is applied to the queries and to the output."""

    def __init__(self, builder: LayerBuilder, name: str, mla: MLAConfig) -> None:
        super().__init__(CacheSpec("latent", 1, mla.latent_size))
        config = builder.config
        local_heads = config.heads // builder.tp_group.size
        qk_head_size = mla.qk_nope_head_size + mla.qk_rope_head_size
        q_size = config.heads * qk_head_size
        self.mla = mla
        self.q_shape = (-1, local_heads, qk_head_size)
        self.softmax_scale = qk_head_size**-0.5 * config.rotary.softmax_scale_factor

        if mla.q_lora_rank:
            q = builder.replicate_projection(f"{name}.q_a_proj", mla.q_lora_rank, mla.bias)
            self.q_norm = builder.create_norm(
                f"{name}.q_a_layernorm", mla.q_lora_rank, _LATENT_NORM_EPS
            )
            q_up = builder.shard_projection(f"{name}.q_b_proj", q_size)
            self.q_up = builder.create_linear(mla.q_lora_rank, q_up)
        else:
            q = builder.shard_projection(f"{name}.q_proj", q_size)
        kv = builder.replicate_projection(f"{name}.kv_a_proj_with_mqa", mla.latent_size, mla.bias)
        self.qkv = builder.create_merged_linear(config.hidden_size, [q, kv])
        self.qkv_sizes = (len(q.local_rows), mla.latent_size)
        self.kv_norm = builder.create_norm(
            f"{name}.kv_a_layernorm", mla.kv_lora_rank, _LATENT_NORM_EPS
        )

        kv_up_size = config.heads * (mla.qk_nope_head_size + mla.v_head_size)
        kv_up = builder.shard_projection(f"{name}.kv_b_proj", kv_up_size)
        self.kv_up = builder.create_linear(mla.kv_lora_rank, kv_up, skip_quantization=True)
        # The two halves of `kv_up`, per head.
        self.key_weight = create_parameter(
            local_heads, mla.kv_lora_rank, mla.qk_nope_head_size, dtype=config.dtype
        )
        self.value_weight = create_parameter(
            local_heads, mla.v_head_size, mla.kv_lora_rank, dtype=config.dtype
        )
        self.output = builder.create_row_parallel_linear(
            f"{name}.o_proj", config.heads * mla.v_head_size, mla.bias
        )

    def process_weights_after_loading(self) -> None:
        weight = self.kv_up.quant_method.dequantize_weight(self.kv_up)
        weight_per_head = weight.unflatten(0, (len(self.key_weight), -1))
        self.key_weight.copy_(weight_per_head[:, : self.mla.qk_nope_head_size].mT)
        self.value_weight.copy_(weight_per_head[:, self.mla.qk_nope_head_size :])

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        q, kv = self.qkv(hidden, norm).split(self.qkv_sizes, 1)
        if self.mla.q_lora_rank:
            q = self.q_up(q, self.q_norm)
        q = ops.mla_write_kv(
            q.view(self.q_shape),
            kv,
            self.key_weight,
            positions=batch.positions,
            cos_sin=self.cos_sin,
            cache=self.k_cache,
            slots=batch.slots,
            cache_scale=self.k_scale,
            saturated=self.saturated,
            **get_fusion_kwargs(self.kv_norm),
        )
        y = ops.mla_attention(
            q,
            self.k_cache,
            batch.block_table,
            batch.seq_lens,
            self.mla.kv_lora_rank,
            self.softmax_scale,
            query_starts=None if batch.decode_only else batch.query_starts,
            cache_scale=self.k_scale,
        )
        y = ops.head_linear(y, self.value_weight, settled=True)
        return self.output(y.flatten(1), residual=residual)
