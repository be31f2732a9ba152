"""Validation of conversations and chat options, and rendering of the chat template."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from hotloop.engine.sampling_params import SAMPLING_PARAM_NAMES, format_value

Conversation = Sequence[Mapping[str, Any]]

# Accepted even if the template does not read them, so that one program can serve several models.
_STANDARD_OPTIONS = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "date_string",
        "documents",
        "enable_thinking",
        "reasoning_effort",
        "thinking",
        "tools",
    }
)
_MAX_ERROR_LENGTH = 300  # a template's error message may quote the conversation


def resolve_chat_options(tokenizer: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return `apply_chat_template`'s arguments. A keyword without effect raises TypeError."""
    options = dict(keywords)
    variables = options.pop("chat_template_kwargs", None) or {}
    if not isinstance(variables, Mapping):
        raise TypeError(f"chat_template_kwargs must be a mapping, not {type(variables).__name__}")
    if duplicate_names := sorted(options.keys() & variables.keys()):
        raise TypeError(f"{duplicate_names} given both as keywords and in chat_template_kwargs")
    unchecked_names = options.keys() - _STANDARD_OPTIONS
    options.update(variables)

    if tokenizer is None:
        raise ValueError("chat needs a tokenizer with a chat template, and this model has none")
    if not (options.get("chat_template") or getattr(tokenizer, "chat_template", None)):
        raise ValueError("this model's tokenizer has no chat template: pass chat_template=")
    if hasattr(tokenizer, "sanitize_control_tokens"):  # absent from older transformers
        unchecked_names.discard("sanitize_control_tokens")
    if unchecked_names:
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        _reject_keywords(unchecked_names - _find_identifiers(template))
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return options


def _reject_keywords(names: set[str]) -> None:
    if sampling_names := sorted(names & SAMPLING_PARAM_NAMES):
        raise TypeError(
            f"unexpected keyword arguments {sampling_names}: pass sampling parameters as"
            f" sampling_params=SamplingParams({sampling_names[0]}=...)"
        )
    if names:
        raise TypeError(
            f"unexpected keyword arguments {sorted(names)}: the chat template has no such"
            " variables. chat_template_kwargs= passes variables without this check"
        )


@functools.lru_cache(maxsize=16)
def _find_identifiers(template: str) -> frozenset[str]:
    """Return the template's identifiers, except attribute names.

    This uses Jinja's lexer, because parsing needs the extensions that transformers keeps private.
    """
    import jinja2

    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template)]
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is not valid Jinja: {error}") from error
    return frozenset(
        text
        for (_, previous_text), (kind, text) in itertools.pairwise(tokens)
        if kind == "name" and previous_text != "."
    )


def render_conversation(tokenizer: Any, conversation: Any, options: Mapping[str, Any]) -> str:
    """Return the prompt text. Any failure of the template raises ValueError."""
    is_sequence = isinstance(conversation, Sequence)
    if not (is_sequence and conversation and all(map(_is_message, conversation))):
        raise ValueError(
            'a conversation must be a list of {"role": ..., "content": ...}, not'
            f" {format_value(conversation)}"
        )
    text_options = {**options, "tokenize": False}
    text_options.pop("sanitize_control_tokens", None)  # applies to token ids only
    try:
        return tokenizer.apply_chat_template(list(conversation), **text_options)
    except Exception as error:  # a template is a program, and can raise any exception
        reason = f"{type(error).__name__}: {str(error)[:_MAX_ERROR_LENGTH]}"
        raise ValueError(f"the chat template rejected the conversation: {reason}") from error


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    return "role" in message and ("content" in message or "tool_calls" in message)
