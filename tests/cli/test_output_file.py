"""`hotloop generate --output`: appending results, and resuming."""

import json
import operator
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from hotloop.cli.output_file import open_output_file

RECORDS = [{"prompt": prompt, "id": prompt} for prompt in "abc"]
FINGERPRINT = {"input": "0"}


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def run_job(run_command, write_input, output_path):
    def run_job(*flags, records=RECORDS):
        path = write_input(records)
        flags = "--input", path, "--output", output_path, "--seed", 1, "--ignore-eos", *flags
        return run_command("generate", *flags)

    return run_job


def read_sorted_rows(path):
    return sorted(
        map(json.loads, path.read_text().splitlines()),
        key=operator.itemgetter("index", "sample_index"),
    )


def test_rows_are_the_json_output_with_an_index(run_job, run_command, write_input, output_path):
    result = run_job()
    assert (result.status, result.stdout) == (0, "")
    flags = "--input", write_input(RECORDS), "--json", "--seed", 1, "--ignore-eos"
    expected = run_command("generate", *flags).parse_rows()
    assert read_sorted_rows(output_path) == [
        {"index": index, **row, "job": mock.ANY} for index, row in enumerate(expected)
    ]


def test_resuming_computes_only_missing_results(run_job, output_path):
    run_job()
    expected = read_sorted_rows(output_path)
    expected[2]["text"] = "from the first run"
    output_path.write_text(f"{json.dumps(expected[2])}\n{json.dumps(expected[0])[:40]}")
    result = run_job("--max-batch-size", 1, "--dtype", "auto", "--temperature", 1)
    assert result.status == 0 and "3/3 prompts completed" in result.stderr
    assert read_sorted_rows(output_path) == expected


def test_resuming_computes_only_missing_samples(run_job, output_path):
    run_job("--n", 3)
    expected = read_sorted_rows(output_path)
    assert len({row["seed"] for row in expected[:3]}) == 3 and len(expected) == 9
    kept_rows = [expected[index] for index in (1, 3, 4, 5)]
    for row in kept_rows:
        row["text"] = "from the first run"
    output_path.write_text("".join(f"{json.dumps(row)}\n" for row in kept_rows))
    result = run_job("--n", 3)
    assert result.status == 0 and "has 4/9 results" in result.stderr
    assert read_sorted_rows(output_path) == expected


def test_finished_job_keeps_its_status_without_loading_the_model(run_job, output_path):
    records = [*RECORDS, {"prompt": ""}]
    assert run_job(records=records).status == 1
    content = output_path.read_bytes()
    with mock.patch("hotloop.LLM", side_effect=AssertionError):
        assert run_job(records=records).status == 1
    assert output_path.read_bytes() == content


def test_resuming_after_truncation_at_every_byte(output_path):
    result = {"text": "é\n", "finish_reason": "stop"}

    def append_missing_results():
        with open_output_file(str(output_path), FINGERPRINT, [1, 1]) as output_file:
            for index, _ in sorted({(0, 0), (1, 0)} - output_file.finish_reasons.keys()):
                output_file.append_result(index, result)
        return output_path.read_bytes()

    expected = append_missing_results()
    for length in range(len(expected)):
        output_path.write_bytes(expected[:length])
        assert append_missing_results() == expected


def test_changed_job_is_rejected(run_job, output_path, model_directory, tmp_path):
    model_copy = shutil.copytree(model_directory, tmp_path / "model")
    run_job()
    assert run_job("--model", model_copy).status == 0
    os.utime(model_copy / "model.safetensors", ns=(0, 0))
    content = output_path.read_bytes()[:-20]
    output_path.write_bytes(content)
    for part, result in [
        ("input", run_job(records=RECORDS[::-1])),
        ("input", run_job("--input-format", "lines")),
        ("input", run_job("one more prompt")),
        ("settings", run_job("--temperature", 0)),
        ("settings", run_job("--chat")),
        ("settings", run_job("--dtype", "bfloat16")),
        ("model", run_job("--model", model_copy)),
    ]:
        assert result.status == 2 and f"the {part} changed" in result.stderr
    assert output_path.read_bytes() == content


@pytest.mark.parametrize(
    "content",
    [
        "notes without a newline",
        '{"prompt": "a"}\n',
        '{"index": 0, "prompt": "a"}',
        '{"index": 0, "te\n',
        '{"index": 2, "finish_reason": "stop", "job": {"input": "0"}}\n',
        '{"index": 0, "sample_index": 1, "finish_reason": "stop", "job": {"input": "0"}}\n',
        '{"index": 0, "finish_reason": "stop", "job": {"input": "0"}}\n' * 2,
    ],
)
def test_unrelated_or_damaged_file_is_left_unchanged(output_path, content):
    output_path.write_text(content)
    with (
        pytest.raises(ValueError, match=r"results.jsonl, line \d"),
        open_output_file(str(output_path), FINGERPRINT, [1, 1]),
    ):
        pass
    assert output_path.read_text() == content


def test_running_job_locks_the_file_and_resumes_after_sigkill(
    run_command, write_input, model_directory, output_path, tmp_path
):
    model_copy = shutil.copytree(model_directory, tmp_path / "model")
    config = json.loads((model_copy / "config.json").read_text())
    (model_copy / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**16}))
    input_path = write_input([{"prompt": "a", "max_tokens": 60_000}, "b", "c"])
    flags = ["--model", model_copy, "--input", input_path, "--output", output_path, "--ignore-eos"]
    command = [sys.executable, "-m", "hotloop", "generate", *flags, "--max-tokens", "4"]
    with subprocess.Popen([*command, "--device", "cpu"], cwd=Path(__file__).parents[2]) as process:
        try:
            while not output_path.exists() or output_path.read_text().count("\n") < 2:
                assert process.poll() is None
                time.sleep(0.05)
            assert "another job" in run_command("generate", *flags).stderr
        finally:
            process.kill()
    first_rows = read_sorted_rows(output_path)
    assert [row["index"] for row in first_rows] == [1, 2]
    run_command("generate", *flags, "--kv-cache-tokens", 16)  # which ends the long record early
    long_row, *other_rows = read_sorted_rows(output_path)
    assert long_row["index"] == 0 and long_row["token_ids"] and other_rows == first_rows
