"""RoPE frequencies and context length: unscaled, or with linear, llama3 or YaRN scaling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hotloop.config_reader import JsonConfigReader

MAX_POSITIONS = 2**31 - 1  # positions may be int32
_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"


@dataclass(frozen=True)
class RotaryConfig:
    frequencies: tuple[float, ...]  # radians per position, for each pair of channels
    max_positions: int
    attention_factor: float = 1.0  # multiplies the cosines and sines
    softmax_scale_factor: float = 1.0  # multiplies DeepSeek's softmax scale

    def create_table(self) -> Tensor:
        """Return the `cos_sin` argument of `ops.rope`, on the default device."""
        positions = torch.arange(self.max_positions, dtype=torch.float32)
        angles = positions.outer(torch.tensor(self.frequencies, dtype=torch.float32))
        return torch.cat((angles.cos(), angles.sin()), 1).mul_(self.attention_factor)


def parse_rotary_config(reader: JsonConfigReader, rotary_size: int) -> RotaryConfig:
    """Parse the settings for `rotary_size` channels, in the format of transformers 4 or 5."""
    parameters = reader.get_section("rope_parameters")
    scaling = reader.get_section("rope_scaling") if reader.get("rope_scaling") else parameters
    # `rope_scaling` replaces the scaling in `rope_parameters`, but inherits its theta.
    theta = reader.get_positive_float("rope_theta", 1e4)
    reader.check_value("partial_rotary_factor", 1.0)
    for section in parameters, scaling:
        _check_rope_section(section)
        theta = section.get_positive_float("rope_theta", theta)
    type_key = "rope_type" if scaling.get("rope_type") else "type"
    rope_type = scaling.get_choice(type_key, "default", "linear", "llama3", "yarn")
    max_positions = reader.get_int("max_position_embeddings", maximum=MAX_POSITIONS)

    # In fp32, as in training: at large positions, one ulp of a frequency changes the logits.
    exponents = torch.arange(0, rotary_size, 2, dtype=torch.float32, device="cpu") / rotary_size
    frequencies = 1 / theta**exponents
    if rope_type == "default":
        return RotaryConfig(tuple(frequencies.tolist()), max_positions)

    original_length = scaling.get_int(_ORIGINAL_LENGTH_KEY, max_positions)
    original_length = reader.get_int(_ORIGINAL_LENGTH_KEY, original_length)
    if rope_type == "yarn":
        return _parse_yarn(scaling, frequencies, theta, original_length, max_positions)
    scaling.check_value("mscale_all_dim", 0)
    if rope_type == "llama3":
        return _parse_llama3(scaling, frequencies, original_length, max_positions)
    factor = scaling.get_positive_float("factor")
    # With linear scaling, `max_position_embeddings` is the length before scaling.
    context_length = _compute_context_length(max_positions, max_positions * factor)
    return RotaryConfig(_interpolate_frequencies(frequencies, factor, 0.0), context_length)


def _check_rope_section(section: JsonConfigReader) -> None:
    for key, value in section.values.items():
        if isinstance(value, dict):
            section.raise_unsupported(key, "all layers must have the same RoPE parameters")
    section.check_value("partial_rotary_factor", 1.0)
    section.check_value("mrope_section", None)


def _compute_context_length(max_positions: int, scaled_length: float) -> int:
    return max(max_positions, int(min(scaled_length, MAX_POSITIONS)))


def _interpolate_frequencies(
    frequencies: Tensor, factor: float, unscaled_weight: Tensor | float
) -> tuple[float, ...]:
    """Blend `frequencies / factor` with `frequencies`, which has the weight `unscaled_weight`."""
    scaled = (1 - unscaled_weight) * frequencies / factor
    return tuple((scaled + unscaled_weight * frequencies).tolist())


def _parse_llama3(
    scaling: JsonConfigReader, frequencies: Tensor, original_length: int, max_positions: int
) -> RotaryConfig:
    factor = scaling.get_positive_float("factor")
    low = scaling.get_positive_float("low_freq_factor")
    high = scaling.get_positive_float("high_freq_factor")
    if high < low:
        scaling.raise_unsupported("high_freq_factor", f"it is below low_freq_factor={low}")
    rotation_counts = original_length / (2 * math.pi / frequencies)
    unscaled_weight = ((rotation_counts - low) / (high - low)).clamp(0, 1)
    # With llama3 scaling, `max_position_embeddings` is the length after scaling.
    return RotaryConfig(
        _interpolate_frequencies(frequencies, factor, unscaled_weight), max_positions
    )


def _parse_yarn(
    scaling: JsonConfigReader,
    frequencies: Tensor,
    theta: float,
    original_length: int,
    max_positions: int,
) -> RotaryConfig:
    if theta <= 1:
        raise ValueError(f"{scaling.location}: YaRN requires rope_theta above 1, got {theta}")
    factor = scaling.get_positive_float("factor", max_positions / original_length)
    rotary_size = 2 * len(frequencies)

    def get_nonzero_float(key: str, default: float) -> float:
        """transformers treats 0 as a missing value for these keys."""
        return scaling.get_positive_float(key) if scaling.get(key) else default

    def find_pair_index(rotation_count: float) -> float:
        """Return the channel pair that rotates `rotation_count` times in `original_length`."""
        inverse_frequency = original_length / (rotation_count * 2 * math.pi)
        return rotary_size * math.log(inverse_frequency) / (2 * math.log(theta))

    def compute_magnitude_scale(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    ramp_start = find_pair_index(get_nonzero_float("beta_fast", 32))
    ramp_end = find_pair_index(get_nonzero_float("beta_slow", 1))
    # transformers tests the truth of `truncate`, so a null is false and a missing key is true.
    if scaling.add_defaults(truncate=True).get_bool("truncate"):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, rotary_size - 1)
    pair_indices = torch.arange(len(frequencies), dtype=torch.float32, device="cpu")
    ramp = ((pair_indices - ramp_start) / (ramp_end - ramp_start or 1e-3)).clamp(0, 1)

    mscale = get_nonzero_float("mscale", 0)
    mscale_all_dim = get_nonzero_float("mscale_all_dim", 0)
    all_dim_scale = compute_magnitude_scale(mscale_all_dim)
    if mscale and mscale_all_dim:
        attention_factor = compute_magnitude_scale(mscale) / all_dim_scale
    else:
        attention_factor = compute_magnitude_scale(1)
    return RotaryConfig(
        frequencies=_interpolate_frequencies(frequencies, factor, 1 - ramp),
        max_positions=_compute_context_length(max_positions, original_length * factor),
        attention_factor=scaling.get_positive_float("attention_factor", attention_factor),
        softmax_scale_factor=all_dim_scale**2,
    )
