"""The reader of a compressed-tensors `quantization_config`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from hotloop.config_reader import JsonConfigReader
from hotloop.quantization.base import QuantConfig, QuantMethod
from hotloop.quantization.int8 import Int8Method

_REGEX_PREFIX = "re:"
_CLASS_TARGET = "Linear"


@dataclass(frozen=True)
class CompressedTensorsConfig(QuantConfig):
    on_load_name = "w8a8"

    # Each target with its method, in the order in which compressed-tensors matches them.
    targets: tuple[tuple[str, QuantMethod], ...]

    def get_quant_methods(self, tensor_dtypes: Mapping[str, str]) -> dict[str, QuantMethod]:
        methods = {}
        for name, dtype in tensor_dtypes.items():
            # Layers in the `ignore` list are stored in float, so the dtype identifies them.
            if not name.endswith(".weight") or dtype != "I8":
                continue
            layer_name = name.removesuffix(".weight")
            for target, method in self.targets:
                if _matches_target(layer_name, target):
                    methods[layer_name] = method
                    break
        return methods


def parse_config(reader: JsonConfigReader) -> CompressedTensorsConfig | None:
    """Parse a `quantization_config`. Return None if it quantizes only the KV cache."""
    reader.check_value("transform_config", {})
    reader.check_value("moe_sparsity_config", None)
    reader.get_section("sparsity_config").check_value("format", "dense")
    if reader.get("kv_cache_scheme"):
        kv_cache_scheme = reader.get_section("kv_cache_scheme")
        kv_cache_scheme.get_choice("type", "float", required=True)
        kv_cache_scheme.check_value("num_bits", 8)
    groups = reader.get_section("config_groups")
    methods: dict[str, QuantMethod] = {}
    for group_name in groups.values:
        group = groups.get_section(group_name)
        method = _parse_group_method(group)
        targets = group.get("targets")
        if not isinstance(targets, list) or not all(map(_is_valid_target, targets)):
            group.raise_unsupported("targets", "it must be a list of names and `re:` patterns")
        methods |= dict.fromkeys(targets, method)
    if not methods:
        return None
    reader.check_value("format", "int-quantized", "naive-quantized", "mixed-precision")
    ordered_targets = sorted(methods, key=_get_target_priority)
    return CompressedTensorsConfig(tuple((target, methods[target]) for target in ordered_targets))


def _get_target_priority(target: str) -> tuple[bool, bool, str]:
    """Layer names match first, then regular expressions, then the class name."""
    return target == _CLASS_TARGET, target.startswith(_REGEX_PREFIX), target


def _matches_target(layer_name: str, target: str) -> bool:
    if target.startswith(_REGEX_PREFIX):
        return re.match(target.removeprefix(_REGEX_PREFIX), layer_name) is not None
    return target in (layer_name, _CLASS_TARGET)


def _is_valid_target(target: object) -> bool:
    if not isinstance(target, str):
        return False
    if target.startswith(_REGEX_PREFIX):
        try:
            re.compile(target.removeprefix(_REGEX_PREFIX))
        except re.error:
            return False
    return True


def _parse_group_method(group: JsonConfigReader) -> QuantMethod:
    group.check_value("output_activations", None)
    for key in "weights", "input_activations":
        if not group.get(key):
            group.raise_unsupported(key, "hotloop implements int8 weights with int8 activations")
        arguments = group.get_section(key)
        arguments.check_value("type", "int")
        arguments.check_value("num_bits", 8)
        arguments.check_value("group_size", None, -1)
    weights = group.get_section("weights")
    weights.check_value("strategy", "tensor", "channel")
    weights.check_value("symmetric", True)
    weights.check_value("dynamic", False)
    activations = group.get_section("input_activations")
    if activations.get_bool("dynamic"):
        activations.get_choice("strategy", "token", required=True)
        activations.check_value("symmetric", True)
        return Int8Method(levels=127.5)  # compressed-tensors divides by half of the int8 range
    activations.check_value("strategy", "tensor")
    is_symmetric = activations.get_bool("symmetric", True)
    return Int8Method(static_input=True, asymmetric_input=not is_symmetric)
