"""Qwen3: Qwen2 with an RMSNorm on each query and key head, and optional attention biases."""

from hotloop.config_reader import JsonConfigReader
from hotloop.models import llama
from hotloop.models.config import parse_base_config, parse_swiglu_size
from hotloop.models.qwen2 import parse_qwen_windows

CLASS_PREFIX = "Qwen3"

create_model = llama.create_model


def parse_config(reader: JsonConfigReader) -> llama.LlamaConfig:
    base = parse_base_config(reader.add_defaults(head_dim=128, max_position_embeddings=32768))
    return llama.LlamaConfig(
        **vars(base),
        intermediate_size=parse_swiglu_size(reader),
        windows=parse_qwen_windows(reader, base.layers),
        qkv_bias=reader.get_bool("attention_bias"),
        output_bias=reader.get_bool("attention_bias"),
        qk_norm=True,
    )
