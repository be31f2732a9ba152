"""`load_weights` gathers the DTensors of an FSDP2 trainer, on two gloo ranks."""

import multiprocessing
import weakref
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from hotloop.models import parse_config, random_model
from tests.models.model_helpers import (
    QWEN3_MOE,
    add_lora_adapter,
    assert_parameters_equal,
    create_reference_model,
)

WORLD_SIZE = 2


def create_model(trainer_model, **options):
    config = parse_config(trainer_model.config.to_dict())
    return random_model(config, dtype=torch.float32, **options)


def shard_model(trainer_model, device_type):
    mesh = init_device_mesh(device_type, (dist.get_world_size(),))
    for layer in trainer_model.get_decoder().layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(trainer_model, mesh=mesh)


def check_sharded_load(trainer_model, device_type="cpu", **options):
    expected = create_model(trainer_model, device=device_type, **options)
    expected.load_weights(trainer_model.to(device_type))
    shard_model(trainer_model, device_type)
    # After a forward pass, FSDP2 keeps the root module's parameters unsharded.
    with torch.no_grad():
        trainer_model(torch.tensor([[1, 2]], device=device_type))
    sources = [trainer_model]
    if not hasattr(trainer_model, "peft_config"):
        sources += [trainer_model.state_dict(), trainer_model.named_parameters()]
    for source in sources:
        model = create_model(trainer_model, device=device_type, **options)
        assert model.load_weights(source) == model.get_weight_names()
        assert_parameters_equal(model, expected)


def check_gathers_and_failures():
    trainer_model = create_reference_model(head_dim=8)
    shard_model(trainer_model, "cpu")
    model = create_model(trainer_model)
    tensors = trainer_model.state_dict()
    with pytest.raises(ValueError, match=r"lm_head\.weight must have shape"):
        model.load_weights(tensors | {"lm_head.weight": tensors["model.norm.weight"]})
    assert_parameters_equal(model, create_model(trainer_model))

    full_tensor = DTensor.full_tensor
    gathered_tensors = []

    def record_gather(tensor):
        assert all(reference() is None for reference in gathered_tensors)
        gathered = full_tensor(tensor)
        gathered_tensors.append(weakref.ref(gathered))
        return gathered

    with mock.patch.object(DTensor, "full_tensor", record_gather):
        model.load_weights(trainer_model)
    assert len(gathered_tensors) == len(tensors)

    with (
        mock.patch.object(DTensor, "full_tensor", side_effect=TimeoutError) as failing_gather,
        pytest.raises(RuntimeError, match="call load_weights again"),
    ):
        model.load_weights(trainer_model)
    assert failing_gather.call_count == 1


def run_rank(rank, store_path):
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group(
            "gloo", f"file://{store_path}", timedelta(seconds=120), WORLD_SIZE, rank
        )
    try:
        tied_model = create_reference_model(head_dim=8, vocab_size=97, tie_word_embeddings=True)
        check_sharded_load(tied_model)
        # Each tensor parallel rank discards the other rank's experts, but must gather them too.
        check_sharded_load(create_reference_model("qwen3_moe", **QWEN3_MOE), group=dist.group.WORLD)
        lora_model = add_lora_adapter(
            create_reference_model(head_dim=8), modules_to_save=["lm_head"]
        )
        check_sharded_load(lora_model, quantization="w8a8")
        check_gathers_and_failures()

        reference = create_reference_model(head_dim=8).requires_grad_()
        model = create_model(reference)
        ddp_model = torch.nn.parallel.DistributedDataParallel(reference)
        assert model.load_weights(ddp_model) == model.get_weight_names()
        assert torch.equal(model.head.weight, reference.lm_head.weight)
    finally:
        dist.destroy_process_group()


def test_sharded_weights_load_like_unsharded_ones(tmp_path):
    with ProcessPoolExecutor(WORLD_SIZE, multiprocessing.get_context("spawn")) as executor:
        list(executor.map(run_rank, range(WORLD_SIZE), [tmp_path / "store"] * WORLD_SIZE))


@pytest.mark.gpu
def test_dtensors_load_over_nccl(tmp_path):
    with mock.patch.dict("os.environ", NCCL_SOCKET_IFNAME="lo"):
        dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
        try:
            check_sharded_load(add_lora_adapter(create_reference_model(head_dim=8)), "cuda")
        finally:
            dist.destroy_process_group()
