"""Detect user code in a model: hooks, custom modules and overridden methods.

The paged path packs the prompts into one row and replays a CUDA graph instead of running Python.
That is correct only for code that treats tokens independently and keeps no state between steps.
Arbitrary code cannot be verified, so each function is classified by the module that defines it.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import AttentionInterface

from hotloop.compat import torch_internals, transformers_internals

_KNOWN_SOURCE_PREFIXES = (
    "transformers.activations.",
    "transformers.generation.",
    "transformers.integrations.",
    "transformers.modeling_",
    "transformers.pytorch_utils.",
    "transformers.utils.",
    "kernels.",  # transformers uses its decorators if it is installed
    "torch.amp.",
    "torch.utils._contextlib.",  # the `torch.no_grad` decorator
    "accelerate.utils.operations.",  # converts the logits to fp32 under mixed precision
)
_KNOWN_TORCH_CLASSES = (
    nn.Dropout,
    nn.Embedding,
    nn.GELU,
    nn.Identity,
    nn.LayerNorm,
    nn.Linear,
    nn.ReLU,
    nn.RMSNorm,
    nn.SiLU,
    nn.Tanh,
)
_KNOWN_PEFT_CLASSES = (
    "peft.tuners.lora.layer.Embedding",
    "peft.tuners.lora.layer.Linear",
    "peft.utils.other.ModulesToSaveWrapper",
)
# These hooks implement `output_hidden_states` and `enable_input_require_grads`. transformers
# leaves them registered, and they have no effect on the logits.
_INERT_HOOK_SOURCES = "transformers.utils.output_capturing", "transformers.modeling_utils"


def find_user_code(model: Any) -> str | None:
    """Describe the first code in `model` that is not known to be stateless and token-wise."""
    if torch_internals.has_global_forward_hooks():
        return "a global forward hook"
    model_package = type(model.config).__module__.rpartition(".")[0]
    if not model_package.startswith("transformers.models."):
        return f"the custom config class {type(model.config).__name__}"
    prefixes = (*_KNOWN_SOURCE_PREFIXES, f"{model_package}.")
    if not _is_defined_in(model.prepare_inputs_for_generation, prefixes):
        return "a custom prepare_inputs_for_generation"
    implementation = transformers_internals.get_attention_implementation(model.config)
    attention_function = AttentionInterface().get(implementation)  # None for "eager"
    if attention_function is not None and not _is_defined_in(attention_function, prefixes):
        return f"attn_implementation={implementation!r}"
    if not _is_defined_in(get_forward_function(model), prefixes):
        return "a custom forward method"

    known_classes = set()
    for name, module in model.named_modules():
        description = f"module {name!r}" if name else "the model"
        hooks = torch_internals.get_forward_hooks(module)
        if any(_get_source_module(hook) not in _INERT_HOOK_SOURCES for hook in hooks):
            return f"a forward hook on {description}"
        module_class = type(module)
        if module_class not in known_classes and not _is_known_class(module_class, prefixes):
            return f"{description} of class {module_class.__name__}"
        known_classes.add(module_class)
        if module is not model and get_forward_function(module) is not module_class.forward:
            return f"a custom forward method on {description}"
        if vars(module).get("config", model.config) is not model.config:
            return f"a separate config in {description}"
        if vars(module).get("lora_variant"):
            return f"a LoRA variant in {description}"
    return None


def get_forward_function(module: nn.Module) -> Any:
    """Return the unbound function behind `module.forward`, without any `torch.compile` wrapper.

    The result is None if `module.forward` is not a method of `module`.
    """
    if "forward" not in vars(module):
        return type(module).forward
    forward = inspect.unwrap(
        module.forward,
        stop=lambda wrapper: not _get_source_module(wrapper).startswith("torch._dynamo"),
    )
    return forward.__func__ if inspect.ismethod(forward) and forward.__self__ is module else None


def _is_known_class(module_class: type[nn.Module], prefixes: tuple[str, ...]) -> bool:
    if not _is_defined_in(module_class.__call__, (*prefixes, "torch.nn.")):
        return False
    if module_class in _KNOWN_TORCH_CLASSES or module_class.forward is nn.Module.forward:
        return _is_defined_in(module_class.forward, ("torch.nn.",))
    if f"{module_class.__module__}.{module_class.__name__}" in _KNOWN_PEFT_CLASSES:
        return _is_defined_in(module_class.forward, ("peft.",))
    return _is_defined_in(module_class.forward, prefixes)


def _is_defined_in(function: Callable[..., Any] | None, prefixes: tuple[str, ...]) -> bool:
    """Return whether `function`, and each function that it wraps, comes from one of `prefixes`."""
    if not f"{_get_source_module(function)}.".startswith(prefixes):
        return False
    wrapped = getattr(function, "__wrapped__", None)
    return wrapped is None or _is_defined_in(wrapped, prefixes)


def _get_source_module(function: Callable[..., Any] | None) -> str:
    # `functools.wraps` overwrites `__module__`, so only the globals identify a wrapper's source.
    if inspect.isfunction(function) or inspect.ismethod(function):
        return getattr(function, "__globals__", {}).get("__name__", "")
    return type(function).__module__
