"""Diagnostics on stderr, of bounded length and safe to show on a terminal."""

import re
import sys

MAX_MESSAGE_LENGTH = 1000
MAX_DIAGNOSTIC_COUNT = 10  # of each kind

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret, except tab and newline."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_message(message: str) -> str:
    if len(message) <= MAX_MESSAGE_LENGTH:
        return message
    half_length = MAX_MESSAGE_LENGTH // 2
    return f"{message[:half_length]} [...] {message[-half_length:]}"


def format_error(error: BaseException) -> str:
    """Return the error's message, or its type if it has none, as with `MemoryError()`."""
    return truncate_message(str(error).strip() or type(error).__name__)


def print_diagnostic(message: str) -> None:
    print(f"hotloop: {escape_control_characters(truncate_message(message))}", file=sys.stderr)


def print_diagnostics(messages: list[str], kind: str) -> None:
    for message in messages[:MAX_DIAGNOSTIC_COUNT]:
        print_diagnostic(message)
    if len(messages) > MAX_DIAGNOSTIC_COUNT:
        print_diagnostic(f"and {len(messages) - MAX_DIAGNOSTIC_COUNT} more {kind}")
