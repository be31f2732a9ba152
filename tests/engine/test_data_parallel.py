"""Four gloo ranks under torchrun. Each runs this module as `MODEL OUTPUT_DIRECTORY`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from hotloop import LLM
from tests.engine.helpers import create_params, create_prompts

OPTIONS = dict(device="cpu", dtype="float32", page_size=4, kv_cache_tokens=256, seed=3)


def run_calls(llm, weights):
    """Return the results of calls that every rank makes, and the logprobs separately."""
    prompts = create_prompts(9, 3, 14, 6, 2)
    completions = llm.generate(prompts, create_params(1, 4, n=2, logprobs=1))
    llm.sleep(1)
    llm.wake_up()
    # Fewer prompts than replicas, with a seed from the LLM.
    completions += llm.chat([dict(role="user", content="a")], create_params(None, 3, logprobs=0))
    stream = llm.submit(prompts[0], create_params(2, 12, logprobs=0))
    llm.sleep(2)
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate(prompts)
    llm.wake_up()
    llm.load_weights(weights)
    completions.append(stream.result())
    fields = "prompt_index", "sample_index", "seed", "token_ids", "text", "finish_reason"
    results = [[getattr(completion, name) for name in fields] for completion in completions]
    return results, [logprob for completion in completions for logprob in completion.logprobs]


def load_checkpoint_weights(model_directory):
    return load_file(Path(model_directory, "model.safetensors"))


def run_rank(model_directory, output_directory):
    weights = load_checkpoint_weights(model_directory)
    outputs = []
    for layout in dict(data_parallel=2, tensor_parallel=2), dict(data_parallel=4):
        with LLM(model_directory, **OPTIONS, **layout, host_cache_tokens=64) as llm:
            replica_index = llm.rank * layout["data_parallel"] // 4
            llm.generate([[1]], create_params(0, 2))
            assert (llm.stats().steps > 0) == (replica_index == 0)
            with pytest.raises(ValueError, match="same prompts"):
                llm.generate([[replica_index]], create_params(0, 1))
            outputs.append(run_calls(llm, weights))
    Path(output_directory, f"{llm.rank}.json").write_text(json.dumps(outputs))


def test_four_ranks_match_one_process(model_directory, tmp_path):
    from tests.engine.test_tensor_parallel import ENV, ROOT, TIMEOUT

    flags = "--nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    torchrun = "-m", "torch.distributed.run", *flags.split(), "--local-addr", "127.0.0.1"
    command = sys.executable, *torchrun, "-m", "tests.engine.test_data_parallel"
    subprocess.run(
        [*command, model_directory, tmp_path], env=ENV, cwd=ROOT, timeout=TIMEOUT, check=True
    )
    with LLM(model_directory, **OPTIONS) as llm:
        expected, expected_logprobs = run_calls(llm, load_checkpoint_weights(model_directory))
    assert len(expected) == 12
    for rank in range(4):
        combined, data_parallel = json.loads((tmp_path / f"{rank}.json").read_text())
        for results, logprobs in combined, data_parallel:
            assert results == expected
            assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
