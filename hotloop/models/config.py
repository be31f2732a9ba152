"""The config.json settings that all architectures have. Unsupported values raise ValueError."""

import dataclasses
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Self

import torch

from hotloop.config_reader import JsonConfigReader
from hotloop.models.rotary import RotaryConfig, parse_rotary_config
from hotloop.quantization import QuantConfig, parse_quant_config

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# These limits bound the time and memory that a model takes to describe, before any weight exists.
MAX_LAYERS = 1024
_MAX_HIDDEN_SIZE = 2**20
_MAX_HEADS = 4096
_MAX_HEAD_SIZE = 4096

# Settings that change the attention computation, with the values that hotloop implements.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "attention_chunk_size": (None,),
    "dual_chunk_attention_config": (None,),
    "per_layer_config": (None, {}),
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The base class of each architecture's config.

    `layers`, `heads` and `kv_heads` are counts. `layers`, `kv_heads`, `head_size` and `latent` are
    also the arguments of the model's KV pool.
    """

    model_type: str
    dtype: torch.dtype
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float  # of the RMSNorms
    rotary: RotaryConfig
    tied_head: bool
    quantization: QuantConfig | None
    latent: bool = False  # MLA: one cached vector per token, which every rank stores

    @property
    def max_positions(self) -> int:
        """The context length, which is also the row count of the RoPE table."""
        return self.rotary.max_positions

    def limit_context_length(self, max_model_len: int | None) -> Self:
        """Return a config whose `max_positions` is `max_model_len`, unless that is None."""
        if max_model_len is None:
            return self
        if type(max_model_len) is not int or not 1 <= max_model_len <= self.max_positions:
            raise ValueError(
                "max_model_len must be an integer from 1 to the model's context length of"
                f" {self.max_positions}, got {max_model_len!r}"
            )
        rotary = dataclasses.replace(self.rotary, max_positions=max_model_len)
        return dataclasses.replace(self, rotary=rotary)

    def check_tensor_parallel_size(self, tp_size: int) -> None:
        key = "num_attention_heads" if self.latent else "num_key_value_heads"
        head_count = self.heads if self.latent else self.kv_heads
        if head_count % tp_size:
            raise ValueError(
                f"tensor_parallel={tp_size} must divide the model's {key}={head_count}"
            )

    def shard_heads(self, tp_size: int) -> Self:
        """Return a config with the head counts of one of `tp_size` ranks."""
        kv_heads = self.kv_heads if self.latent else self.kv_heads // tp_size
        return dataclasses.replace(self, heads=self.heads // tp_size, kv_heads=kv_heads)


def parse_base_config(reader: JsonConfigReader, head_size_key: str = "head_dim") -> ModelConfig:
    """Parse the common settings. `head_size_key` holds the number of channels that RoPE rotates."""
    for key, allowed in _SUPPORTED_VALUES.items():
        reader.check_value(key, *allowed)
    hidden_size = reader.get_int("hidden_size", maximum=_MAX_HIDDEN_SIZE)
    head_count = reader.get_int("num_attention_heads", maximum=_MAX_HEADS)
    kv_head_count = reader.get_int("num_key_value_heads", head_count)
    if head_count % kv_head_count:
        reason = f"it must divide num_attention_heads={head_count}"
        reader.raise_unsupported("num_key_value_heads", reason)
    head_size = reader.get_int(head_size_key, hidden_size // head_count, maximum=_MAX_HEAD_SIZE)
    if head_size % 2:
        reader.raise_unsupported(head_size_key, f"RoPE requires an even size, got {head_size}")
    dtype_key = "dtype" if reader.get("dtype") else "torch_dtype"
    return ModelConfig(
        model_type=reader.get("model_type"),
        dtype=DTYPES[reader.get_choice(dtype_key, *DTYPES)],
        vocab_size=reader.get_int("vocab_size"),
        hidden_size=hidden_size,
        layers=reader.get_int("num_hidden_layers", maximum=MAX_LAYERS),
        heads=head_count,
        kv_heads=kv_head_count,
        head_size=head_size,
        eps=reader.get_positive_float("rms_norm_eps", 1e-6),
        rotary=parse_rotary_config(reader, head_size),
        tied_head=reader.get_bool("tie_word_embeddings"),
        quantization=parse_quant_config(reader),
    )


def parse_swiglu_size(reader: JsonConfigReader) -> int:
    """Return `intermediate_size`, after checking that the MLP's activation is SiLU."""
    reader.check_value("hidden_act", "silu", "swish")
    return reader.get_int("intermediate_size")


def parse_windows(
    reader: JsonConfigReader, layer_count: int, sliding_layers: Container[int]
) -> tuple[int | None, ...]:
    """Return each layer's sliding window, or None for full attention.

    `layer_types` selects the layers that use `sliding_window`. Without it, `sliding_layers` does.
    """
    window = None if reader.get("sliding_window") is None else reader.get_int("sliding_window")
    layer_types = reader.get("layer_types")
    if layer_types is None:
        return tuple(window if index in sliding_layers else None for index in range(layer_count))
    if not isinstance(layer_types, list) or len(layer_types) != layer_count:
        reader.raise_unsupported("layer_types", f"it must be a list of {layer_count} entries")
    for index, layer_type in enumerate(layer_types):
        if layer_type not in ("full_attention", "sliding_attention"):
            reason = f"entry {index} must be 'full_attention' or 'sliding_attention'"
            reader.raise_unsupported("layer_types", reason)
        if layer_type == "sliding_attention" and window is None:
            reader.raise_unsupported("layer_types", f"entry {index} requires a sliding_window")
    return tuple(window if name == "sliding_attention" else None for name in layer_types)


def check_full_attention(reader: JsonConfigReader, config: ModelConfig) -> None:
    """Reject a sliding window in the config of an architecture that does not define one."""
    windows = parse_windows(reader, config.layers, range(config.layers))
    if any(window is not None and window < config.max_positions for window in windows):
        reader.raise_unsupported("sliding_window", f"{config.model_type} has only full attention")
