"""DeepSeek-V2: multi-head latent attention, with routed and shared experts."""

import dataclasses
from dataclasses import dataclass

from torch import nn

from hotloop.config_reader import JsonConfigReader
from hotloop.fake_impls.experts import MAX_EXPERTS
from hotloop.models.config import (
    ModelConfig,
    check_full_attention,
    parse_base_config,
    parse_swiglu_size,
)
from hotloop.models.decoder import CausalLM, PreNormBlock
from hotloop.models.experts import MixtureOfExperts, MoEConfig, parse_moe_config
from hotloop.models.layers import MLP, LayerBuilder
from hotloop.models.mla import LatentAttention, MLAConfig, parse_mla_config

CLASS_PREFIX = "DeepseekV2"


@dataclass(frozen=True, kw_only=True)
class DeepseekV2Config(ModelConfig):
    mla: MLAConfig
    intermediate_size: int
    mlp_bias: bool
    moe: MoEConfig | None
    dense_layer_count: int  # the layers after these are MoE layers
    shared_expert_count: int


def parse_config(reader: JsonConfigReader) -> DeepseekV2Config:
    reader = reader.add_defaults(
        max_position_embeddings=2048,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        n_routed_experts=64,
        n_shared_experts=2,
    )
    base = parse_base_config(reader, head_size_key="qk_rope_head_dim")
    check_full_attention(reader, base)
    reader.check_value("num_key_value_heads", base.heads)
    mla = parse_mla_config(reader)
    base = dataclasses.replace(base, kv_heads=1, head_size=mla.latent_size, latent=True)
    dense_layer_count = reader.get_int("first_k_dense_replace", 0, minimum=0)
    moe_layer_count = base.layers - dense_layer_count
    return DeepseekV2Config(
        **vars(base),
        mla=mla,
        intermediate_size=parse_swiglu_size(reader),
        mlp_bias=reader.get_bool("mlp_bias"),
        moe=_parse_routing(reader, moe_layer_count) if moe_layer_count > 0 else None,
        dense_layer_count=dense_layer_count,
        shared_expert_count=reader.get_int("n_shared_experts", 0, minimum=0, maximum=MAX_EXPERTS),
    )


def _parse_routing(reader: JsonConfigReader, moe_layer_count: int) -> MoEConfig:
    reader.check_value("moe_layer_freq", 1)
    reader.check_value("scoring_func", "softmax")
    reader.check_value("norm_topk_prob", False)  # DeepSeek's code applies it; transformers does not
    moe = parse_moe_config(reader, "n_routed_experts", moe_layer_count)
    routed_scale = reader.get_positive_float("routed_scaling_factor", 1.0)
    moe = dataclasses.replace(moe, routed_scale=routed_scale)
    if reader.get_choice("topk_method", "greedy", "group_limited_greedy") == "greedy":
        return moe
    group_count = reader.get_int("n_group")
    if moe.expert_count % group_count:
        reader.raise_unsupported("n_group", f"it must divide n_routed_experts={moe.expert_count}")
    top_group_count = reader.get_int("topk_group", maximum=group_count)
    candidate_count = moe.expert_count // group_count * top_group_count
    if moe.top_k > candidate_count:
        reason = f"the selected groups have only {candidate_count} experts"
        reader.raise_unsupported("num_experts_per_tok", reason)
    return dataclasses.replace(moe, group_count=group_count, top_group_count=top_group_count)


def create_model(config: DeepseekV2Config, builder: LayerBuilder) -> CausalLM:
    layers = []
    for layer_index in range(config.layers):
        name = f"model.layers.{layer_index}"
        attention = LatentAttention(builder, f"{name}.self_attn", config.mla)
        mlp = _create_mlp(config, builder, f"{name}.mlp", layer_index)
        layers.append(PreNormBlock(builder, name, attention, mlp))
    return CausalLM(builder, layers)


def _create_mlp(
    config: DeepseekV2Config, builder: LayerBuilder, name: str, layer_index: int
) -> nn.Module:
    if config.moe is None or layer_index < config.dense_layer_count:
        return MLP(builder, name, config.intermediate_size, config.mlp_bias)
    shared_experts = None
    if config.shared_expert_count:
        shared_size = config.shared_expert_count * config.moe.intermediate_size
        shared_experts = MLP(builder, f"{name}.shared_experts", shared_size, config.mlp_bias)
    return MixtureOfExperts(builder, name, config.moe, shared_experts)
