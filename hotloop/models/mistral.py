"""Mistral: Llama without biases, and with a sliding window in every layer."""

from hotloop.config_reader import JsonConfigReader
from hotloop.models import llama
from hotloop.models.config import parse_base_config, parse_swiglu_size, parse_windows

CLASS_PREFIX = "Mistral"

create_model = llama.create_model


def parse_config(reader: JsonConfigReader) -> llama.LlamaConfig:
    reader = reader.add_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    base = parse_base_config(reader)
    return llama.LlamaConfig(
        **vars(base),
        intermediate_size=parse_swiglu_size(reader),
        windows=parse_windows(reader, base.layers, sliding_layers=range(base.layers)),
    )
