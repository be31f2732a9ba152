"""Random weights depend on the seed, and are sensitive enough to expose an injected fault."""

import pytest
import torch

from hotloop.models import parse_config, random_model
from tests.models.model_helpers import TINY, compute_paged_logits, drop_kv_writes


@pytest.mark.parametrize("tied", [False, True])
def test_a_dropped_kv_write_changes_the_logits(tied):
    values = TINY | dict(model_type="qwen3", hidden_size=1024, tie_word_embeddings=tied)
    model = random_model(parse_config(values), dtype=torch.float32)
    expected = compute_paged_logits(model)
    with drop_kv_writes(model.layers[1]):
        assert (compute_paged_logits(model) - expected).abs().max() > 0.15


def test_values_depend_on_the_seed_and_name_but_not_on_the_dtype():
    config = parse_config(TINY | dict(model_type="qwen2", hidden_size=256))
    model = random_model(config, dtype=torch.float32)
    bf16_weights = random_model(config, dtype=torch.bfloat16).state_dict()
    other_seed_weights = random_model(config, dtype=torch.float32, seed=1).state_dict()
    for name, weight in model.state_dict().items():
        assert torch.equal(weight.bfloat16(), bf16_weights[name])
        assert not torch.equal(weight, other_seed_weights[name])
    assert model.embedding.std().item() == pytest.approx(1.0, rel=0.05)
    assert model.layers[0].mlp.down.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert not torch.equal(model.layers[0].mlp.down.weight, model.layers[1].mlp.down.weight)
