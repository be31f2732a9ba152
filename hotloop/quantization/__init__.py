"""Weight storage formats (`QuantMethod`) and readers of checkpoint formats (`QuantConfig`)."""

from hotloop.quantization.base import QuantConfig, QuantMethod
from hotloop.quantization.linear_weights import LinearWeights, ProjectionShard, ProjectionSlice
from hotloop.quantization.registry import get_on_load_method, parse_quant_config
from hotloop.quantization.unquantized import UnquantizedMethod
from hotloop.quantization.weight_loader import WeightLoader

__all__ = [
    "LinearWeights",
    "ProjectionShard",
    "ProjectionSlice",
    "QuantConfig",
    "QuantMethod",
    "UnquantizedMethod",
    "WeightLoader",
    "get_on_load_method",
    "parse_quant_config",
]
