"""A record's samples, chat options, constraints and other columns, and OpenAI batch files."""

import json

import pytest

from hotloop import SamplingParams
from hotloop.cli.input_file import read_records

MESSAGES = [{"role": "user", "content": "a"}]
SCHEMA = {"enum": [1.0, "b"]}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


@pytest.fixture
def parse_record(write_input):
    def parse_record(fields, **flags):
        path = write_input([{"prompt": "valid"}, fields])
        return read_records([], path, "auto", SamplingParams(**flags))[1]

    return parse_record


def create_batch_line(url="/v1/chat/completions", **body):
    return {"custom_id": "r1", "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_samples_are_printed_in_order(run_command, write_input, llm):
    path = write_input([{"prompt": "a", "n": 3, "id": 7}, {"prompt": ""}, "b"])
    result = run_command("generate", "--input", path, "--json", "--seed", 1, "--n", 2)
    rows = result.parse_rows()
    indices = [(row["prompt_index"], row["sample_index"]) for row in rows]
    assert indices == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0), (2, 1)]
    params = [SamplingParams(n=count, seed=1, max_tokens=4) for count in (3, 2)]
    expected = [completion.token_ids for completion in llm.generate(["a", "b"], params)]
    assert [row["token_ids"] for row in rows if not row["error"]] == expected
    assert [row.get("id") for row in rows[:4]] == [7, 7, 7, None]
    assert result.status == 1 and "2/3 prompts completed" in result.stderr
    assert result.stderr.count("the prompt is empty") == 1


def test_template_options_reach_the_template(run_command, write_input, llm, monkeypatch):
    template = "{{ tools[0].name }} {{ speaker }} {{ messages[0].content }}"
    options = {"tools": [{"name": "f"}], "chat_template_kwargs": {"speaker": 2.0}}
    monkeypatch.setattr(type(llm.tokenizer), "get_chat_template", lambda *args, **kwargs: template)
    records = [{"messages": MESSAGES}, {"prompt": "a"}, {"prompt": [5]}]
    path = write_input([record | options for record in records])
    *rows, error_row = run_command("generate", "--input", path, "--json", "--chat").parse_rows()
    assert [llm.tokenizer.decode(row["prompt_token_ids"]) for row in rows] == ["f 2.0 a"] * 2
    assert "tools and chat_template_kwargs" in error_row["error"]


def test_other_columns_are_copied_unchanged(run_command, write_input):
    columns = {"score": 5.0, "label": None, "meta": {"a": [1]}, "input_text": "c"}
    record = {"prompt": "a", "max_token": 1, "text": "b", "index": 9, "loss": float("nan")}
    path = write_input([record | columns, {"label": "kept", "top_p": 2, "prompt": "a"}])
    result = run_command("generate", "--input", path, "--json", "--ignore-eos")
    row, error_row = result.parse_rows()
    expected = columns | {"max_token": 1, "input_input_text": "b", "input_index": 9, "loss": "NaN"}
    assert json.dumps({key: row[key] for key in expected}) == json.dumps(expected)
    assert len(row["token_ids"]) == 4 and error_row["label"] == "kept"
    assert "line 1: 'max_token' is not a setting" in result.stderr
    assert "line 1: 'index' is a key of the output" in result.stderr


@pytest.mark.parametrize(
    ("column", "key"),
    [
        ("max_token", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("Temperature ", "temperature"),
        ("topP", "top_p"),
        ("N", "n"),
        ("num_return_sequences", "n"),
    ],
)
def test_misspelled_key_is_reported(parse_record, capsys, column, key):
    assert parse_record({"prompt": "a", column: 2}).params == SamplingParams()
    assert f"Did you mean {key!r}?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"regex": "a"}),
        ({"guided_choice": ["b"]}, {"choices": ["b"]}),
        ({"choices": ["b"]}, {"regex": "a"}),
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": RESPONSE_FORMAT}, {"json_schema": SCHEMA}),
    ],
)
def test_constraint_of_a_record_replaces_the_flag(parse_record, fields, expected):
    assert parse_record({"prompt": "a", **fields}, regex="a").params == SamplingParams(**expected)


def test_invalid_schema_fails_only_its_record(run_command, write_input):
    records = [{"prompt": "a", "json_schema": {"type": "text"}}, "a", {"prompt": "a", "regex": "é"}]
    flags = "--json", "--json-schema", '{"const": 7}', "--max-tokens", "none"
    rows = run_command("generate", "--input", write_input(records), *flags).parse_rows()
    assert [row["text"] for row in rows] == ["", "7", "é"]
    assert "json_schema is invalid" in rows[0]["error"]


def test_chat_batch_line(parse_record, capsys):
    call = {"id": "c", "function": {"name": "f", "arguments": '{"x": 1}'}}
    line = create_batch_line(
        messages=[
            {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
        ],
        tools=[{"type": "function"}],
        tool_choice="auto",
        reasoning_effort="low",
        max_completion_tokens=9,
        logprobs=True,
        top_logprobs=2,
        n=3.0,
        stop=None,
        response_format=RESPONSE_FORMAT,
    )
    record = parse_record(line)
    assert record.params == SamplingParams(max_tokens=9, logprobs=2, n=3, json_schema=SCHEMA)
    expected_call = {"id": "c", "function": {"name": "f", "arguments": {"x": 1}}}
    assert record.messages == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [expected_call]},
    ]
    assert record.template_options == {
        "tools": [{"type": "function"}],
        "chat_template_kwargs": {"reasoning_effort": "low"},
    }
    assert record.columns == {"custom_id": "r1"} and capsys.readouterr().err == ""
    assert (
        parse_record(create_batch_line(messages=MESSAGES, logprobs=False)).params.logprobs is None
    )


def test_batch_file_runs(run_command, write_input, llm):
    lines = [
        create_batch_line(messages=MESSAGES),
        create_batch_line("/v1/completions", prompt="a", logprobs=1) | {"custom_id": "r2"},
    ]
    rows = run_command(
        "generate", "--input", write_input(lines), "--json", "--seed", 1
    ).parse_rows()
    params = SamplingParams(seed=1, max_tokens=4)
    expected = llm.chat(MESSAGES, params) + llm.generate("a", params)
    assert [row["text"] for row in rows] == [completion.text for completion in expected]
    assert [row["custom_id"] for row in rows] == ["r1", "r2"] and rows[1]["logprobs"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (create_batch_line("/v1/embeddings", input="a"), '"url" must be'),
        (create_batch_line(prompt="a"), "unsupported keys for /v1/chat/completions: ['prompt']"),
        (create_batch_line(messages=MESSAGES, max_token=1), "['max_token']"),
        (create_batch_line(messages=MESSAGES, tool_choice="required"), '"tool_choice" must be'),
        (create_batch_line(messages=MESSAGES, top_logprobs=2), 'requires "logprobs"'),
        (create_batch_line(messages=MESSAGES) | {"seed": 1}, 'must be inside "body"'),
        (create_batch_line(messages=[{"content": [{"type": "image_url"}]}]), "must be text"),
        (create_batch_line("/v1/completions", prompt="a", echo=True), '"echo" must be false'),
        (create_batch_line(messages=MESSAGES, response_format={}), '"response_format" must be'),
        (
            create_batch_line(messages=MESSAGES, response_format=RESPONSE_FORMAT, regex="a"),
            "response_format and regex are mutually exclusive",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_batch_line_keeps_its_custom_id(parse_record, line, message):
    record = parse_record(line)
    assert message in record.error and record.columns == {"custom_id": "r1"}


def test_record_with_a_prompt_may_have_url_and_body_columns(parse_record):
    columns = {"url": "a", "body": {"seed": 1}}
    record = parse_record({"prompt": "a", **columns})
    assert record.columns == columns and record.params.seed is None
