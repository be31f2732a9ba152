"""Tensor parallelism in fp32, over gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from hotloop.cli import DEFAULT_MODEL, main
from hotloop.engine.distributed import TensorParallelGroups
from tests.engine import rank_worker
from tests.models.model_helpers import DEEPSEEK, create_reference_model

ROOT = Path(__file__).parents[2]
ENV = os.environ | dict(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
TIMEOUT = 280


def run_two_ranks(scenario, model, output_directory):
    """Return the exit codes. Not through torchrun, which would itself end a surviving rank."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    env = ENV | dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port), WORLD_SIZE="2")
    command = sys.executable, "-m", "tests.engine.rank_worker", scenario, model, output_directory
    processes = [subprocess.Popen(command, env=env | {"RANK": rank}, cwd=ROOT) for rank in "01"]
    try:
        return [process.wait(TIMEOUT) for process in processes]
    finally:
        for process in processes:
            process.kill()


def get_common_result(scenario, model, output_directory):
    assert run_two_ranks(scenario, model, output_directory) == [0, 0]
    results = [json.loads((output_directory / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert results[0] == results[1]
    return results[0]


def test_two_ranks_of_qwen3_match_one(model_directory, tmp_path):
    result = get_common_result("run_dense_scenarios", model_directory, tmp_path)
    generate = rank_worker.generate_with_preemption
    assert result["eager"] == result["compiled"] == generate(model_directory)
    assert result["quantized"] == generate(model_directory, quantization="w8a8")
    assert result["rollouts"] == rank_worker.generate_rollouts(model_directory)
    assert result["updated"][1] == rank_worker.generate_with_weight_update(model_directory)[1]


def test_two_ranks_of_deepseek_match_one(tmp_path):
    model = tmp_path / "model"
    create_reference_model("deepseek_v2", **DEEPSEEK).save_pretrained(model)
    expected = rank_worker.generate_with_preemption(model)
    assert get_common_result("generate_with_preemption", model, tmp_path) == expected


def test_three_ranks_of_smollm2_under_torchrun_match_one(capsys):
    flags = "--device cpu --dtype float32 --kv-cache-tokens 64 --max-tokens 8 --seed 1 --json"
    arguments = ["generate", *flags.split(), "The capital of France is", "Once"]
    torchrun_flags = "--nproc-per-node 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    torchrun = "-m", "torch.distributed.run", *torchrun_flags.split(), "--local-addr", "127.0.0.1"
    command = sys.executable, *torchrun, "-m", "hotloop", *arguments, "--tensor-parallel", "3"
    job = subprocess.run(command, env=ENV, cwd=ROOT, stdout=subprocess.PIPE, timeout=TIMEOUT)
    assert main([*arguments, "--model", DEFAULT_MODEL]) == job.returncode == 0
    assert job.stdout.decode() == capsys.readouterr().out != ""


@pytest.mark.parametrize("scenario", ["fail_in_step", "fail_in_program", "fail_in_weight_update"])
def test_failure_on_one_rank_ends_the_job(model_directory, tmp_path, scenario):
    assert run_two_ranks(scenario, model_directory, tmp_path) == [1, 1]


def test_nccl_group_is_bound_to_the_engines_device():
    device = torch.device("cuda", 2)
    with mock.patch("hotloop.engine.distributed.dist", autospec=False) as dist:
        dist.new_group = mock.create_autospec(torch.distributed.new_group)
        dist.get_world_size.return_value = 2
        dist.get_rank.return_value = 0
        TensorParallelGroups(device)
    dist.new_group.assert_any_call(None, backend="nccl", device_id=device)
