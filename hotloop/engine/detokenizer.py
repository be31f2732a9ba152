"""A request's output text: incremental decoding, truncated at the first stop string."""

from collections.abc import Sequence

from hotloop.engine.incremental_decoder import REPLACEMENT_CHARACTER, IncrementalDecoder, Vocabulary


class Detokenizer:
    """Returns text as soon as it is final: complete characters that cannot start a stop string.

    A special token takes part in matching if a stop string contains the whole token, whether or not
    `skip_special_tokens` omits it from the text. A stop string that ends within the first
    `min_tokens` tokens is ordinary text. `stop_reason` is the stop string that matched.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int] = (),
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        skip_special_tokens: bool = True,
    ) -> None:
        self.stop_reason: str | None = None
        self._decoder = IncrementalDecoder(vocabulary, prompt, skip_special_tokens)
        self._special_tokens = vocabulary.special_tokens
        self._stop_strings = stop
        self._min_tokens = min_tokens
        self._skip_special_tokens = skip_special_tokens
        self._token_count = 0
        self._buffer = ""  # text that may be the start of a stop string
        self._buffer_output: list[str] = []  # the output text per character of `_buffer`

    @property
    def stopped(self) -> bool:
        return self.stop_reason is not None

    def append_tokens(self, token_ids: Sequence[int]) -> str:
        """Return the text that `token_ids` make final."""
        if not self._stop_strings:
            return self._decoder.decode_tokens(token_ids)
        return "".join([self._append_token(token_id) for token_id in token_ids if not self.stopped])

    def get_remaining_text(self) -> str:
        """Return the buffered text, for a request that has finished."""
        if self.stopped:
            return ""
        return "".join(self._buffer_output) + self._decoder.get_incomplete_text()

    def _append_token(self, token_id: int) -> str:
        self._token_count += 1
        searched_length = len(self._buffer)
        unbuffered_text = self._buffer_token(token_id)

        matches = []
        if self._token_count > self._min_tokens:
            for stop in self._stop_strings:
                start = max(searched_length - len(stop) + 1, 0)  # a match must end in this token
                if (index := self._buffer.find(stop, start)) >= 0:
                    matches.append((index, stop))
        if matches:
            end, self.stop_reason = min(matches)
        else:
            end = min(_find_partial_match(self._buffer, stop) for stop in self._stop_strings)
        final_text = "".join(self._buffer_output[:end])
        self._buffer = self._buffer[end:]
        del self._buffer_output[:end]
        return unbuffered_text + final_text

    def _buffer_token(self, token_id: int) -> str:
        """Append a token's text to the buffer. Return any output that precedes the buffer."""
        special_text = self._special_tokens.get(token_id, "")
        is_matched = special_text and any(special_text in stop for stop in self._stop_strings)
        special_output = ""
        if special_text and not self._skip_special_tokens:
            # Replacement characters for incomplete bytes may precede the special token's text.
            decoded_text = self._decoder.decode_tokens([token_id])
            special_output = decoded_text.lstrip(REPLACEMENT_CHARACTER)
            text = decoded_text.removesuffix(special_output)
        elif is_matched:
            text = self._decoder.get_incomplete_text()
            self._decoder.discard_incomplete_text()
        else:
            text = self._decoder.decode_tokens([token_id])
        self._buffer += text
        self._buffer_output += text
        if is_matched:
            self._buffer += special_text
            self._buffer_output += [""] * len(special_text)
        if not self._buffer_output:
            return special_output
        self._buffer_output[-1] += special_output
        return ""


def _find_partial_match(text: str, stop: str) -> int:
    """Return the start of the longest suffix of `text` that is a proper prefix of `stop`."""
    index = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
