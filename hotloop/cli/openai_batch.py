"""Conversion of OpenAI's request formats to the keys of a record."""

import json
from typing import Any

from hotloop.cli.columns import FIELD_NAMES_BY_KEY
from hotloop.engine.sampling_params import format_value

ENVELOPE_KEYS = "method", "url", "body"

_CHAT_URL = "/chat/completions"
_COMPLETIONS_URL = "/completions"
_COMMON_KEYS = {*FIELD_NAMES_BY_KEY, "response_format"}
_BODY_KEYS = {
    _CHAT_URL: _COMMON_KEYS | {"messages", "tools", "chat_template_kwargs"},
    _COMPLETIONS_URL: _COMMON_KEYS | {"prompt"},
}
# These do not affect a completion. `--model` selects the model.
_IGNORED_KEYS = {
    "metadata",
    "model",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "stream",
    "stream_options",
    "user",
}
# Each of these is supported only with its default value.
_DEFAULT_VALUES = {"best_of": 1, "echo": False, "parallel_tool_calls": True, "tool_choice": "auto"}


def is_batch_request(fields: dict[str, Any]) -> bool:
    has_prompt = fields.get("prompt") is not None or fields.get("messages") is not None
    return isinstance(fields.get("body"), dict) and not has_prompt


def convert_batch_request(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the body of a batch file's line, with the keys of a record."""
    if misplaced_keys := sorted(fields.keys() & _BODY_KEYS[_CHAT_URL]):
        raise ValueError(f'{format_value(misplaced_keys)} must be inside "body"')
    url = fields.get("url")
    endpoint = url.removeprefix("/v1") if isinstance(url, str) else ""
    if endpoint not in _BODY_KEYS:
        raise ValueError(
            f'"url" must be /v1{_CHAT_URL} or /v1{_COMPLETIONS_URL}, not {format_value(url)}'
        )
    body = {
        key: value
        for key, value in fields["body"].items()
        if value is not None and key not in _IGNORED_KEYS
    }
    for key, default in _DEFAULT_VALUES.items():
        if (value := body.pop(key, default)) != default:
            raise ValueError(f'"{key}" must be {json.dumps(default)}, not {format_value(value)}')
    if endpoint == _CHAT_URL:
        _convert_chat_body(body)
    if unsupported_keys := sorted(body.keys() - _BODY_KEYS[endpoint]):
        raise ValueError(f'"body" has unsupported keys for {url}: {format_value(unsupported_keys)}')
    return body


def convert_response_format(response_format: Any) -> Any:
    """Return the JSON schema that a "response_format" specifies, or None for plain text."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ValueError(
        '"response_format" must be {"type": "text"}, {"type": "json_object"} or {"type":'
        f' "json_schema", "json_schema": {{"schema": ...}}}}, not {format_value(response_format)}'
    )


def _convert_chat_body(body: dict[str, Any]) -> None:
    if "max_completion_tokens" in body:  # replaces the deprecated "max_tokens"
        body["max_tokens"] = body.pop("max_completion_tokens")
    if isinstance(body.get("logprobs"), bool) and body.pop("logprobs"):
        body["logprobs"] = body.pop("top_logprobs", 0)
    if body.pop("top_logprobs", 0):
        raise ValueError('"top_logprobs" requires "logprobs": true')
    if "reasoning_effort" in body:
        variables = body.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            raise TypeError(
                f"chat_template_kwargs must be an object, not {format_value(variables)}"
            )
        body["chat_template_kwargs"] = variables | {
            "reasoning_effort": body.pop("reasoning_effort")
        }
    if isinstance(body.get("messages"), list):
        body["messages"] = [_convert_message(message) for message in body["messages"]]


def _convert_message(message: Any) -> Any:
    """Return a message in the form that chat templates read."""
    if not isinstance(message, dict):
        return message  # `encode_chat` rejects it
    message = {key: value for key, value in message.items() if value is not None}
    if message.get("role") == "developer":  # most templates would drop this role
        message["role"] = "system"
    if isinstance(message.get("content"), list):
        message["content"] = "\n".join(map(_get_part_text, message["content"]))
    if isinstance(message.get("tool_calls"), list):
        message.setdefault("content", "")
        message["tool_calls"] = [_convert_tool_call(call) for call in message["tool_calls"]]
    return message


def _get_part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(f'a part of "content" must be text, not {format_value(part)}')


def _convert_tool_call(call: Any) -> Any:
    """Parse the call's arguments, because a template serializes them itself."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                arguments = json.loads(text or "{}")
            except (ValueError, RecursionError):
                raise ValueError(f'"arguments" is not JSON: {format_value(text)}') from None
            return call | {"function": function | {"arguments": arguments}}
    return call
