"""`hotloop generate --data-parallel`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

TIMEOUT = 300
# Several `generate` calls, although the input is small.
PROGRAM = """
import sys
from hotloop import cli
cli.data_parallel.REQUESTS_PER_REPLICA = 1
sys.exit(cli.main())
"""


def test_two_replicas_print_the_output_of_one(run_command, write_input, model_directory):
    records = [
        {"prompt": "a", "n": 3},
        {"prompt": "b", "regex": "("},
        {"messages": [{"role": "user", "content": "c"}], "guided_choice": ["a", "b"]},
        "d",
    ]
    flags = ["--input", write_input(records), "--json", "--seed", "1", "--max-tokens", "4"]
    expected = run_command("generate", *flags).parse_rows()

    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    env = os.environ | dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port), WORLD_SIZE="2")
    flags += ["--model", model_directory, "--device", "cpu", "--kv-cache-tokens", "512"]
    command = [sys.executable, "-c", PROGRAM, "generate", *flags, "--data-parallel", "2"]
    root = Path(__file__).parents[2]
    processes = [
        subprocess.Popen(command, env=env | {"RANK": rank}, cwd=root, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [json.loads(line) for line in outputs[0].splitlines()] == expected
    assert len(expected) == 6 and outputs[1] == b""
    assert [process.returncode for process in processes] == [1, 0]
