"""Parsing of `--input`."""

import io
import math
import sys

import pytest

from hotloop import SamplingParams
from hotloop.cli import input_file


def read_file(path, input_format="auto"):
    return input_file.read_records([], path, input_format, SamplingParams())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "b"', "not JSON"),
        (b'{"text": "b"}', '"prompt" or "messages"'),
        (b'{"%s": "b"}' % (b"k" * 10**6), '"prompt" or "messages"'),
        (b'{"prompt": 5}', "string or a list"),
        (b'{"prompt": NaN}', "string or a list"),
        (b'{"prompt": "b", "prompt": "c"}', "twice"),
        (b'{"prompt": "b", "temperature": NaN}', "temperature"),
        (b'{"prompt": "b", "seed": %s}' % (b"9" * 10**6), "seed"),
        (b'{"prompt": "b", "stop": [1, "%s"]}' % (b"s" * 10**6), "stop"),
        (b'{"prompt": "caf\xe9"}', "column 16 is not UTF-8"),
        (b"[" * 10**6, "nested"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_invalid_record_is_reported_by_line(write_input, capsys, line, message):
    records = read_file(write_input(b'{"prompt": "a"}\r\n\r\n' + line + b'\n"c"'))
    assert [record.prompt for record in records] == ["a", None, "c"]
    stderr = capsys.readouterr().err
    assert f"line 3: {records[1].error}" in stderr and message in stderr and len(stderr) < 400


def test_diagnostics_are_limited_in_number(write_input, capsys):
    read_file(
        write_input([{"prompt": "a", f"temperature{index}": 0} for index in range(50)] + [{}] * 50)
    )
    stderr = capsys.readouterr().err
    assert "40 more invalid records" in stderr and "40 more warnings about columns" in stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [("a\nb".encode("utf-16"), "line 1: .*UTF-8"), ('{\n"prompt": "a"\n}', "no valid records")],
)
def test_unreadable_file_is_rejected(write_input, content, message):
    with pytest.raises(ValueError, match=message):
        read_file(write_input(content))


def test_long_line_is_rejected_without_reading_it(write_input, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINE_LENGTH", 100)
    assert len(read_file(write_input("a" * 100 + "\r\nb"))) == 2
    stdin = io.TextIOWrapper(io.BytesIO(b"a\n" + b"b" * 10**7))
    monkeypatch.setattr(sys, "stdin", stdin)
    with pytest.raises(ValueError, match="line 2: longer than the limit of 100 characters"):
        read_file("-")
    assert stdin.buffer.tell() < 10**6


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff é\u2028 \r\n\r\n  \r\nb",
        " é\u2028 \rb\r",
        '\ufeff\n {"prompt": " é\u2028 "} \r\n\ufeff"b"\r\n\r\n',
    ],
)
def test_byte_order_marks_and_line_endings(write_input, content, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    for path in write_input(content), "-":
        assert [record.prompt for record in read_file(path)] == [" é\u2028 ", "b"]


def test_input_format_overrides_detection(write_input):
    (record,) = read_file(write_input('{"a": 1}', "a.jsonl"), "lines")
    assert record.prompt == '{"a": 1}'


def test_logit_bias_may_be_negative_infinity(write_input):
    (record,) = read_file(write_input('{"prompt": "a", "logit_bias": {"7": -Infinity}}'))
    assert record.params.logit_bias == {7: -math.inf}
