"""Qwen2: Llama with QKV biases, and optionally a sliding window in the last layers."""

from hotloop.config_reader import JsonConfigReader
from hotloop.models import llama
from hotloop.models.config import parse_base_config, parse_swiglu_size, parse_windows

CLASS_PREFIX = "Qwen2"

create_model = llama.create_model


def parse_config(reader: JsonConfigReader) -> llama.LlamaConfig:
    base = parse_base_config(reader.add_defaults(max_position_embeddings=32768))
    return llama.LlamaConfig(
        **vars(base),
        intermediate_size=parse_swiglu_size(reader),
        windows=parse_qwen_windows(reader, base.layers),
        qkv_bias=True,
    )


def parse_qwen_windows(reader: JsonConfigReader, layer_count: int) -> tuple[int | None, ...]:
    """With `use_sliding_window`, the layers from `max_window_layers` on use `sliding_window`."""
    if not reader.get_bool("use_sliding_window"):
        return parse_windows(reader.override_values(sliding_window=None), layer_count, ())
    sliding_layers = range(reader.get_int("max_window_layers", 28, minimum=0), layer_count)
    return parse_windows(reader.add_defaults(sliding_window=4096), layer_count, sliding_layers)
