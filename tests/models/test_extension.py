"""The recipes of docs/adding-a-model.md work, each with one registry entry."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch

from hotloop.models import load_model
from hotloop.models.registry import ARCHITECTURES
from hotloop.quantization.registry import ON_LOAD_METHODS
from tests.models.model_helpers import QWEN3_MOE, assert_logits_match, create_reference_model

GUIDE_PATH = Path(__file__).parents[2] / "docs" / "adding-a-model.md"


@pytest.fixture
def import_example(monkeypatch):
    """Return a function that imports the guide's code block which defines `class_name`."""

    def import_block(class_name):
        blocks = re.findall(r"```python\n(.*?)```", GUIDE_PATH.read_text(), re.DOTALL)
        [source] = [block for block in blocks if f"class {class_name}" in block]
        module = types.ModuleType("guide_example")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        return module

    return import_block


def test_a_post_norm_architecture_matches_transformers(import_example, monkeypatch, tmp_path):
    monkeypatch.setitem(ARCHITECTURES, "exaone4", import_example("PostNormBlock").__name__)
    layer_types = ["full_attention"] * 2
    reference = create_reference_model("exaone4", sliding_window=None, layer_types=layer_types)
    reference.save_pretrained(tmp_path)
    assert_logits_match(load_model(tmp_path), reference)


def test_a_new_quant_method_serves_dense_layers_and_experts(import_example, monkeypatch, tmp_path):
    monkeypatch.setitem(ON_LOAD_METHODS, "e5m2", import_example("E5M2Method").E5M2Method())
    reference = create_reference_model("qwen3_moe", **QWEN3_MOE)
    reference.save_pretrained(tmp_path)
    model = load_model(tmp_path, quantization="e5m2")
    for name, weight in reference.named_parameters():
        if "_proj" in name:
            weight.copy_(weight.to(torch.float8_e5m2))
    assert_logits_match(model, reference)
