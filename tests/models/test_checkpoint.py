"""Checkpoint files are resolved as in transformers, and errors name the file or the tensor."""

import codecs
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hotloop.models import Checkpoint, load_model
from tests.models.model_helpers import (
    QWEN3_MOE,
    assert_logits_match,
    assert_parameters_equal,
    bind_pool,
    compute_paged_logits,
    create_reference_model,
    edit_json,
    edit_tensors,
    save_tensors,
)

UP_PROJ = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
INDEX_NAME = "model.safetensors.index.json"


@pytest.fixture
def directory(tmp_path):
    create_reference_model(head_dim=8).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP_PROJ: None}, f"missing the tensors {UP_PROJ}"),
        ({"model.layers.2.extra": torch.ones(1)}, "unexpected tensor names: model.layers.2.extra"),
        ({"norm.weight": torch.ones(32)}, "model.norm.weight is stored in both"),
        ({UP_PROJ: torch.ones(1, 32)}, rf"{UP_PROJ} must have shape \[48, 32\], got \[1, 32\]"),
        ({UP_PROJ: torch.ones(48, 32, dtype=torch.int8)}, f"{UP_PROJ} must have dtype"),
        ({"model.layers.0.self_attn.kv_scale": torch.ones(())}, "missing model.layers.1.self_at"),
        ({"model.layers.0.self_attn.k_scale": torch.zeros(())}, "k_scale must hold 1 or 2 posit"),
    ],
)
def test_invalid_tensors_are_named(directory, changes, message):
    edit_tensors(directory, changes)
    with pytest.raises((ValueError, TypeError), match=message):
        load_model(directory)


def test_invalid_shards_are_named(tmp_path):
    create_reference_model(head_dim=8).save_pretrained(tmp_path, max_shard_size="20KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    for contents in second.read_bytes()[:-8], b"", b"version https://git-lfs":
        second.write_bytes(contents)
        with pytest.raises(ValueError, match=f"{second.name} is truncated"):
            load_model(tmp_path)
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match=f"in both {first.name} and {second.name}"):
        load_model(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ('{"weight_map": {"a": "../other.safetensors"}}', "inside the checkpoint"),
        ('{"weight_map": {"a": 1}}', "inside the checkpoint"),
        ('{"weight_map": []}', "must be a JSON object"),
        ("{}", "a missing weight_map"),
        ('{"weight_map', "not valid JSON"),
    ],
)
def test_an_invalid_index_is_named(directory, contents, message):
    (directory / "model.safetensors").unlink()
    (directory / INDEX_NAME).write_text(contents)
    with pytest.raises(ValueError, match=f"{INDEX_NAME}.*{message}"):
        load_model(directory)


def test_invalid_sources_are_named(directory):
    with pytest.raises(FileNotFoundError, match="neither a directory nor"):
        Checkpoint(directory / "absent")
    with pytest.raises(TypeError, match="revision must be a string"):
        Checkpoint(directory, revision=1)
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors"):
        load_model(directory)
    for contents in b"{", b"\xff\x00\xfe", b"[" * 1_000_000:
        (directory / "config.json").write_bytes(contents)
        with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
            Checkpoint(directory)
    (directory / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        Checkpoint(directory)


def test_config_files_may_have_a_bom_and_crlf(tmp_path):
    create_reference_model(head_dim=8, eos_token_id=7).save_pretrained(
        tmp_path, max_shard_size="20KB"
    )
    expected = load_model(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_parameters_equal(load_model(tmp_path), expected)
    assert Checkpoint(tmp_path).eos_token_ids == (7,)


def test_weight_files_have_the_precedence_of_transformers(tmp_path):
    sharded, single, explicit = (create_reference_model(seed=seed, head_dim=8) for seed in range(3))
    sharded.save_pretrained(tmp_path, max_shard_size="20KB")
    save_tensors(tmp_path / "model.safetensors", single.state_dict())
    (tmp_path / "weights").mkdir()
    save_tensors(tmp_path / "weights/other.safetensors", explicit.state_dict())
    cases = (None, single), ("weights/other.safetensors", explicit), (INDEX_NAME, sharded)
    for file_name, expected in cases:
        edit_json(tmp_path / "config.json", transformers_weights=file_name)
        assert torch.equal(load_model(tmp_path).head.weight, expected.lm_head.weight)
    for file_name in "../other.safetensors", "pytorch_model.bin":
        edit_json(tmp_path / "config.json", transformers_weights=file_name)
        with pytest.raises(ValueError, match="transformers_weights"):
            load_model(tmp_path)
    edit_json(tmp_path / "config.json", transformers_weights="absent.safetensors")
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    "rename", [lambda name: name.removeprefix("model."), lambda name: f"model.{name}"]
)
def test_the_model_prefix_may_be_missing_or_repeated(directory, rename):
    expected = load_model(directory)
    path = directory / "model.safetensors"
    save_tensors(path, {rename(name): tensor for name, tensor in load_file(path).items()})
    assert_parameters_equal(load_model(directory), expected)


@pytest.mark.parametrize("stored", ["distinct_head", "equal_head", "only_head"])
def test_a_tied_config_treats_a_stored_head_as_transformers_does(directory, stored):
    edit_json(directory / "config.json", tie_word_embeddings=True)
    head = load_file(directory / "model.safetensors")["lm_head.weight"]
    changes = dict(distinct_head={}, equal_head={EMBEDDING: head}, only_head={EMBEDDING: None})
    rope_buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    edit_tensors(directory, changes[stored] | rope_buffer)
    model = load_model(directory)
    assert (model.head.weight is model.embedding) == (stored != "distinct_head")
    assert_logits_match(model, transformers.AutoModelForCausalLM.from_pretrained(directory))


def test_experts_may_be_stored_fused_or_separately(tmp_path):
    reference = create_reference_model("qwen3_moe", **QWEN3_MOE)
    reference.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    separate = load_file(path)
    fused = reference.state_dict()
    fused_name = "model.layers.1.mlp.experts.gate_up_proj"
    assert fused_name in fused and fused_name not in separate
    expected = load_model(tmp_path)
    save_tensors(path, fused)
    assert_parameters_equal(load_model(tmp_path), expected)
    save_tensors(path, fused | separate)
    with pytest.raises(ValueError, match="both separately and fused"):
        load_model(tmp_path)
    save_tensors(path, fused | {fused_name: fused[fused_name].mT.contiguous()})
    with pytest.raises(ValueError, match=rf"{fused_name} must have shape \[8, 48, 32\]"):
        load_model(tmp_path)


def test_generation_config_overrides_the_eos_token_ids(directory):
    edit_json(directory / "config.json", eos_token_id=7)
    assert Checkpoint(directory).eos_token_ids == (7,)
    edit_json(directory / "generation_config.json", eos_token_id=[3, 4])
    assert Checkpoint(directory).eos_token_ids == (3, 4)


def test_kv_scales_are_copied_to_an_fp8_pool(directory):
    assert load_model(directory).kv_scales is None
    scales = {
        "model.layers.0.self_attn.k_scale": torch.tensor([0.5, 0.25]).view(2, 1, 1),
        "model.layers.0.self_attn.v_proj.v_scale": torch.tensor([0.125]),
        "model.layers.1.self_attn.kv_scale": torch.tensor(2.0),
    }
    edit_tensors(directory, scales)
    model = load_model(directory)
    expected = compute_paged_logits(model)
    pool = bind_pool(model, dtype=torch.float8_e4m3fn)
    assert [scale.tolist() for scale in pool.k_scales] == [[0.5, 0.25], [2, 2]]
    assert [scale.tolist() for scale in pool.v_scales] == [[0.125, 0.125], [2, 2]]
    assert 0 < (compute_paged_logits(model, pool=pool) - expected).norm() < 0.1 * expected.norm()
    assert pool.saturated == 0
    pool.v_scales[0].fill_(1e-6)
    compute_paged_logits(model, pool=pool)
    assert pool.saturated > 0


def test_without_the_models_extra_only_random_weights_load(directory):
    program = """if True:
        import sys
        sys.modules.update(transformers=None, safetensors=None, huggingface_hub=None)
        from hotloop.models import Checkpoint, load_model
        print(len(load_model(sys.argv[1], random_weights=True).layers))
        print(Checkpoint(sys.argv[1]).load_tokenizer())
        load_model(sys.argv[1])
    """
    command = [sys.executable, "-c", program, directory]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "2\nNone\n"
    assert 'pip install ".[models]"' in result.stderr.splitlines()[-1]
