import json
from typing import NamedTuple

import pytest

from hotloop import LLM, cli
from tests.text.tiny_tokenizers import save_checkpoint


def reject_constant(literal):
    raise AssertionError(f"{literal} is not valid JSON")


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str

    def parse_rows(self):
        lines = self.stdout.splitlines()
        return [json.loads(line, parse_constant=reject_constant) for line in lines]


@pytest.fixture(scope="package")
def model_directory(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), "byte_level")


@pytest.fixture(scope="package")
def llm(model_directory):
    with LLM(model_directory, device="cpu", kv_cache_tokens=512) as llm:
        yield llm


@pytest.fixture
def run_command(model_directory, capsys):
    def run_command(command, *arguments):
        flags = ["--model", model_directory, "--device", "cpu", "--kv-cache-tokens", 512]
        capsys.readouterr()
        status = cli.main([command, *map(str, [*flags, "--max-tokens", 4, *arguments])])
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def write_input(tmp_path):
    """Write bytes, text or a list of JSON records to a file, and return its path."""

    def write_input(content, name="prompts.txt"):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write_input
