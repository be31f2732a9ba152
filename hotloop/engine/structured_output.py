"""Structured output: llguidance compiles a request's constraint, and computes its token masks."""

import functools
import json
import threading
from collections.abc import Collection
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop.engine.sampling_params import SamplingParams

_MAX_CACHED_GRAMMARS = 256
_MAX_ERROR_LENGTH = 500

# Where the text is forced, llguidance would allow only the tokenizer's encoding of it. That can be
# a stop token or a special token, neither of which appears in the output text.
_LARK_OPTIONS = '%llguidance {"no_forcing": true}'
# With unbounded whitespace, a model can repeat it until `max_tokens`. The separators are regexes.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class GrammarMatcher:
    """One sample's position in its grammar. Stop tokens are allowed only after a valid output."""

    def __init__(
        self, matcher: Any, matcher_tokenizer: Any, field: str, stop_ids: Collection[int]
    ) -> None:
        self._matcher = matcher
        self._word_count = -(-matcher_tokenizer.vocab_size // 32)
        self._matcher_eos_id = matcher_tokenizer.eos_token
        self._field = field
        self._stop_ids = stop_ids

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def fill_bitmask(self, row: NDArray[np.int32]) -> None:
        if len(row) < self._word_count:  # the tokenizer has ids that the LM head lacks
            full_row = np.empty(self._word_count, np.int32)
            self.fill_bitmask(full_row)
            row[:] = full_row[: len(row)]
            return
        bitmask = row.data.cast("B")  # raises unless `row` is contiguous
        # Several times faster than `compute_bitmask`. llguidance checks the size.
        self._matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        self._check_matcher()

        has_cleared_bit = False
        for token_id in self._matcher_eos_id, *self._stop_ids:
            has_cleared_bit |= _clear_bit(bitmask, token_id)
        if self._matcher.is_accepting():
            for token_id in self._stop_ids:
                _set_bit(bitmask, token_id)
            if not self._stop_ids and not row.any():
                _set_bit(bitmask, self._matcher_eos_id)  # which completes the grammar
        elif has_cleared_bit and not row.any():
            raise ValueError(f"{self._field} cannot continue: only a stop token matches")

    def accept_token(self, token_id: int) -> None:
        if token_id not in self._stop_ids:
            self._matcher.consume_token(token_id)
            self._check_matcher()

    def _check_matcher(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"{self._field} cannot continue: {_format_error(self._matcher)}")


class GrammarCompiler:
    """Compiles each distinct constraint once for one tokenizer. Thread-safe."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._matcher_tokenizer: Any = None  # takes about a second to build, so built on demand
        self._compile_grammar = functools.lru_cache(_MAX_CACHED_GRAMMARS)(_compile_grammar)
        self._lock = threading.Lock()

    def create_matchers(
        self, params: SamplingParams, stop_ids: Collection[int]
    ) -> list[GrammarMatcher]:
        """Return a matcher per sample. An invalid constraint raises ValueError."""
        field = params.constraint_field
        assert field is not None
        # The config of a checkpoint may name an EOS token that its LM head lacks.
        stop_ids = frozenset(token_id for token_id in stop_ids if 0 <= token_id < self._vocab_size)
        source = f"{_convert_to_lark(field, getattr(params, field))}\n{_LARK_OPTIONS}"
        with self._lock:
            if self._matcher_tokenizer is None:
                self._matcher_tokenizer = self._convert_tokenizer(field)
            initial_matcher = self._compile_grammar(self._matcher_tokenizer, field, source)
            return [
                GrammarMatcher(
                    initial_matcher.deep_copy(), self._matcher_tokenizer, field, stop_ids
                )
                for _ in range(params.n)
            ]

    def _convert_tokenizer(self, field: str) -> Any:
        if self._tokenizer is None:
            raise ValueError(f"{field} needs a tokenizer, and this model has none")
        # llguidance never allows the ids in the LM head's padding.
        vocab_size = max(self._vocab_size, max(self._tokenizer.get_vocab().values()) + 1)
        try:
            return _import_llguidance(field).hf.from_tokenizer(self._tokenizer, n_vocab=vocab_size)
        except ValueError as error:
            raise ValueError(f"{field} does not support this model's tokenizer: {error}") from error


def _set_bit(bitmask: memoryview, index: int) -> None:
    bitmask[index // 8] |= 1 << index % 8


def _clear_bit(bitmask: memoryview, index: int) -> bool:
    """Clear a bit, and return whether it was set."""
    bit = bitmask[index // 8] & 1 << index % 8
    bitmask[index // 8] ^= bit
    return bit != 0


def _import_llguidance(field: str) -> ModuleType:
    try:
        import llguidance.hf
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{field} requires {error.name}, from hotloop's `structured` extra. Install it with"
            ' `pip install ".[structured]"` in a clone of hotloop',
            name=error.name,
        ) from error
    return llguidance


def _convert_to_lark(field: str, value: Any) -> str:
    if field == "json_schema":
        options = value.get("x-guidance", {})
        if not isinstance(options, dict):
            raise ValueError('json_schema is invalid: "x-guidance" must be an object')
        schema = {**value, "x-guidance": _JSON_OPTIONS | options}
        return f"start: %json {json.dumps(schema)}"
    if field == "regex":
        if (len(value) - len(value.rstrip("\\"))) % 2:  # `regex_to_lark` would drop it
            raise ValueError("regex is invalid: it ends with an unescaped backslash")
        # Unicode's other digits would surprise a program that parses the output.
        return f"start: /{_import_llguidance(field).regex_to_lark(value, 'd')}/"
    if field == "choices":
        # As one terminal, the choices are exempt from the parser's limit on alternatives.
        return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, value))}"
    return value


def _compile_grammar(matcher_tokenizer: Any, field: str, source: str) -> Any:
    llguidance = _import_llguidance(field)
    matcher = llguidance.LLMatcher(
        matcher_tokenizer,
        llguidance.LLMatcher.grammar_from_lark(source),
        log_level=0,
        limits=llguidance.LLParserLimits(verbose_errors=False),
    )
    matcher.compute_bitmask()  # fails if no text matches
    if matcher.is_error():
        raise ValueError(f"{field} is invalid: {_format_error(matcher)}")
    return matcher


def _format_error(matcher: Any) -> str:
    if matcher.get_error().startswith("NoExtension"):
        return "no token matches"
    return matcher.get_error().removesuffix("<non-verbose/>").strip()[:_MAX_ERROR_LENGTH]
