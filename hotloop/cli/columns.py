"""A record's other columns, which JSON output repeats."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from hotloop.engine.sampling_params import SAMPLING_PARAM_NAMES, format_value

TEMPLATE_KEYS = "tools", "chat_template_kwargs"
# A record's key for each field of `SamplingParams`. Data sets often have a column named "choices".
FIELD_NAMES_BY_KEY = {
    "guided_choice" if name == "choices" else name: name for name in SAMPLING_PARAM_NAMES
}
RECORD_KEYS = {*FIELD_NAMES_BY_KEY, "prompt", "messages", "id", "response_format", *TEMPLATE_KEYS}

_MIN_SIMILARITY = 0.8
_MAX_COMPARED_LENGTH = 64
# Other libraries' names for a record's keys.
_SYNONYMS = {
    "choices": "guided_choice",
    "do_sample": "temperature",
    "enable_thinking": "chat_template_kwargs",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "max_completion_tokens": "max_tokens",
    "max_length": "max_tokens",
    "num_return_sequences": "n",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "top_logprobs": "logprobs",
}


def describe_columns(locations: Mapping[str, str]) -> list[str]:
    """Return a warning per column that resembles a record's key, and one that lists the others.

    `locations` has the location of each column's first use.
    """
    warnings = []
    other_names = []
    for name, location in locations.items():
        if similar_key := _find_similar_key(name):
            warnings.append(
                f"{location}: {format_value(name)} is not a setting, and does not affect the"
                f" request. Did you mean {similar_key!r}?"
            )
        elif name != "custom_id":
            other_names.append(format_value(name))
    if other_names:
        warnings.append(f"not settings, and only copied to JSON output: {', '.join(other_names)}")
    return warnings


def rename_columns(columns: Mapping[str, Any], output_keys: Collection[str]) -> dict[str, Any]:
    """Return `columns`, with the prefix "input_" on each name that is one of `output_keys`."""
    renamed_columns = {}
    for name, value in columns.items():
        output_name = name
        while output_name in output_keys or (output_name != name and output_name in columns):
            output_name = f"input_{output_name}"
        renamed_columns[output_name] = value
    return renamed_columns


def _find_similar_key(name: str) -> str | None:
    name = name[:_MAX_COMPARED_LENGTH].strip().lower()
    similar_keys = difflib.get_close_matches(name, RECORD_KEYS, n=1, cutoff=_MIN_SIMILARITY)
    return _SYNONYMS.get(name) or next(iter(similar_keys), None)
