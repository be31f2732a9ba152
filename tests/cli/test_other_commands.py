"""`hotloop check` and `hotloop bench`."""

import torch

from hotloop import LLM, cli, testing


def test_check_passes_with_random_prompts(run_command):
    result = run_command("check", "--graph-mode", "eager")
    assert result.status == 0
    assert "over 20 tokens" in result.stdout and "PASSED" in result.stdout


def test_check_fails_if_the_runs_differ(run_command, monkeypatch):
    def create_llm(model, graph_mode, **options):
        llm = LLM(model, graph_mode="eager", **options)
        if graph_mode != "eager":
            llm.load_weights({"model.norm.weight": torch.full([32], 2.0)})
        return llm

    monkeypatch.setattr(testing, "LLM", create_llm)
    result = run_command("check", "some text")
    assert result.status == 1 and "FAILED" in result.stdout


def test_check_rejects_a_record_without_a_prompt(run_command, write_input):
    result = run_command("check", "--input", write_input([{"prompt": "a"}, {"messages": []}]))
    assert result.status == 2 and "line 2" in result.stderr


def test_bench_receives_its_arguments(capsys):
    assert cli.main(["bench", "--list", "sample"]) == 0
    assert capsys.readouterr().out.startswith("sample:")
