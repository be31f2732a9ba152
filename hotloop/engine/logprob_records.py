"""Logprobs as packed records, so that a token has no Python object until a reader asks for it.

A record is int32 words: the token's logprob and rank, the cutoff's token id and logit, and then a
(token id, logprob) pair for each top token. Logprobs and logits are the bits of an fp32.
"""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LOGPROB, _RANK, _CUTOFF_TOKEN_ID, _CUTOFF_LOGIT, _HEADER_WORDS = range(5)
_WORD_SIZE = 4


class LogprobLists(NamedTuple):
    """One entry per token. The cutoffs are valid only for processed logprobs."""

    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    ranks: list[int]
    cutoff_token_ids: list[int]
    cutoff_logits: list[float]


def pack_records(
    token_ids: NDArray[Any],
    logprobs: NDArray[np.float32],
    ranks: NDArray[Any],
    cutoff_token_ids: NDArray[Any] | int = -1,
    cutoff_logits: NDArray[np.float32] | float = math.nan,
) -> NDArray[np.int32]:
    """Return a record per row, from the fields of `ops.Logprobs` and the cutoffs."""
    row_count, column_count = token_ids.shape
    words = np.empty((row_count, _HEADER_WORDS + 2 * (column_count - 1)), np.int32)
    floats = words.view(np.float32)
    floats[:, _LOGPROB] = logprobs[:, 0]
    words[:, _RANK] = ranks
    words[:, _CUTOFF_TOKEN_ID] = cutoff_token_ids
    floats[:, _CUTOFF_LOGIT] = cutoff_logits
    words[:, _HEADER_WORDS::2] = token_ids[:, 1:]
    floats[:, _HEADER_WORDS + 1 :: 2] = logprobs[:, 1:]
    return words


def truncate_records(records: NDArray[np.int32], top_count: int) -> list[bytes]:
    """Return each row of `records` with at most `top_count` top tokens."""
    words = np.ascontiguousarray(records[:, : _HEADER_WORDS + 2 * top_count])
    return words.view(f"V{words.shape[1] * _WORD_SIZE}")[:, 0].tolist()


class LogprobRecords:
    """The records of consecutive tokens. Other threads may read while the engine thread writes."""

    __slots__ = "_data", "_record_size"

    def __init__(self) -> None:
        # Readers copy it by slicing: a bytearray that exports its buffer cannot be resized.
        self._data = bytearray()
        self._record_size = 1  # known after the first write, as the vocabulary bounds the top count

    def __len__(self) -> int:
        return len(self._data) // self._record_size

    def append(self, record: bytes) -> None:
        self._record_size = len(record)
        self._data += record

    def write(self, start: int, records: list[bytes]) -> None:
        """Overwrite or append the records from index `start`, which is at most `len(self)`."""
        size = self._record_size = len(records[0])
        self._data[start * size : (start + len(records)) * size] = b"".join(records)

    def get_logprob(self, index: int) -> float:
        offset = index * self._record_size + _LOGPROB * _WORD_SIZE
        return struct.unpack("f", self._data[offset : offset + _WORD_SIZE])[0]

    def unpack(self) -> LogprobLists:
        if not (data := self._data[:]):
            return LogprobLists([], [], [], [], [])
        words = np.frombuffer(data, np.int32).reshape(-1, self._record_size // _WORD_SIZE)
        floats = words.view(np.float32)
        if words.shape[1] == _HEADER_WORDS:
            top_logprobs: list[dict[int, float]] = [{} for _ in range(len(words))]
        else:
            top_ids = words[:, _HEADER_WORDS::2].tolist()
            top_values = floats[:, _HEADER_WORDS + 1 :: 2].tolist()
            top_logprobs = list(map(_create_top_logprobs, top_ids, top_values))
        return LogprobLists(
            logprobs=floats[:, _LOGPROB].tolist(),
            top_logprobs=top_logprobs,
            ranks=words[:, _RANK].tolist(),
            cutoff_token_ids=words[:, _CUTOFF_TOKEN_ID].tolist(),
            cutoff_logits=floats[:, _CUTOFF_LOGIT].tolist(),
        )


def _create_top_logprobs(token_ids: list[int], logprobs: list[float]) -> dict[int, float]:
    """Map the ids to their descending logprobs, without the -inf ones."""
    if logprobs[-1] == -math.inf:
        logprobs = logprobs[: logprobs.index(-math.inf)]
    return dict(zip(token_ids, logprobs, strict=False))
