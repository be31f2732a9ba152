"""Llama. Architectures that differ only in their config reuse `LlamaConfig` and `create_model`."""

from dataclasses import dataclass

from torch import nn

from hotloop.config_reader import JsonConfigReader
from hotloop.models.attention import GroupedQueryAttention
from hotloop.models.config import (
    ModelConfig,
    check_full_attention,
    parse_base_config,
    parse_swiglu_size,
)
from hotloop.models.decoder import CausalLM, PreNormBlock
from hotloop.models.layers import MLP, LayerBuilder

CLASS_PREFIX = "Llama"


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    intermediate_size: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def parse_config(reader: JsonConfigReader) -> LlamaConfig:
    base = parse_base_config(reader.add_defaults(max_position_embeddings=2048))
    check_full_attention(reader, base)
    return LlamaConfig(
        **vars(base),
        intermediate_size=parse_swiglu_size(reader),
        windows=(None,) * base.layers,
        qkv_bias=reader.get_bool("attention_bias"),
        output_bias=reader.get_bool("attention_bias"),
        mlp_bias=reader.get_bool("mlp_bias"),
    )


def create_block(
    config: LlamaConfig, builder: LayerBuilder, layer_index: int, mlp: nn.Module | None = None
) -> PreNormBlock:
    """Return one decoder layer. `mlp` replaces the dense MLP."""
    name = f"model.layers.{layer_index}"
    attention = GroupedQueryAttention(
        builder,
        f"{name}.self_attn",
        window=config.windows[layer_index],
        qkv_bias=config.qkv_bias,
        output_bias=config.output_bias,
        qk_norm=config.qk_norm,
    )
    if mlp is None:
        mlp = MLP(builder, f"{name}.mlp", config.intermediate_size, config.mlp_bias)
    return PreNormBlock(builder, name, attention, mlp)


def create_model(config: LlamaConfig, builder: LayerBuilder) -> CausalLM:
    return CausalLM(builder, [create_block(config, builder, i) for i in range(config.layers)])
