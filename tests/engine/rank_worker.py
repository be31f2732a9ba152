"""One rank of a job: `python -m tests.engine.rank_worker SCENARIO MODEL OUTPUT_DIRECTORY`."""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch

from hotloop import LLM, SamplingParams
from hotloop.engine import tensor_parallel
from tests.engine.helpers import create_greedy_params, create_params, get_token_ids

OPTIONS = dict(device="cpu", dtype="float32", max_batch_size=4, max_step_tokens=16, page_size=4)


def generate_with_preemption(model, **options):
    """Run greedy, seeded and penalized requests on a pool that preempts and offloads them."""
    prompts = [list(range(3, 21)), list(range(40, 45)), list(range(9, 20))]
    params = [
        create_greedy_params(8),
        create_params(1, 8, top_k=20, logit_bias={5: 2.0}),
        create_params(2, 8, presence_penalty=2.0),
    ]
    with LLM(model, **OPTIONS, kv_cache_tokens=36, host_cache_tokens=64, **options) as llm:
        completions = llm.generate(prompts, params) + llm.generate(prompts, params)
        assert llm.stats().preemptions and llm.stats().prefix_hit_tokens
    return get_token_ids(completions)


def generate_with_weight_update(model, **options):
    """Make calls on every rank, then a request on rank 0 alone."""
    with LLM(model, **OPTIONS, kv_cache_dtype="fp8", **options) as llm:
        unseeded = llm.generate("ab", SamplingParams(max_tokens=5, logprobs=30, stop="never"))
        # With the old FP8 scales, these values would saturate.
        weight = llm.model.embedding.new_tensor(range(256 * 32)).sin().view(256, 32) * 50
        llm.load_weights({"model.layers.0.self_attn.v_proj.weight": weight})
        updated = llm.generate("ab", SamplingParams(max_tokens=5, seed=0))
        assert llm.stats().kv_saturated == 0
        (mismatched,) = llm.generate([llm.rank], SamplingParams(max_tokens=1))
        assert (mismatched.finish_reason == "error") == (llm.rank > 0)
        if llm.rank == 0:
            stream = llm.submit("cd", SamplingParams(max_tokens=120, ignore_eos=True))
            next(stream)
            stream.cancel()
            assert stream.result().finish_reason == "cancelled"
    return [dataclasses.asdict(completion) for completion in unseeded + updated]


def generate_rollouts(model, **options):
    """Return the tokens and the prompt ranks of samples with masks and prompt logprobs."""
    params = [
        SamplingParams(seed=0, n=3, prompt_logprobs=2, max_tokens=4),
        SamplingParams(seed=1, min_tokens=3, logit_bias={256: 50.0}),
    ]
    with LLM(model, **OPTIONS, kv_cache_tokens=64, **options) as llm:
        completions = llm.generate([list(range(3, 24)), [5, 6]], params)
    assert len(completions[0].prompt_ranks) == 21 and len(completions[3].token_ids) == 4
    return [[completion.token_ids, completion.prompt_ranks] for completion in completions]


def run_dense_scenarios(model, **options):
    return dict(
        eager=generate_with_preemption(model, **options),
        quantized=generate_with_preemption(model, quantization="w8a8", **options),
        compiled=generate_with_preemption(model, graph_mode="full", capture_sizes=[4], **options),
        rollouts=generate_rollouts(model, **options),
        updated=generate_with_weight_update(model, **options),
    )


def fail_in_step(model, **options):
    with LLM(model, **OPTIONS, **options) as llm:
        if llm.rank == 1:
            llm.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
        torch.distributed.barrier()
        llm.generate("a")


def fail_in_program(model, **options):
    tensor_parallel._CLOSE_TIMEOUT = 0.1
    with LLM(model, **OPTIONS, **options) as llm:
        if llm.rank == 1:
            raise KeyError
        time.sleep(1)
        llm.generate("a")


def fail_in_weight_update(model, **options):
    """Rank 1 survives a Ctrl-C that came before its writes, while rank 0 has the new weights."""
    with LLM(model, **OPTIONS, **options) as llm:
        if llm.rank == 1:
            llm.model.load_weights = mock.Mock(side_effect=KeyboardInterrupt)
        try:
            llm.load_weights({"model.norm.weight": torch.ones(32)})
        except KeyboardInterrupt:
            assert llm.rank == 1
        llm.generate("a")


if __name__ == "__main__":
    scenario, model, output_directory = sys.argv[1:]
    result = globals()[scenario](model, tensor_parallel=int(os.environ["WORLD_SIZE"]))
    Path(output_directory, f"{os.environ['RANK']}.json").write_text(json.dumps(result))
