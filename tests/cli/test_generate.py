"""`hotloop generate` with output on stdout."""

import re
import shutil
import sys
from unittest import mock

import pytest

from hotloop import SamplingParams, Stream
from hotloop.cli import progress, submission
from hotloop.cli.input_file import read_records


def test_prompts_and_flags(run_command, llm):
    flags = "--seed", 5, "--top-k", 9, "--logit-bias", "65=9,66=9", "--no-prefix-caching"
    params = SamplingParams(seed=5, top_k=9, logit_bias={65: 9, 66: 9}, max_tokens=4)
    result = run_command("generate", *flags, "one", "two")
    completions = llm.generate(["one", "two"], params)
    assert result.stdout == "".join(f"{completion.text}\n" for completion in completions)
    assert result.status == 0 and "2/2" in result.stderr
    (reply,) = llm.chat([{"role": "user", "content": "one"}], params)
    assert run_command("generate", *flags, "--chat", "one").stdout == f"{reply.text}\n"


def test_stdout_keeps_input_order(run_command, write_input, llm, monkeypatch):
    monkeypatch.setattr(submission, "MAX_IN_FLIGHT_REQUESTS", 2)
    messages = [{"role": "user", "content": "c"}]
    records = [
        {"prompt": "a", "max_tokens": 20.0, "id": "first"},
        {"prompt": [1, 2], "max_tokens": 1, "logprobs": 2, "logit_bias": {"7": 50}},
        {"messages": messages, "seed": None, "answer": 4},
        "d",
    ]
    flags = "--json", "--seed", 1, "--ignore-eos"
    result = run_command("generate", "--input", write_input(records), *flags)
    prompts = "a", [1, 2], llm.encode_chat(messages), "d"
    params = [SamplingParams(seed=1, max_tokens=count, ignore_eos=True) for count in (20, 1, 4, 4)]
    expected = [completion.token_ids for completion in llm.generate(prompts, params)]
    rows = result.parse_rows()
    assert [row["token_ids"] for row in rows] == [expected[0], [7], *expected[2:]]
    assert rows[0]["id"] == "first" and len(rows[1]["top_logprobs"][0]) == 2
    assert result.status == 0 and rows[2]["answer"] == 4 and "output: 'answer'" in result.stderr


def test_completions_are_yielded_as_they_finish(llm, write_input):
    path = write_input([{"prompt": "a", "max_tokens": count} for count in (120, 1, 1)])
    records = read_records([], path, "auto", SamplingParams(ignore_eos=True))
    submissions = submission.plan_submissions(records, finished_keys=())
    results = submission.complete_submissions(llm, submissions, False, lambda: None)
    assert [index for (index, _), _ in results] == [1, 2, 0]


def test_progress_counts_records_behind_an_unfinished_one(run_command, monkeypatch):
    enqueue_when_finished = Stream.enqueue_when_finished
    flush = progress.ProgressBar.flush
    streams = []
    queues = []

    def delay_first_stream(stream, finished_streams):
        streams.append(stream)
        queues.append(finished_streams)
        stream.result()
        if len(streams) > 1:
            enqueue_when_finished(stream, finished_streams)

    def flush_and_release_first_stream(progress_bar):
        flush(progress_bar)
        queues[0].put(streams[0])

    monkeypatch.setattr(progress.ProgressBar, "flush", flush_and_release_first_stream)
    monkeypatch.setattr(Stream, "enqueue_when_finished", delay_first_stream)
    monkeypatch.setattr(submission, "IDLE_TIMEOUT_SECONDS", 0.01)
    stderr = run_command("generate", "a", "b", "c", "--max-tokens", 1).stderr
    assert re.search(r" 2/3 requests, [\d,]+ tokens/s, \d\d:\d\d left", stderr)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "b" * 200}, "the prompt is too long"),
        ({"messages": [{"role": "tool", "content": "\x1b" * 10**6}]}, "TemplateError: no tools"),
        ({"messages": [{"role": "tool", "content": 5}]}, "TypeError"),
        ({"messages": "b" * 10**6}, "a conversation must be"),
    ],
    ids=["length", "template_error", "template_type_error", "messages_type"],
)
def test_rejected_record_does_not_stop_the_others(run_command, write_input, record, message):
    path = write_input([{"prompt": "a"}, record | {"id": 7}, "c"])
    result = run_command("generate", "--input", path, "--json", "--ignore-eos")
    rows = result.parse_rows()
    assert [row["finish_reason"] for row in rows] == ["length", "error", "length"]
    assert rows[1]["id"] == 7 and message in rows[1]["error"]
    assert result.status == 1 and "line 2: " in result.stderr and message in result.stderr
    assert len(result.stderr) < 3000 and "\x1b" not in result.stderr


def test_invalid_record_gets_an_error_result(run_command, write_input):
    path = write_input('{"prompt": "a"}\n{"prompt": "b", "top_p": 2, "id": 7}\n{"pro\n"c"')
    result = run_command("generate", "--input", path, "--json", "--ignore-eos")
    rows = result.parse_rows()
    assert [row["finish_reason"] for row in rows] == ["length", "error", "error", "length"]
    assert rows[1]["id"] == 7 and "top_p" in rows[1]["error"]
    assert result.status == 2 and result.stderr.count("line 3: not JSON") == 1


def test_invalid_record_is_reported_before_the_model_loads(run_command, write_input):
    path = write_input('{"prompt": "a"}\n{')
    result = run_command("generate", "--input", path, "--model", "/absent")
    assert (result.status, result.stdout) == (2, "") and "line 2: not JSON" in result.stderr


def test_output_is_strict_json_for_any_id(run_command, write_input):
    expected_ids = {
        "NaN": "NaN",
        '[-Infinity, {"a": 1e999}]': ["-Infinity", {"a": "1e999"}],
        "9" * 400: int("9" * 400),
        "9" * 5000: "9" * 5000,
        '"\\ud800"': "\ud800",
        "false": False,
        "[" * 500 + "]" * 500: None,
    }
    path = write_input("\n".join(f'{{"prompt": "a", "id": {text}}}' for text in expected_ids))
    rows = run_command("generate", "--input", path, "--json").parse_rows()
    assert [row.get("id") for row in rows] == list(expected_ids.values())
    assert [row["error"] for row in rows[:-1]] == [None] * 6 and "nested" in rows[-1]["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "PROMPT"),
        (["--input", "/absent.txt"], "/absent.txt"),
        (["--input", "/dev/null"], "no prompts"),
        (["a", "--output", "/dev/null"], "regular file"),
        (["a", "--top-p", 2], "top_p"),
        (["a", "--page-size", 0], "page_size"),
    ],
)
def test_invalid_arguments(run_command, arguments, message):
    result = run_command("generate", *arguments)
    assert (result.status, result.stdout) == (2, "") and message in result.stderr


def test_error_without_a_message_prints_its_type(run_command):
    with mock.patch("hotloop.LLM", side_effect=MemoryError):
        assert run_command("generate", "a").stderr == "hotloop: MemoryError\n"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_damaged_tokenizer_file_is_named(run_command, model_directory, tmp_path, name):
    path = shutil.copytree(model_directory, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:50])
    result = run_command("generate", "a", "--model", path.parent)
    assert result.status == 2 and name in result.stderr


def test_revision_is_passed_to_the_model(run_command):
    with mock.patch("hotloop.LLM", side_effect=MemoryError) as create_llm:
        run_command("generate", "a", "--revision", "v2")
    assert create_llm.call_args.kwargs["revision"] == "v2"


def test_output_truncated_by_the_kv_cache_is_a_failure(run_command):
    flags = "--kv-cache-tokens", 16, "--max-model-len", 64, "--max-tokens", 40, "--ignore-eos"
    result = run_command("generate", "a", "--json", *flags)
    assert result.parse_rows()[0]["finish_reason"] == "kv_cache_full"
    assert result.status == 1 and "prompt 1: finish_reason is kv_cache_full" in result.stderr


def test_control_characters_are_escaped_on_a_terminal(run_command, llm):
    (escape_id,) = llm.tokenizer.encode("\x1b")
    with mock.patch.object(sys.stdout, "isatty", return_value=True):
        result = run_command("generate", "a", "--logit-bias", f"{escape_id}=99")
    assert result.stdout == r"\x1b" * 4 + "\n"
