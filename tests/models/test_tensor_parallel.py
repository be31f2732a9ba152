"""A tensor parallel model matches the logits of a single process."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hotloop.models import load_model, parse_config, random_model
from hotloop.models.tensor_parallel import TensorParallelGroup
from tests.models.model_helpers import (
    DEEPSEEK,
    QWEN3_MOE,
    TINY,
    assert_logprobs_match_logits,
    compute_paged_logits,
    create_reference_model,
)
from tests.models.msmodelslim_writer import write_msmodelslim_checkpoint

WORLD_SIZE = 3
STEPS = [(3, 1, 2), (1, 1, 1)]
# The vocabulary, the MLPs and the experts are not divisible by WORLD_SIZE.
SIZES = dict(vocab_size=97, hidden_size=48, intermediate_size=50, num_attention_heads=6)
MODELS = {
    "llama": SIZES | dict(num_key_value_heads=3, attention_bias=True, mlp_bias=True),
    "qwen3": SIZES | dict(num_key_value_heads=3, head_dim=8, tie_word_embeddings=True),
    "qwen3_moe": QWEN3_MOE | SIZES | dict(num_key_value_heads=3, head_dim=8),
    "deepseek_v2": DEEPSEEK | SIZES | dict(num_key_value_heads=6, moe_intermediate_size=20),
}


def run_case(directory, quantization, update_path, group):
    """Return the logits and the byte count of this rank's weights."""
    model = load_model(
        directory, quantization=quantization, group=group, random_weights=update_path is not None
    )
    if update_path is not None:
        model.load_weights(torch.load(update_path))
    assert {spec.head_count for spec in model.get_cache_specs()} == {model.config.kv_heads}
    assert_logprobs_match_logits(model)
    return compute_paged_logits(model, STEPS).tolist(), sum(w.nbytes for w in model.parameters())


def check_collectives(tp_group):
    """The functions in `hotloop.compat.collectives` must work eagerly and in a traced graph."""
    matrix = torch.arange(14.0).view(2, 7)
    columns = tp_group.get_shard_range(7)

    def gather_and_sum(shard):
        return tp_group.all_reduce_sum(tp_group.all_gather_columns(shard, 7).contiguous())

    compiled = torch.compile(gather_and_sum, backend="aot_eager", fullgraph=True)
    for function in gather_and_sum, compiled:
        assert torch.equal(function(matrix[:, columns].contiguous()), WORLD_SIZE * matrix)


def run_rank(rank, store_path, cases):
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=WORLD_SIZE)
    try:
        warnings.filterwarnings("error", ".*collectives", FutureWarning)
        check_collectives(TensorParallelGroup(dist.group.WORLD))
        return [run_case(*case, dist.group.WORLD) for case in cases]
    finally:
        dist.destroy_process_group()


def test_each_rank_holds_a_shard_and_matches_a_single_process(tmp_path):
    cases = []
    for model_type, settings in MODELS.items():
        reference = create_reference_model(model_type, **settings)
        float_directory = tmp_path / model_type
        int8_directory = tmp_path / f"{model_type}_int8"
        reference.save_pretrained(float_directory)
        reference.save_pretrained(int8_directory)
        float_tensors = load_file(int8_directory / "model.safetensors")
        write_msmodelslim_checkpoint(float_tensors, int8_directory)
        update_path = None
        if model_type == "qwen3_moe":  # its state dict has fused experts
            update_path = tmp_path / "update.pt"
            torch.save(reference.state_dict(), update_path)
        cases.append((float_directory, None, update_path))
        cases.append((float_directory, "w8a8", None))
        cases.append((int8_directory, None, None))
    with ProcessPoolExecutor(WORLD_SIZE, multiprocessing.get_context("spawn")) as executor:
        futures = [
            executor.submit(run_rank, rank, tmp_path / "store", cases) for rank in range(WORLD_SIZE)
        ]
        results_by_rank = [future.result() for future in futures]
    for case, *results in zip(cases, *results_by_rank, strict=True):
        directory, quantization, _ = case
        expected, total_bytes = run_case(directory, quantization, None, None)
        rank_zero_logits = results[0][0]
        for logits, byte_count in results:
            assert logits == rank_zero_logits, case
            assert byte_count < 0.5 * total_bytes, case
        errors = (torch.tensor(rank_zero_logits) - torch.tensor(expected)).abs().amax(2)
        # Another reduction order can, rarely, round one sequence's activation to another int8.
        is_quantized = quantization is not None or directory.name.endswith("_int8")
        assert (errors.median() if is_quantized else errors.max()) < 1e-4, case


def test_a_world_size_that_does_not_divide_the_heads_is_rejected():
    group = mock.Mock(rank=lambda: 0, size=lambda: 4)
    with pytest.raises(ValueError, match=r"tensor_parallel=4 must divide .*num_key_value_heads=2"):
        random_model(parse_config(TINY | dict(model_type="llama")), group=group)
