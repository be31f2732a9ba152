"""The supported architectures, by the `model_type` of a config.json."""

import importlib
from collections.abc import Mapping
from typing import Any, Protocol, cast

from hotloop.config_reader import JsonConfigReader
from hotloop.models.config import ModelConfig
from hotloop.models.decoder import CausalLM
from hotloop.models.layers import LayerBuilder

# Each value names a module that implements `Architecture`.
ARCHITECTURES = {
    "deepseek_v2": "hotloop.models.deepseek_v2",
    "llama": "hotloop.models.llama",
    "mistral": "hotloop.models.mistral",
    "qwen2": "hotloop.models.qwen2",
    "qwen3": "hotloop.models.qwen3",
    "qwen3_moe": "hotloop.models.qwen3_moe",
}


class Architecture(Protocol):
    """The interface of an architecture's module."""

    CLASS_PREFIX: str  # of its classes in transformers: "Llama" for LlamaForCausalLM

    def parse_config(self, reader: JsonConfigReader) -> ModelConfig: ...

    def create_model(self, config: Any, builder: LayerBuilder) -> CausalLM:
        """Return a model with uninitialized weights for a `config` from `parse_config`."""


def get_architecture(model_type: str) -> Architecture:
    return cast(Architecture, importlib.import_module(ARCHITECTURES[model_type]))


def parse_config(values: Mapping[str, Any]) -> ModelConfig:
    """Parse the contents of a config.json."""
    reader = JsonConfigReader(values, "config.json")
    class_names = reader.get("architectures", [])
    if not isinstance(class_names, list) or not all(isinstance(n, str) for n in class_names):
        reader.raise_unsupported("architectures", "it must be a list of class names")
    model_type = reader.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        reason = f"hotloop implements {', '.join(ARCHITECTURES)}"
        if class_names:
            reason += f", and the checkpoint is a {class_names[0]:.80}"
        reader.raise_unsupported("model_type", reason)
    architecture = get_architecture(model_type)
    prefix = architecture.CLASS_PREFIX
    has_custom_code = bool(reader.get("auto_map"))
    if class_names and not any(_is_causal_lm(n, prefix, has_custom_code) for n in class_names):
        reader.raise_unsupported("architectures", f"hotloop implements {prefix}ForCausalLM")
    return architecture.parse_config(reader)


def _is_causal_lm(class_name: str, prefix: str, has_custom_code: bool) -> bool:
    """Return whether a checkpoint saved from `class_name` is the architecture's language model.

    Wrappers such as FSDP prepend to the name, and a base model with tied embeddings is complete.
    Any other causal LM is a subclass, unless the checkpoint has code that may redefine it.
    """
    class_name = class_name.lower()
    if class_name.endswith((f"{prefix.lower()}forcausallm", f"{prefix.lower()}model")):
        return True
    return class_name.endswith("forcausallm") and not has_custom_code
