"""Private APIs of transformers' `generate`."""

import inspect
import traceback
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

_GENERATE_CODE = inspect.unwrap(GenerationMixin.generate).__code__


def get_withheld_arguments() -> tuple[Any, bool | None]:
    """Return `streamer` and `synced_gpus` from the frame of the enclosing `model.generate` call.

    transformers passes neither to a `custom_generate` function, and no public API exposes them.
    Ignoring them would block the streamer's consumer, or the other ranks, indefinitely.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is _GENERATE_CODE:
            return frame.f_locals["streamer"], frame.f_locals["synced_gpus"]
    raise TypeError("call this as model.generate(..., custom_generate=hotloop.hf.generate)")


def is_user_cache(cache: Any) -> bool:
    """Return whether the caller passed `cache` to `model.generate`, which otherwise creates it."""
    # transformers sets the attribute only on a user's cache, so this accessor cannot raise.
    return getattr(cache, "_is_user_defined", False)


def get_attention_implementation(config: Any) -> str:
    return config._attn_implementation


def overrides_decode_loop(model: Any) -> bool:
    return type(model)._sample is not GenerationMixin._sample


def run_prefill(model: Any, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> Any:
    """Run transformers' prefill, which handles a user's cache and `prefill_chunk_size`."""
    return model._prefill(input_ids, config, model_kwargs)


def update_model_kwargs(model: Any, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the next step's `model_kwargs`: the cache, with a longer mask and position ids."""
    return model._update_model_kwargs_for_generation(outputs, model_kwargs)
