"""Reading weights as trainers hold them: in wrapped modules, in DTensors and in PEFT layers."""

import re
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hotloop.models.lora import LoraDelta, merge_deltas

# The attributes in which torch.compile, DDP, activation checkpointing and FSDP1 hold a module.
_WRAPPER_NAMES = {"_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PEFT_PREFIX = "base_model.model."
PEFT_TENSOR_PATTERN = re.compile(r"\.(base_layer|lora_\w+|modules_to_save|original_module)\.")


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """A weight that takes memory only while it is used: `base`, gathered, plus `deltas`."""

    base: Tensor
    deltas: tuple[LoraDelta, ...] = ()

    def materialize(self) -> Tensor:
        return merge_deltas(gather_tensor(self.base), self.deltas)


def remove_wrapper_names(name: str) -> str:
    """Return the name that a tensor or a submodule has in the unwrapped model."""
    components = [component for component in name.split(".") if component not in _WRAPPER_NAMES]
    return ".".join(components).removeprefix(_PEFT_PREFIX)


def is_dtensor(value: object) -> bool:
    # The module is slow to import, and no DTensor exists before it is imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def gather_tensor(tensor: Any) -> Tensor:
    """Return the full value of a DTensor, which is a collective, or any other `tensor` as it is."""
    if not is_dtensor(tensor):
        return tensor
    # DTensor's view ops fail in inference mode.
    with torch.inference_mode(False), torch.no_grad():
        # A shard that FSDP2 offloaded to the CPU must return to the device of its process group.
        return tensor.to(tensor.device_mesh.device_type).full_tensor()


def read_module_weights(model: nn.Module) -> dict[str, Tensor | LazyWeight]:
    """Return the weights that the forward pass of `model` applies, without modifying `model`."""
    # With `keep_vars`, tied weights are one object.
    state = model.state_dict(keep_vars=True)
    tensors: dict[str, Any] = {remove_wrapper_names(name): value for name, value in state.items()}
    if len(tensors) != len(state):
        raise ValueError("the module has tensors whose names differ only in wrapper prefixes")
    peft = sys.modules.get("peft")
    if peft is None:
        return tensors
    for wrapped_name, module in model.named_modules(remove_duplicate=False):
        name = remove_wrapper_names(wrapped_name)
        if isinstance(module, peft.PeftModel):
            _check_peft_type(module)
        elif isinstance(module, peft.utils.ModulesToSaveWrapper):
            _select_saved_module(name, module, tensors)
        elif isinstance(module, peft.tuners.lora.Linear | peft.tuners.lora.Embedding):
            _attach_deltas(name, module, tensors, isinstance(module, peft.tuners.lora.Embedding))
        elif isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
            _raise_unsupported(name, f"{type(module).__module__}.{type(module).__name__}")
    return tensors


def _raise_unsupported(name: str, feature: str) -> NoReturn:
    raise ValueError(
        f"{name} uses {feature}, which is not supported: load_weights merges only plain LoRA on"
        " linear and embedding layers"
    )


def _check_peft_type(model: Any) -> None:
    for adapter_name, config in model.peft_config.items():
        if config.peft_type != "LORA":
            peft_type = getattr(config.peft_type, "value", config.peft_type)
            _raise_unsupported(f"the adapter {adapter_name!r}", f"peft_type={peft_type}")


def _pop_submodule_tensors(tensors: dict[str, Any], name: str) -> dict[str, Any]:
    """Remove the tensors of the submodule `name`, and return them by relative name."""
    prefix = f"{name}."
    keys = [key for key in tensors if key.startswith(prefix)]
    return {key.removeprefix(prefix): tensors.pop(key) for key in keys}


def _restore_child_tensors(
    tensors: dict[str, Any], name: str, layer_tensors: dict[str, Any], child_name: str
) -> None:
    """Add the tensors of a PEFT layer's child under `name`, the name of the layer itself."""
    for key, tensor in _pop_submodule_tensors(layer_tensors, child_name).items():
        tensors[f"{name}.{key}"] = tensor


def _select_saved_module(name: str, wrapper: Any, tensors: dict[str, Any]) -> None:
    """Keep the tensors of the copy that a `modules_to_save` wrapper calls."""
    adapter_names = [] if wrapper.disable_adapters else wrapper.active_adapters
    child_name = "original_module"
    if adapter_names and all(adapter in wrapper.modules_to_save for adapter in adapter_names):
        child_name = remove_wrapper_names(f"modules_to_save.{adapter_names[0]}")
    _restore_child_tensors(tensors, name, _pop_submodule_tensors(tensors, name), child_name)


def _attach_deltas(name: str, layer: Any, tensors: dict[str, Any], is_embedding: bool) -> None:
    """Replace the tensors of a LoRA layer by those of its base layer, with the active deltas."""
    layer_tensors = _pop_submodule_tensors(tensors, name)
    _restore_child_tensors(tensors, name, layer_tensors, "base_layer")
    # As in the layer's forward pass: a disabled layer unmerges, and a merged one adds nothing.
    if layer.disable_adapters:
        sign = -1
        adapter_names = layer.merged_adapters
    else:
        sign = 1
        adapter_names = [] if layer.merged else layer.active_adapters
    weight_name = f"{name}.weight"
    key_format = "lora_embedding_{}.{}" if is_embedding else "lora_{}.{}.weight"
    deltas = []
    for adapter in adapter_names:
        if adapter not in (layer.lora_embedding_A if is_embedding else layer.lora_A):
            continue
        if adapter in layer.lora_variant:
            variant_name = type(layer.lora_variant[adapter]).__name__
            _raise_unsupported(name, "use_dora=True" if layer.use_dora[adapter] else variant_name)
        if layer.lora_bias[adapter]:
            _raise_unsupported(name, "lora_bias=True")
        lora_a, lora_b = (
            gather_tensor(layer_tensors[remove_wrapper_names(key_format.format(factor, adapter))])
            for factor in "AB"
        )
        scaling = sign * layer.scaling[adapter]
        deltas.append(LoraDelta.from_factors(weight_name, lora_a, lora_b, scaling, is_embedding))
    if deltas:
        tensors[weight_name] = LazyWeight(tensors[weight_name], tuple(deltas))
