"""Qwen3-MoE: Qwen3 attention, with routed experts and no shared expert."""

import dataclasses
from dataclasses import dataclass

from hotloop.config_reader import JsonConfigReader
from hotloop.models import llama, qwen3
from hotloop.models.decoder import CausalLM
from hotloop.models.experts import MixtureOfExperts, MoEConfig, parse_moe_config
from hotloop.models.layers import LayerBuilder

CLASS_PREFIX = "Qwen3Moe"


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(llama.LlamaConfig):
    moe: MoEConfig | None
    moe_layers: frozenset[int]  # the other layers have a dense MLP


def parse_config(reader: JsonConfigReader) -> Qwen3MoeConfig:
    reader = reader.add_defaults(
        num_key_value_heads=4,
        head_dim=None,  # hidden_size // num_attention_heads, unlike in Qwen3
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    )
    # `use_sliding_window` applies to every layer.
    dense = qwen3.parse_config(reader.override_values(max_window_layers=0, layer_types=None))
    # transformers 5 saves `num_experts` as `num_local_experts`.
    count_key = "num_local_experts" if "num_local_experts" in reader.values else "num_experts"
    moe_layers: frozenset[int] = frozenset()
    if reader.get_int(count_key, minimum=0) > 0:
        moe_layers = _parse_moe_layers(reader, dense.layers)
    moe = None
    if moe_layers:
        moe = parse_moe_config(reader, count_key, len(moe_layers))
        moe = dataclasses.replace(moe, renormalize=reader.get_bool("norm_topk_prob"))
    return Qwen3MoeConfig(**vars(dense), moe=moe, moe_layers=moe_layers)


def _parse_moe_layers(reader: JsonConfigReader, layer_count: int) -> frozenset[int]:
    dense_layers = reader.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list) or any(type(i) is not int for i in dense_layers):
        reader.raise_unsupported("mlp_only_layers", "it must be a list of layer indices")
    stride = reader.get_int("decoder_sparse_step", 1)
    return frozenset(range(stride - 1, layer_count, stride)).difference(dense_layers)


def create_model(config: Qwen3MoeConfig, builder: LayerBuilder) -> CausalLM:
    layers = []
    for layer_index in range(config.layers):
        mlp = None
        if config.moe is not None and layer_index in config.moe_layers:
            mlp = MixtureOfExperts(builder, f"model.layers.{layer_index}.mlp", config.moe)
        layers.append(llama.create_block(config, builder, layer_index, mlp))
    return CausalLM(builder, layers)
