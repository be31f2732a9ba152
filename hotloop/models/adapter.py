"""A LoRA adapter in PEFT's file format, merged into the tensors of its base checkpoint."""

import math
import re
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from hotloop.config_reader import JsonConfigReader
from hotloop.models.lora import LoraDelta, check_deltas, merge_deltas
from hotloop.models.trainer_weights import remove_wrapper_names
from hotloop.models.weight_loader import (
    EMBEDDING_NAME,
    HEAD_NAME,
    format_names,
    normalize_tensor_name,
)

ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"

_IMPLEMENTED_KEYS = {
    "alpha_pattern",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "init_lora_weights",
    "layers_to_transform",
    "lora_alpha",
    "modules_to_save",
    "peft_type",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "task_type",
    "use_rslora",
}
# These affect only training, or only features that another key enables.
_INERT_KEYS = {
    "auto_mapping",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
}
_FACTOR_PATTERN = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_LAYER_INDEX_PATTERN = re.compile(r"\.layers\.(\d+)\.")


class AdapterConfig:
    """A validated adapter_config.json."""

    def __init__(self, reader: JsonConfigReader) -> None:
        self._reader = reader
        reader.get_choice("peft_type", "LORA", required=True)
        reader.check_value("task_type", "CAUSAL_LM")
        reader.check_value("bias", "none", "all", "lora_only")
        # The other initializations, such as PiSSA and LoftQ, also modify the base weights.
        reader.check_value("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        for key, value in reader.values.items():
            # PEFT writes every option, with a null, false or empty value if it is disabled.
            if value and key not in _IMPLEMENTED_KEYS and key not in _INERT_KEYS:
                reader.raise_unsupported(key, "hotloop merges only plain LoRA and rsLoRA")
        self.base_source = reader.get("base_model_name_or_path")
        if not isinstance(self.base_source, str) or not self.base_source:
            reader.raise_unsupported("base_model_name_or_path", "it must name the base model")
        self.base_revision = reader.get("revision")
        self.ensures_weight_tying = reader.get_bool("ensure_weight_tying")
        self._uses_rslora = reader.get_bool("use_rslora")

    def get_rank(self, module_name: str) -> int:
        section, key = self._find_setting("r", "rank_pattern", module_name)
        return section.get_int(key, default=8)

    def compute_scaling(self, module_name: str) -> float:
        section, key = self._find_setting("lora_alpha", "alpha_pattern", module_name)
        rank = self.get_rank(module_name)
        alpha = section.get_positive_float(key, default=8)
        return alpha / (math.sqrt(rank) if self._uses_rslora else rank)

    def is_saved_module(self, module_name: str) -> bool:
        return module_name.endswith(tuple(self._get_names("modules_to_save")))

    def is_target(self, module_name: str) -> bool:
        """Return whether PEFT would add a LoRA layer to `module_name`."""
        if self.ensures_weight_tying and f"{module_name}.weight" == HEAD_NAME:
            return True
        if self._matches_modules("exclude_modules", module_name):
            return False
        if "target_modules" not in self._reader.values:
            return True  # PEFT's default depends on the architecture
        if not self._matches_modules("target_modules", module_name):
            return False
        indices = self._reader.get("layers_to_transform", [])
        if indices == [] or module_name in self._get_names("target_modules"):
            return True
        match = _LAYER_INDEX_PATTERN.search(module_name)
        indices = indices if isinstance(indices, list) else [indices]
        return match is not None and int(match[1]) in indices

    def _find_setting(
        self, key: str, patterns_key: str, module_name: str
    ) -> tuple[JsonConfigReader, str]:
        """Return the section and key of the first pattern that matches, or else of the default."""
        section = self._reader.get_section(patterns_key)
        for pattern in section.values:
            if self._matches_regex(patterns_key, rf"(.*\.)?({pattern})", module_name):
                return section, pattern
        return self._reader, key

    def _matches_modules(self, key: str, module_name: str) -> bool:
        """A string is a regular expression, and a list holds suffixes."""
        if isinstance(pattern := self._reader.get(key), str):
            return self._matches_regex(key, pattern, module_name)
        return any(f".{module_name}".endswith(f".{name}") for name in self._get_names(key))

    def _matches_regex(self, key: str, pattern: str, module_name: str) -> bool:
        try:
            return re.fullmatch(pattern, module_name) is not None
        except re.error as error:
            self._reader.raise_unsupported(key, f"it is not a valid regular expression: {error}")

    def _get_names(self, key: str) -> list[str]:
        names = self._reader.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self._reader.raise_unsupported(key, "it must be a list of module names")
        return names


class AdapterWeights:
    """An adapter's LoRA deltas and its replacements of whole tensors, by base tensor name."""

    def __init__(
        self,
        config: AdapterConfig,
        tensors: Iterable[tuple[str, Tensor]],
        base_names: Collection[str],
        has_tied_head: bool,
    ) -> None:
        self._deltas: dict[str, LoraDelta] = {}
        self._replacements: dict[str, Tensor] = {}
        factors: dict[str, dict[str, Tensor]] = {}
        unexpected_names = []
        for stored_name, tensor in tensors:
            name = normalize_tensor_name(remove_wrapper_names(stored_name))
            if match := _FACTOR_PATTERN.fullmatch(name):
                module_name, linear_factor, embedding_factor = match.groups()
                name = f"{module_name}.weight"
                factors.setdefault(module_name, {})[linear_factor or embedding_factor] = tensor
                is_expected = (name == EMBEDDING_NAME) == (embedding_factor is not None)
            else:
                name = name.replace(".base_layer.", ".")
                self._replacements[name] = tensor
                is_expected = True
            if not is_expected or name not in base_names:
                unexpected_names.append(stored_name)
        if unexpected_names:
            raise ValueError(
                f"{ADAPTER_WEIGHTS_NAME} has tensors that are neither LoRA factors nor replacements"
                f" of the base model's tensors: {format_names(unexpected_names)}"
            )
        if not factors:
            raise ValueError(f"{ADAPTER_WEIGHTS_NAME} has no LoRA factors")
        for module_name, module_factors in factors.items():
            self._deltas[f"{module_name}.weight"] = _create_delta(
                config, module_name, module_factors
            )
        if has_tied_head:
            self._share_tied_replacement(config)

    def merge_tensor(self, name: str, base_tensor: Tensor) -> Tensor:
        """Return the adapted value of the base checkpoint's tensor `name`."""
        tensor = self._replacements.get(name, base_tensor)
        if tensor.shape != base_tensor.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} in {ADAPTER_WEIGHTS_NAME}, but"
                f" {list(base_tensor.shape)} in the base model"
            )
        deltas = [self._deltas[name]] if name in self._deltas else []
        check_deltas(name, tensor, deltas)
        return merge_deltas(tensor, deltas)

    def _share_tied_replacement(self, config: AdapterConfig) -> None:
        """Replacing one tied weight replaces both, unless `modules_to_save` has untied them."""
        names = (EMBEDDING_NAME, HEAD_NAME)
        is_untied = any(config.is_saved_module(name.removesuffix(".weight")) for name in names)
        if is_untied and not config.ensures_weight_tying:
            return
        for name, other_name in names, reversed(names):
            if name in self._replacements:
                self._replacements.setdefault(other_name, self._replacements[name])


def _create_delta(
    config: AdapterConfig, module_name: str, factors: Mapping[str, Tensor]
) -> LoraDelta:
    if len(factors) != 2:
        raise ValueError(f"{ADAPTER_WEIGHTS_NAME} has only one LoRA factor of {module_name}")
    if not config.is_target(module_name):
        raise ValueError(
            f"{ADAPTER_WEIGHTS_NAME} has LoRA factors of {module_name}, which target_modules,"
            " exclude_modules and layers_to_transform do not select"
        )
    name = f"{module_name}.weight"
    scaling = config.compute_scaling(module_name)
    delta = LoraDelta.from_factors(
        name, factors["A"], factors["B"], scaling, name == EMBEDDING_NAME
    )
    if len(delta.right) != (rank := config.get_rank(module_name)):
        raise ValueError(
            f"the LoRA factors of {module_name} have rank {len(delta.right)}, but r and"
            f" rank_pattern give {rank}"
        )
    return delta
