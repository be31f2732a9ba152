"""The accepted forms of a prompt, normalized to a string or a sequence of token ids."""

from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from hotloop.engine.sampling_params import CONSTRAINT_FIELDS, SAMPLING_PARAM_NAMES, format_value

Prompt = str | Sequence[int] | Mapping[str, Any]

# In order of precedence: vLLM's token prompts may also carry their text.
_PROMPT_KEYS = "prompt_token_ids", "input_ids", "prompt"
# These sampling parameters share their names with common dataset columns, such as MMLU's choices.
_DATASET_COLUMN_NAMES = {"n", *CONSTRAINT_FIELDS}
# Ignoring one of these would change the result. Other keys, such as dataset columns, are ignored.
_UNSUPPORTED_KEYS = (SAMPLING_PARAM_NAMES - _DATASET_COLUMN_NAMES) | {
    "input_features",
    "inputs_embeds",
    "multi_modal_data",
    "pixel_values",
    "pixel_values_videos",
    "prompt_embeds",
    "sampling_params",
}
_STRING_TYPES = str, bytes, bytearray, memoryview


def split_prompts(prompts: Any) -> list[Any]:
    """Return one prompt, or a batch of them, as a list with one entry per prompt."""
    if isinstance(prompts, Mapping):
        return _read_mapping(prompts)
    if isinstance(prompts, _STRING_TYPES):
        return [prompts]
    if hasattr(prompts, "tolist"):
        return split_prompts(prompts.tolist())
    # Iterating over a table, such as a DataFrame, yields its column names.
    if not isinstance(prompts, Iterable) or hasattr(prompts, "keys"):
        raise TypeError(
            f"prompts must be a prompt or a list of prompts, not {type(prompts).__name__}"
        )
    items = prompts if isinstance(prompts, list) else list(prompts)
    if not (items and isinstance(items[0], Integral)):
        return items
    if isinstance(prompts, Set):
        raise TypeError(f"a prompt's token ids must be ordered, not a {type(prompts).__name__}")
    return [items]


def unwrap_prompt(prompt: Any) -> Any:
    """Return the text or token ids of a mapping, or any other prompt unchanged."""
    if not isinstance(prompt, Mapping):
        return prompt
    prompts = _read_mapping(prompt)
    if len(prompts) != 1:
        raise ValueError(f"expected one prompt, but the mapping is a batch of {len(prompts)}")
    return prompts[0]


def _read_mapping(mapping: Mapping[str, Any]) -> list[Any]:
    key = next((key for key in _PROMPT_KEYS if mapping.get(key) is not None), None)
    if key is None:
        hint = "; pass messages to chat()" if "role" in mapping or "messages" in mapping else ""
        raise TypeError(
            "a mapping prompt needs the key prompt, prompt_token_ids or input_ids, but has"
            f" {format_value(list(mapping))}{hint}"
        )
    if unsupported := sorted(name for name in _UNSUPPORTED_KEYS if mapping.get(name) is not None):
        raise TypeError(
            f"a mapping prompt does not support the keys {unsupported}: prompts are text or token"
            " ids, and sampling parameters belong in SamplingParams"
        )
    prompts = _split_rows(key, mapping[key])
    if key != "prompt" and any(isinstance(prompt, str) for prompt in prompts):
        raise TypeError(f"{key} must contain token ids, not str")
    if key == "prompt" or mapping.get("attention_mask") is None:
        return prompts
    masks = _split_rows("attention_mask", mapping["attention_mask"])
    if len(masks) != len(prompts):
        raise ValueError(f"attention_mask has {len(masks)} rows, but {key} has {len(prompts)}")
    return [_remove_padding(key, prompt, mask) for prompt, mask in zip(prompts, masks, strict=True)]


def _split_rows(key: str, value: Any) -> list[Any]:
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{key} must be a prompt or a batch of them, not {type(value).__name__}")
    return split_prompts(value) or [[]]  # an empty list is one empty prompt


def _remove_padding(key: str, token_ids: Any, mask: Any) -> list[int]:
    if len(mask) != len(token_ids):
        raise ValueError(f"attention_mask has length {len(mask)}, but {key} has {len(token_ids)}")
    if not all(value in (0, 1) for value in mask):
        raise ValueError(f"attention_mask must contain 0 and 1, not {format_value(mask)}")
    return [token_id for token_id, is_attended in zip(token_ids, mask, strict=True) if is_attended]
