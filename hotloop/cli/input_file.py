"""The command's input records, from arguments and from plain-text or JSON Lines files."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hotloop.cli.columns import FIELD_NAMES_BY_KEY, RECORD_KEYS, TEMPLATE_KEYS, describe_columns
from hotloop.cli.json_record import normalize_column, parse_json_record, restore_integers
from hotloop.cli.openai_batch import (
    ENVELOPE_KEYS,
    convert_batch_request,
    convert_response_format,
    is_batch_request,
)
from hotloop.cli.terminal import format_error, print_diagnostics
from hotloop.engine.sampling_params import (
    CONSTRAINT_FIELDS,
    SamplingParams,
    format_value,
)

INPUT_FORMATS = "auto", "lines", "jsonl"
MAX_LINE_LENGTH = 2**25  # characters; a prompt of a million tokens takes under a third of that

_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """One input. It has a `prompt`, or `messages`, or the `error` that makes it invalid."""

    location: str  # for diagnostics
    params: SamplingParams
    source_hash: bytes
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)  # "id" and unknown keys
    error: str | None = None


def read_records(
    prompts: Sequence[str], path: str | None, input_format: str, default_params: SamplingParams
) -> list[Record]:
    """Return a record per prompt, then per line of `path`, which is "-" for standard input.

    Invalid records are reported on stderr and kept. A file without a valid one raises ValueError.
    """
    records = [
        Record(f"prompt {number}", default_params, _hash_line("lines", prompt), prompt)
        for number, prompt in enumerate(prompts, 1)
    ]
    if path is not None:
        records += _read_file(path, input_format, default_params)
    return records


def _read_file(path: str, input_format: str, default_params: SamplingParams) -> list[Record]:
    name = "standard input" if path == "-" else path
    if input_format == "auto" and path.lower().endswith(_JSON_SUFFIXES):
        input_format = "jsonl"
    records = []
    with _open_text(path) as file:
        for location, line in _read_lines(file, name):
            if input_format == "auto":
                input_format = "jsonl" if line.lstrip().startswith("{") else "lines"
            records.append(_parse_line(location, line, input_format, default_params))

    errors = [f"{record.location}: {record.error}" for record in records if record.error]
    print_diagnostics(errors, "invalid records")
    if len(errors) == len(records):
        raise ValueError(f"{name} has no valid records" if records else f"{name} has no prompts")
    column_locations: dict[str, str] = {}
    for record in records:
        for column in () if record.error else record.columns:
            if column != "id":
                column_locations.setdefault(column, record.location)
    print_diagnostics(describe_columns(column_locations), "warnings about columns")
    return records


@contextlib.contextmanager
def _open_text(path: str) -> Iterator[io.TextIOWrapper]:
    with contextlib.ExitStack() as stack:
        if path == "-":
            binary_file = sys.stdin.buffer
        else:
            binary_file = stack.enter_context(Path(path).expanduser().open("rb"))
        # Invalid bytes become surrogates, so that they invalidate only their own record.
        file = io.TextIOWrapper(binary_file, encoding="utf-8", errors="surrogateescape")
        stack.callback(file.detach)  # leaves standard input open
        yield file


def _read_lines(file: io.TextIOWrapper, name: str) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each non-blank line."""
    for line_number in itertools.count(1):
        if not (line := file.readline(MAX_LINE_LENGTH + 1)):
            return
        location = f"{name}, line {line_number}"
        line = line.removesuffix("\n")
        if "\0" in line:
            raise ValueError(f"{location}: found a NUL character: save the file as UTF-8 text")
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"{location}: longer than the limit of {MAX_LINE_LENGTH:,} characters")
        line = line.removeprefix("\ufeff")  # concatenated files have a byte order mark each
        if line.strip():
            yield location, line


def _parse_line(
    location: str, line: str, input_format: str, default_params: SamplingParams
) -> Record:
    source_hash = _hash_line(input_format, line)
    columns: dict[str, Any] = {}  # an invalid record keeps those that identify it
    try:
        _check_encoding(line)
        fields: dict[str, Any]
        fields = parse_json_record(line) if input_format == "jsonl" else {"prompt": line}
        if fields.get("id") is not None:
            columns["id"] = normalize_column("id", restore_integers("id", fields["id"]))
        is_batch = is_batch_request(fields)
        for name, value in fields.items():
            if name not in RECORD_KEYS and not (is_batch and name in ENVELOPE_KEYS):
                columns[name] = normalize_column(name, value)
        fields = {key: value for key, value in fields.items() if value is not None}
        if is_batch:
            fields = convert_batch_request(fields)
        prompt = _get_prompt(fields)
        params = _override_params(default_params, fields)
    except (TypeError, ValueError) as error:
        message = format_error(error)
        return Record(location, default_params, source_hash, columns=columns, error=message)
    return Record(
        location,
        params,
        source_hash,
        prompt=prompt,
        messages=fields.get("messages"),
        template_options={key: fields[key] for key in TEMPLATE_KEYS if key in fields},
        columns=columns,
    )


def _hash_line(input_format: str, line: str) -> bytes:
    return hashlib.sha256(f"{input_format}:{line}".encode(errors="surrogatepass")).digest()


def _check_encoding(line: str) -> None:
    try:
        line.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"column {error.start + 1} is not UTF-8: save the file as UTF-8") from None


def _get_prompt(fields: dict[str, Any]) -> str | list[int] | None:
    if ("prompt" in fields) == ("messages" in fields):
        keys = format_value(list(fields))
        raise ValueError(f'a record needs either "prompt" or "messages", and has {keys}')
    prompt = fields.get("prompt")
    if prompt is None or isinstance(prompt, str) or _is_token_ids(prompt):
        return prompt
    if not _is_token_ids(prompt := restore_integers("prompt", prompt)):
        raise TypeError("a prompt must be a string or a list of token ids, one record per line")
    return prompt


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _override_params(params: SamplingParams, fields: dict[str, Any]) -> SamplingParams:
    overrides = {
        name: fields[key] if name in CONSTRAINT_FIELDS else restore_integers(key, fields[key])
        for key, name in FIELD_NAMES_BY_KEY.items()
        if key in fields
    }
    if isinstance(logit_bias := overrides.get("logit_bias"), dict):  # JSON keys are strings
        overrides["logit_bias"] = {
            int(key) if key.isdecimal() else key: bias for key, bias in logit_bias.items()
        }
    constraint_fields = [name for name in CONSTRAINT_FIELDS if name in overrides]
    if "response_format" in fields:
        if constraint_fields:
            raise ValueError(f"response_format and {constraint_fields[0]} are mutually exclusive")
        overrides["json_schema"] = convert_response_format(fields["response_format"])
    if constraint_fields or "response_format" in fields:  # replaces the constraint of a flag
        overrides = dict.fromkeys(CONSTRAINT_FIELDS) | overrides
    return dataclasses.replace(params, **overrides) if overrides else params
