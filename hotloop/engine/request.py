"""A request's state. The engine thread writes it, and the request's `Stream` reads it."""

import secrets
import threading
from array import array
from collections import abc
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hotloop.cache import SequenceCache
from hotloop.engine.detokenizer import Detokenizer
from hotloop.engine.logprob_records import LogprobRecords
from hotloop.engine.sampling_params import SamplingParams

# They need a prefill by the engine, or a tokenizer.
_LLM_ONLY_PARAMS = "n", "prompt_logprobs", "json_schema", "regex", "choices", "grammar"


@dataclass
class Sequence:
    """A prefilled request, for `Batcher.register`.

    `history` lists the tokens in `cache`. `next_token` is the model's next input, and `remaining`
    is the maximum number of new tokens.
    """

    request_id: abc.Hashable
    cache: SequenceCache
    history: abc.Sequence[int]
    next_token: int
    remaining: int
    eos_id: int | abc.Collection[int] | None = None
    params: SamplingParams | None = None

    def __post_init__(self) -> None:
        for name in _LLM_ONLY_PARAMS if self.params else ():
            if getattr(self.params, name) != getattr(SamplingParams, name):
                raise ValueError(f"params.{name} needs hotloop.LLM, not a registered sequence")


def create_token_array(name: str, tokens: Any, vocab_size: int) -> "array[int]":
    """Validate a list, array or tensor of token ids, and return an int32 copy."""
    values = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(values, abc.Sequence) or isinstance(
        tokens, str | bytes | bytearray | memoryview
    ):
        raise TypeError(f"{name} must be a list of token ids, not {type(tokens).__name__}")
    if values and isinstance(values[0], bool):
        raise TypeError(f"{name} must contain token ids, not bool")
    try:
        token_ids = array("i", values)
    except TypeError as error:
        raise TypeError(f"{name} must contain token ids: {error}") from None
    except OverflowError:
        raise ValueError(f"{name} has a token id outside the vocabulary of {vocab_size}") from None
    # The unsigned view makes negative ids compare as too large.
    invalid_indices = np.flatnonzero(np.array(token_ids).view(np.uint32) >= vocab_size)
    if len(invalid_indices):
        invalid_id = token_ids[invalid_indices[0]]
        raise ValueError(
            f"{name} has token id {invalid_id}, outside the vocabulary of {vocab_size}"
        )
    return token_ids


class Grammar(Protocol):
    """The state of one request's structured output. Only the engine thread uses it."""

    @property
    def is_complete(self) -> bool:
        """Whether only a stop token can follow."""

    def fill_bitmask(self, row: NDArray[np.int32]) -> None:
        """Write the allowed next tokens to `row`, in the layout of `ops.apply_token_bitmask`."""

    def accept_token(self, token_id: int) -> None: ...


class Request:
    """One sequence to generate. `max_total_tokens` bounds the prompt and the output together.

    Without `create_detokenizer`, the request has no text. `seed` overrides `params.seed`.
    `first_sample` is sample 0 of the same prompt, for samples 1 to n - 1, which follow it in order.

    Readers take no lock, so the order of writes matters: a token is appended after its logprobs and
    text, and `finish_reason` is set last.
    """

    def __init__(
        self,
        tokens: "array[int]",
        params: SamplingParams,
        max_total_tokens: int,
        stop_ids: abc.Collection[int],
        create_detokenizer: abc.Callable[[], Detokenizer] | None = None,
        request_id: abc.Hashable = None,
        *,
        seed: int | None = None,
        prompt_index: int = 0,
        sample_index: int = 0,
        first_sample: "Request | None" = None,
        grammar: Grammar | None = None,
    ) -> None:
        self.request_id = request_id
        self.params = params
        if seed is None:
            seed = secrets.randbits(63) if params.seed is None else params.seed
        self.seed = seed
        self.prompt_index = prompt_index
        self.sample_index = sample_index
        self.first_sample = first_sample
        self.grammar = grammar
        self.use_prefix_cache = False
        self.tokens = tokens  # the prompt, then the output
        self.prompt_length = len(tokens)
        self.max_total_tokens = max_total_tokens
        self.stop_ids = frozenset(stop_ids)
        self.logprobs = LogprobRecords()
        # From the prompt's second token on. The samples of a prompt share them.
        self.prompt_logprobs: LogprobRecords = (
            LogprobRecords() if first_sample is None else first_sample.prompt_logprobs
        )
        self.create_detokenizer = create_detokenizer
        # The engine thread detokenizes only to match stop strings. Otherwise the reader does it.
        self.detokenizer = create_detokenizer() if create_detokenizer and params.stop else None
        self.text_deltas: list[str] = []
        self.error: str | None = None
        self.finish_reason: str | None = None
        self.finished = threading.Event()
        self.waiters: list[Any] = []  # events and futures of readers blocked on the next token
        self.finish_callbacks: list[abc.Callable[[], None]] = []

    @property
    def has_all_prompt_logprobs(self) -> bool:
        return len(self.prompt_logprobs) == self.prompt_length - 1

    def append_token(self, token_id: int) -> bool:
        """Append a sampled token, and return whether it is a stop token or ends a stop string."""
        stopped = token_id in self.stop_ids
        if self.detokenizer and not stopped:
            self.text_deltas.append(self.detokenizer.append_tokens([token_id]))
            stopped = self.detokenizer.stopped
        self.tokens.append(token_id)
        return stopped

    def get_stop_reason(self) -> str | int | None:
        """Return the entry of `params.stop` or `params.stop_token_ids` that ended the request."""
        if self.finish_reason != "stop":
            return None
        if self.tokens[-1] in self.params.stop_token_ids:
            return self.tokens[-1]
        return self.detokenizer.stop_reason if self.detokenizer else None
