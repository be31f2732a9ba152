"""Incremental decoding of token ids, built on the tokenizers library's `DecodeStream`.

`DecodeStream` returns nothing while its text ends in U+FFFD, has no flush, and raises an error when
an invalid byte follows valid byte-fallback tokens. `IncrementalDecoder` covers those three cases.
"""

import codecs
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

REPLACEMENT_CHARACTER = "\ufffd"

# A UTF-8 character has at most 4 bytes, so it starts within the last 4 tokens.
_CONTEXT_TOKEN_COUNT = 4
_MAX_PENDING_STEPS = 16
_ESCAPED_BYTE_TO_REPLACEMENT = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT_CHARACTER)


class Vocabulary:
    """The properties of a transformers tokenizer that decoding needs, shared by all requests."""

    def __init__(self, tokenizer: Any) -> None:
        # None unless the tokenizers library implements the tokenizer.
        self.backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self.special_tokens: dict[int, str]
        if self.backend is None:
            self.decode = tokenizer.decode
            self._size = len(tokenizer)
            special_ids = tokenizer.all_special_ids
            special_texts = tokenizer.convert_ids_to_tokens(special_ids)
            self.special_tokens = dict(zip(special_ids, special_texts, strict=True))
        else:
            self.decode = functools.partial(self.backend.decode, skip_special_tokens=False)
            self.special_tokens = {
                token_id: token.content
                for token_id, token in self.backend.get_added_tokens_decoder().items()
                if token.special
            }
        self.byte_to_token_id = self._find_byte_fallback_tokens(tokenizer)
        self.token_id_to_byte = {
            token_id: bytes([byte]) for byte, token_id in self.byte_to_token_id.items()
        }

    def has_text(self, token_id: int, skip_special_tokens: bool = True) -> bool:
        """Return False for a skipped special token, and for an id in the LM head's padding."""
        if token_id in self.special_tokens:
            return not skip_special_tokens
        if self.backend is None:
            return token_id < self._size
        return self.backend.id_to_token(token_id) is not None

    def _find_byte_fallback_tokens(self, tokenizer: Any) -> dict[int, int]:
        token_ids = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        missing_ids = None, tokenizer.unk_token_id
        byte_to_token_id = {
            byte: token_id for byte, token_id in enumerate(token_ids) if token_id not in missing_ids
        }
        replacement_ids = [byte_to_token_id.get(byte) for byte in REPLACEMENT_CHARACTER.encode()]
        if None in replacement_ids or self.decode(replacement_ids) != REPLACEMENT_CHARACTER:
            return {}
        return byte_to_token_id


class IncrementalDecoder:
    """Decodes the tokens that follow `prompt`, at a constant cost per token.

    Each character is returned by the call that supplies its last byte.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> None:
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._discard_count = 0  # U+FFFD characters to omit from the start of the output
        # Decoders strip the space at the start of a text, so the prompt's end is decoded first.
        prompt_suffix = itertools.islice(
            filter(vocabulary.has_text, reversed(prompt)), _CONTEXT_TOKEN_COUNT
        )
        self._restart_stream(self._prepare_tokens(reversed(list(prompt_suffix))))
        self.discard_incomplete_text()

    def decode_tokens(self, token_ids: Iterable[int]) -> str:
        """Return the characters that `token_ids` complete."""
        text = self._step_stream(self._prepare_tokens(token_ids))
        if len(self._pending_steps) > _MAX_PENDING_STEPS:
            last_steps = self._pending_steps[-_CONTEXT_TOKEN_COUNT:]
            self._restart_stream(list(itertools.chain(*last_steps)))
        while self._discard_count and text.startswith(REPLACEMENT_CHARACTER):
            text = text[1:]
            self._discard_count -= 1
        if text:
            self._discard_count = 0
        return text

    def get_incomplete_text(self) -> str:
        """Return the U+FFFD characters that end the text if no further token follows."""
        buffered_bytes, _ = self._utf8_decoder.getstate()
        text = self._incomplete_text + REPLACEMENT_CHARACTER * len(buffered_bytes)
        return text[self._discard_count :]

    def discard_incomplete_text(self) -> None:
        """Omit the incomplete text from later output, unless later tokens complete a character."""
        self._discard_count += len(self.get_incomplete_text())

    def _prepare_tokens(self, token_ids: Iterable[int]) -> list[int]:
        """Drop tokens without text, and make each run of byte-fallback tokens valid UTF-8.

        The library replaces a whole run with U+FFFD if one of its bytes is invalid or missing. So
        bytes are buffered until their character is complete, and invalid bytes are replaced here.
        """
        vocabulary = self._vocabulary
        text_ids = [
            token_id
            for token_id in token_ids
            if vocabulary.has_text(token_id, self._skip_special_tokens)
        ]
        if not vocabulary.byte_to_token_id:
            return text_ids
        prepared_ids = []
        for token_id in text_ids:
            byte = vocabulary.token_id_to_byte.get(token_id, b"")
            if characters := self._utf8_decoder.decode(byte, final=not byte):
                valid_bytes = characters.translate(_ESCAPED_BYTE_TO_REPLACEMENT).encode()
                prepared_ids += [vocabulary.byte_to_token_id[value] for value in valid_bytes]
            if not byte:
                prepared_ids.append(token_id)
        return prepared_ids

    def _restart_stream(self, context_ids: list[int]) -> None:
        """Start a new stream after `context_ids`, whose text is not returned."""
        self._stream = None
        if self._vocabulary.backend is not None:
            from tokenizers.decoders import DecodeStream  # `Batcher` runs without this package

            self._stream = DecodeStream(skip_special_tokens=False)
        self._context_ids: list[int] = []  # the tokens of the stream's last chunk
        self._pending_steps: list[list[int]] = []  # the tokens of each step since that chunk
        self._returned_length = 0  # characters of the pending steps that were already returned
        self._incomplete_text = ""
        self._step_stream(context_ids)

    def _step_stream(self, token_ids: list[int]) -> str:
        if not token_ids:
            return ""
        vocabulary = self._vocabulary
        start = self._returned_length
        self._pending_steps.append(token_ids)
        pending_ids = list(itertools.chain(*self._pending_steps))
        if self._stream and (chunk := self._stream.step(vocabulary.backend, token_ids)):
            self._context_ids = pending_ids
            self._pending_steps = []
            self._returned_length = 0
            self._incomplete_text = ""
            return chunk[start:]

        # Only the last U+FFFD can still become another character.
        context_length = len(vocabulary.decode(self._context_ids))
        pending_text = vocabulary.decode(self._context_ids + pending_ids)[context_length:]
        complete_text = pending_text.removesuffix(REPLACEMENT_CHARACTER)
        self._returned_length = len(complete_text)
        self._incomplete_text = pending_text[len(complete_text) :]
        return complete_text[start:]
