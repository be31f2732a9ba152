"""The reader of msmodelslim's description file, which gives each tensor's quantization type."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hotloop.config_reader import JsonConfigReader
from hotloop.quantization.base import QuantConfig, QuantMethod
from hotloop.quantization.int8 import FoldedInt8Method, Int8Method

# File names start with these. A suffix such as "_w8a8_dynamic" may follow.
DESCRIPTION_PREFIX = "quant_model_description"
WEIGHTS_PREFIX = "quant_model_weight"

_METHODS_BY_TYPE = {"FLOAT": None, "W8A8_DYNAMIC": Int8Method(), "W8A8": FoldedInt8Method()}


@dataclass(frozen=True)
class MsModelSlimConfig(QuantConfig):
    on_load_name = "w8a8"

    layer_methods: tuple[tuple[str, QuantMethod], ...] = field(repr=False)

    def get_quant_methods(self, tensor_dtypes: Mapping[str, str]) -> dict[str, QuantMethod]:
        return dict(self.layer_methods)


def parse_description(reader: JsonConfigReader) -> MsModelSlimConfig | None:
    """Parse a description file. Return None if all layers are float."""
    for key in "kv_cache_type", "kv_quant_type", "fa_quant_type":
        reader.check_value(key, None, "")
    layer_methods = []
    for name in reader.values:
        if name.endswith(".weight"):
            method = _METHODS_BY_TYPE[reader.get_choice(name, *_METHODS_BY_TYPE)]
            if method is not None:
                layer_methods.append((name.removesuffix(".weight"), method))
    return MsModelSlimConfig(tuple(layer_methods)) if layer_methods else None
