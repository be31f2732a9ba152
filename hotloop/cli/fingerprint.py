"""Hashes that identify a job, so that an output file is resumed only by the job that started it."""

import argparse
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import hotloop
from hotloop.cli.arguments import create_sampling_params, get_llm_options
from hotloop.cli.input_file import Record
from hotloop.engine.sampling_params import SamplingParams

_HASH_LENGTH = 12  # hexadecimal digits

# The other `LLM` options affect only speed, memory and rounding. They may change between runs, for
# example after an out-of-memory error.
_OUTPUT_AFFECTING_OPTIONS = (
    "dtype",
    "kv_cache_dtype",
    "max_model_len",
    "quantization",
    "random_weights",
)
_CHECKPOINT_FILE_PATTERNS = "*.safetensors", "*config.json", "tokenizer.*", "chat_template.*"


def compute_fingerprint(options: argparse.Namespace, records: Sequence[Record]) -> dict[str, str]:
    """Return one hash each for the input, the settings and the model."""
    revision = get_llm_options(options).get("revision")
    input_hash = hashlib.sha256(b"".join(record.source_hash for record in records))
    return {
        "input": input_hash.hexdigest()[:_HASH_LENGTH],
        "settings": _hash_json(_get_settings(options)),
        "model": _hash_json(_identify_model(options.model, revision)),
    }


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_HASH_LENGTH]


def _get_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that differ from their defaults, so a new option changes no hash."""
    default_params = dataclasses.asdict(SamplingParams())
    params = dataclasses.asdict(create_sampling_params(options))
    settings = {name: value for name, value in params.items() if value != default_params[name]}
    if "json_schema" in settings:  # the output follows the order of its keys
        settings["json_schema"] = json.dumps(settings["json_schema"])
    for name, value in get_llm_options(options).items():
        if name in _OUTPUT_AFFECTING_OPTIONS and value not in ("auto", False):
            settings[name] = value
    return {**settings, "chat": options.chat}


def _identify_model(model: str, revision: str | None) -> Any:
    """Identify the model's files and, if it is an adapter, those of its base."""
    checkpoint = hotloop.models.Checkpoint(model, revision)
    if checkpoint.base_files is checkpoint.files:
        return _identify_files(checkpoint.files)
    return [_identify_files(checkpoint.files), _identify_files(checkpoint.base_files)]


def _identify_files(files: Any) -> Any:
    """Return a hub model's commit, or the names, sizes and modification times of local files."""
    if files.commit_hash is not None:
        return files.commit_hash
    paths = [path for glob in _CHECKPOINT_FILE_PATTERNS for path in files.directory.glob(glob)]
    return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}
