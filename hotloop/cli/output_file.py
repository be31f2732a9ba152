"""The file of `--output`: an append-only JSON Lines log of results, from which a job resumes."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

SampleKey = tuple[int, int]  # the record's index, and the sample's

_LINE_PREFIX = b'{"index": '


class OutputFile:
    """Each line holds a record's index, the result of one sample and the job's fingerprint.

    `sample_counts` has each record's `n`.
    """

    def __init__(
        self, file: BinaryIO, fingerprint: Mapping[str, str], sample_counts: Sequence[int]
    ) -> None:
        self.finish_reasons: dict[SampleKey, str] = {}  # of earlier runs' results
        self._file = file
        self._fingerprint = fingerprint
        self._sample_counts = sample_counts
        self._read_results()

    def append_result(self, index: int, result: Mapping[str, Any]) -> None:
        line = json.dumps({"index": index, **result, "job": self._fingerprint})
        self._file.write(f"{line}\n".encode())
        self._file.flush()

    def _read_results(self) -> None:
        """Validate the existing lines, and only then remove a partially written last line."""
        file = self._file
        file.seek(0)
        line_number = 0
        # The prefix is read first, which rejects an unrelated file without reading a long line.
        while prefix := file.readline(len(_LINE_PREFIX)):
            line_number += 1
            location = f"{file.name}, line {line_number}"
            if prefix.isspace() and prefix.endswith(b"\n"):
                continue
            if not _LINE_PREFIX.startswith(prefix):
                raise _create_invalid_line_error(location)
            line = prefix + file.readline()
            is_terminated = line.endswith(b"\n")
            try:
                result = json.loads(line)
            except (ValueError, RecursionError):
                if is_terminated:
                    raise _create_invalid_line_error(location) from None
                file.truncate(file.tell() - len(line))
                break
            self._add_result(location, result)
            if not is_terminated:
                file.write(b"\n")
        file.seek(0, os.SEEK_END)

    def _add_result(self, location: str, result: dict[str, Any]) -> None:
        fingerprint = result.get("job")
        if not isinstance(fingerprint, dict) or "finish_reason" not in result:
            raise _create_invalid_line_error(location)
        changed_parts = [
            part for part, digest in self._fingerprint.items() if fingerprint.get(part) != digest
        ]
        if changed_parts:
            raise ValueError(
                f"{location}: cannot resume, because the {' and '.join(changed_parts)} changed"
                " since this result was written. Repeat the original command, or pass another"
                " --output"
            )
        index = result["index"]
        sample_index = result.get("sample_index", 0)
        if not (
            _is_index(index, len(self._sample_counts))
            and _is_index(sample_index, self._sample_counts[index])
        ):
            raise _create_invalid_line_error(location)
        if (index, sample_index) in self.finish_reasons:
            raise ValueError(
                f"{location}: a second result for index {index}, sample_index {sample_index}."
                " Delete one of them"
            )
        self.finish_reasons[index, sample_index] = result["finish_reason"]


@contextlib.contextmanager
def open_output_file(
    name: str, fingerprint: Mapping[str, str], sample_counts: Sequence[int]
) -> Iterator[OutputFile]:
    """Open or create the file, and hold an exclusive lock on it."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_file():
        raise ValueError(f"--output must be a regular file, and {name} is not")
    with path.open("a+b") as file:
        try:  # the kernel releases this lock when the process exits, even on SIGKILL
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is writing to {name}") from None
        yield OutputFile(file, fingerprint, sample_counts)


def _is_index(value: Any, count: int) -> bool:
    return type(value) is int and 0 <= value < count


def _create_invalid_line_error(location: str) -> ValueError:
    return ValueError(
        f"{location}: not a result of `hotloop generate --output`. Pass another --output, or delete"
        " the line if it is damaged"
    )
