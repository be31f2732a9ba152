"""The values of the `quantization` option, and of `quant_method` in a config.json."""

from collections.abc import Callable

from hotloop.config_reader import JsonConfigReader
from hotloop.quantization import compressed_tensors
from hotloop.quantization.base import QuantConfig, QuantMethod
from hotloop.quantization.int8 import OnLoadInt8Method

ON_LOAD_METHODS: dict[str, QuantMethod] = {
    "w8a8": OnLoadInt8Method(),
}
CONFIG_PARSERS: dict[str, Callable[[JsonConfigReader], QuantConfig | None]] = {
    "compressed-tensors": compressed_tensors.parse_config,
}


def get_on_load_method(quantization: str | None) -> QuantMethod | None:
    """Return the method that quantizes float weights for the `quantization` option."""
    if quantization is None:
        return None
    if not isinstance(quantization, str) or quantization not in ON_LOAD_METHODS:
        choices = ", ".join(map(repr, ON_LOAD_METHODS))
        raise ValueError(f"quantization must be {choices} or None, got {quantization!r}")
    return ON_LOAD_METHODS[quantization]


def parse_quant_config(reader: JsonConfigReader) -> QuantConfig | None:
    """Parse the quantization metadata of a config.json. Return None for float weights."""
    for key in "quantization_config", "compression_config":
        if reader.get(key):
            section = reader.get_section(key)
            quant_method = section.get_choice("quant_method", *CONFIG_PARSERS, required=True)
            return CONFIG_PARSERS[quant_method](section)
    return None
