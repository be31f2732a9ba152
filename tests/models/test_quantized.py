"""W8A8 checkpoints of both formats, and quantization on load.

An input that differs in its last bit can round to another int8. Layers are therefore compared on
equal inputs with a tight tolerance, and complete models with a loose one.
"""

import functools

import pytest
import torch
from safetensors.torch import load_file

from hotloop.models import load_model, parse_config, random_model
from hotloop.quantization import LinearWeights
from tests.models.model_helpers import (
    DEEPSEEK,
    MISTRAL,
    QWEN3_MOE,
    TINY,
    assert_parameters_equal,
    bind_pool,
    compute_paged_logits,
    compute_reference_logits,
    create_batch,
    create_reference_model,
    edit_json,
    save_tensors,
)
from tests.models.msmodelslim_writer import DESCRIPTION_NAME, write_msmodelslim_checkpoint

MODELS = {
    "llama": dict(mlp_bias=True),
    "qwen2": {},
    "qwen3": dict(head_dim=16, tie_word_embeddings=True),
    "qwen3_moe": QWEN3_MOE,
    "deepseek_v2": DEEPSEEK,
}
WEIGHTS = dict(num_bits=8, type="int", symmetric=True, strategy="channel")
DYNAMIC = dict(num_bits=8, type="int", symmetric=True, strategy="token", dynamic=True)
STATIC = dict(num_bits=8, type="int", symmetric=True, strategy="tensor")
DOWN_PROJ = "model.layers.1.mlp.experts.2.down_proj"
O_PROJ = "model.layers.0.self_attn.o_proj"


def apply_projection(projection_slice, x):
    layer = projection_slice.layer
    x = x.to(layer.weight.device)
    if layer.has_experts:
        expert_ids = torch.full((len(x), 1), projection_slice.matrix_index, device=x.device)
        y = layer(x, expert_ids)[:, 0]
    else:
        y = layer(x)
    return y.narrow(1, projection_slice.row_offset, projection_slice.projection.output_size).cpu()


def get_int8_projections(model):
    """Return a function for each int8 projection, by its name in the checkpoint."""
    return {
        projection_slice.projection.name: functools.partial(apply_projection, projection_slice)
        for layer in model.modules()
        if isinstance(layer, LinearWeights) and layer.weight.dtype == torch.int8
        for matrix_index in range(layer.matrix_count)
        for projection_slice in layer.iterate_slices(matrix_index)
    }


def assert_quantization_error_is_small(model, reference):
    """Check the median over rows, because rounding can change a token's experts."""
    expected = compute_reference_logits(reference)
    errors = (compute_paged_logits(model).cpu() - expected).norm(dim=2) / expected.norm(dim=2)
    assert 1e-3 < errors.median() < 0.1


def save_float_checkpoint(model_type, directory, **settings):
    """Return the transformers model and its checkpoint's tensors."""
    reference = create_reference_model(model_type, **MODELS.get(model_type, {}) | settings)
    reference.save_pretrained(directory)
    return reference, load_file(directory / "model.safetensors")


def create_module_tree(tensors):
    """Return modules with the checkpoint's names. In transformers, experts are not `Linear`s."""
    root = torch.nn.Module()
    for name in sorted(name.removesuffix(".weight") for name in tensors if "weight" in name):
        *parent_names, leaf_name = name.split(".")
        parent = root
        for parent_name in parent_names:
            if not hasattr(parent, parent_name):
                parent.add_module(parent_name, torch.nn.Module())
            parent = getattr(parent, parent_name)
        weight = tensors[f"{name}.weight"]
        if weight.dim() == 2 and leaf_name not in ("embed_tokens", "gate"):
            output_size, input_size = weight.shape
            leaf = torch.nn.Linear(input_size, output_size, bias=f"{name}.bias" in tensors)
        else:
            leaf = torch.nn.Module()
            leaf.weight = torch.nn.Parameter(torch.empty_like(weight))
        parent.add_module(leaf_name, leaf)
    root.load_state_dict(tensors)
    return root.requires_grad_(False)


@pytest.mark.parametrize("model_type", MODELS)
def test_compressed_tensors_layers_match_the_package(model_type, tmp_path, device):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    reference, tensors = save_float_checkpoint(model_type, tmp_path)
    groups = {
        "Linear": (WEIGHTS, DYNAMIC),
        r"re:.*\.0\.self_attn": (WEIGHTS | dict(strategy="tensor"), STATIC),
        r"re:.*layers\.1\.mlp": (WEIGHTS, STATIC | dict(symmetric=False)),
    }
    config = QuantizationConfig(
        config_groups={
            f"group_{i}": dict(targets=[target], weights=weights, input_activations=inputs)
            for i, (target, (weights, inputs)) in enumerate(groups.items())
        },
        ignore=["model.layers.1.self_attn.k_proj", r"re:.*layers\.2\.mlp\.experts\.3\."],
    )
    tree = create_module_tree(tensors)
    apply_quantization_config(tree, config)
    cases = {}
    for name, module in tree.named_modules():
        scheme = getattr(module, "quantization_scheme", None)
        if scheme is None:
            continue
        reduction = dict(dim=1, keepdim=True) if scheme.weights.strategy == "channel" else {}
        minimum, maximum = module.weight.aminmax(**reduction)
        module.weight_scale.copy_(calculate_qparams(minimum, maximum, scheme.weights)[0])
        if not scheme.input_activations.dynamic:
            # Some merged projections and some experts get a scale of their own.
            input_maximum = 7.0 if "v_proj" in name or "experts.2" in name else 6.0
            scale, zero_point = calculate_qparams(
                torch.tensor(-5.0), torch.tensor(input_maximum), scheme.input_activations
            )
            module.input_scale.copy_(scale)
            module.input_zero_point.copy_(zero_point)
        x = 3 * torch.randn(5, module.in_features)
        cases[name] = (x, module(x[None])[0])
    compressor = package.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    save_tensors(tmp_path / "model.safetensors", tree.state_dict())
    compressor.update_config(tmp_path)

    model = load_model(tmp_path, device)
    projections = get_int8_projections(model)
    assert projections.keys() == cases.keys()
    for name, (x, expected) in cases.items():
        torch.testing.assert_close(projections[name](x), expected, atol=1e-4, rtol=0, msg=name)
    assert_quantization_error_is_small(model, reference)


@pytest.mark.parametrize("model_type", MODELS)
def test_msmodelslim_layers_match_their_formulas(model_type, tmp_path, device):
    reference, tensors = save_float_checkpoint(model_type, tmp_path)
    reference_functions = write_msmodelslim_checkpoint(tensors, tmp_path)
    model = load_model(tmp_path, device)
    projections = get_int8_projections(model)
    assert projections.keys() == reference_functions.keys()
    for name, function in reference_functions.items():
        x = 4 * torch.randn(5, tensors[f"{name}.weight"].shape[1])
        torch.testing.assert_close(projections[name](x), function(x), atol=1e-4, rtol=0, msg=name)
    assert_quantization_error_is_small(model, reference)


@pytest.mark.parametrize("model_type", [*MODELS, "mistral"])
def test_float_weights_are_quantized_on_load_and_on_update(model_type, tmp_path, device):
    settings = MODELS.get(model_type, MISTRAL)
    reference, tensors = save_float_checkpoint(model_type, tmp_path, **settings)
    model = load_model(tmp_path, device, quantization="w8a8")
    expected_names = {
        name.removesuffix(".weight")
        for name in tensors
        if name.endswith(("proj.weight", "mqa.weight")) and "kv_b_proj" not in name
    }
    assert get_int8_projections(model).keys() == expected_names
    assert_quantization_error_is_small(model, reference)
    new_reference = create_reference_model(model_type, seed=1, **settings)
    model.load_weights(new_reference.state_dict())
    assert_quantization_error_is_small(model, new_reference)


def merge_msmodelslim_shards(directory):
    """Delete the shards and their index, and return their tensors."""
    tensors = {}
    for path in list(directory.glob("quant_model_weight*")):
        if path.suffix == ".safetensors":
            tensors |= load_file(path)
        path.unlink()
    return tensors


def test_layers_with_different_static_scales_share_one_trace(tmp_path):
    _, float_tensors = save_float_checkpoint("qwen3_moe", tmp_path, mlp_only_layers=[])
    write_msmodelslim_checkpoint(float_tensors, tmp_path)
    tensors = merge_msmodelslim_shards(tmp_path)
    tensors[f"{O_PROJ}.input_scale"] = torch.tensor([0.125])
    save_tensors(tmp_path / "quant_model_weight.safetensors", tensors)
    model = load_model(tmp_path)
    batch = create_batch([bind_pool(model).new_sequence()], [[1, 2]], model.device)
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(
        lambda layer, hidden: layer(hidden, batch), backend=record_graph, fullgraph=True
    )
    hidden = model.embed(batch)
    for layer in model.layers:
        assert torch.equal(compiled(layer, hidden), layer(hidden, batch))
    assert len(graphs) == 1


def test_the_msmodelslim_description_may_have_a_type_suffix(tmp_path):
    write_msmodelslim_checkpoint(save_float_checkpoint("llama", tmp_path)[1], tmp_path)
    expected = load_model(tmp_path)
    description = (tmp_path / DESCRIPTION_NAME).rename(
        tmp_path / "quant_model_description_w8a8_dynamic.json"
    )
    assert_parameters_equal(load_model(tmp_path), expected)
    assert get_int8_projections(load_model(tmp_path, random_weights=True))
    (tmp_path / "quant_model_description_w8a8.json").write_text(description.read_text())
    with pytest.raises(ValueError, match="several description files"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN_PROJ}.weight_scale": None}, f"missing the tensors {DOWN_PROJ}.weight_scale"),
        ({f"{O_PROJ}.input_scale": None}, f"missing the tensors {O_PROJ}.input_scale"),
        ({f"{O_PROJ}.input_scale": torch.zeros(1)}, "input_scale must be finite and positive"),
        ({f"{DOWN_PROJ}.weight_offset": torch.ones(32, 1)}, f"{DOWN_PROJ}.weight_offset must be z"),
        ({f"{DOWN_PROJ}.weight_scale": torch.ones(32, 2)}, f"{DOWN_PROJ}.weight_scale must have s"),
        ({f"{DOWN_PROJ}.weight": torch.ones(32, 24)}, f"{DOWN_PROJ}.weight must have dtype .*int8"),
        ({"model.norm.bias": torch.ones(32)}, "unexpected tensor names: model.norm.bias"),
    ],
)
def test_invalid_int8_tensors_are_named(tmp_path, changes, message):
    write_msmodelslim_checkpoint(save_float_checkpoint("deepseek_v2", tmp_path)[1], tmp_path)
    tensors = merge_msmodelslim_shards(tmp_path) | changes
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_tensors(tmp_path / "quant_model_weight_w8a8.safetensors", tensors)
    with pytest.raises((ValueError, TypeError), match=message):
        load_model(tmp_path)


def test_a_missing_shard_and_an_unknown_type_are_named(tmp_path):
    write_msmodelslim_checkpoint(save_float_checkpoint("deepseek_v2", tmp_path)[1], tmp_path)
    with pytest.raises(ValueError, match="quantization must be"):
        load_model(tmp_path, quantization="int4")
    shard = next(tmp_path.glob("*00002-of*"))
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        load_model(tmp_path)
    edit_json(tmp_path / DESCRIPTION_NAME, **{f"{DOWN_PROJ}.weight": "W4A8_DYNAMIC"})
    with pytest.raises(ValueError, match=f"{DOWN_PROJ}.weight='W4A8_DYNAMIC'"):
        load_model(tmp_path)


def parse_compressed_tensors_config(settings=None, **group_changes):
    group = dict(targets=["Linear"], weights=WEIGHTS, input_activations=DYNAMIC) | group_changes
    quantization_config = dict(quant_method="compressed-tensors", config_groups=dict(group=group))
    quantization_config |= settings or {}
    return parse_config(TINY | dict(model_type="llama", quantization_config=quantization_config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(weights=WEIGHTS | dict(num_bits=4)), "num_bits=4"),
        (dict(weights=WEIGHTS | dict(type="float")), "type='float'"),
        (dict(weights=WEIGHTS | dict(strategy="group")), "strategy='group'"),
        (dict(weights=WEIGHTS | dict(symmetric=False)), "symmetric=False"),
        (dict(input_activations=None), "input_activations"),
        (dict(input_activations=DYNAMIC | dict(symmetric=False)), "symmetric=False"),
        (dict(input_activations=DYNAMIC | dict(strategy="tensor")), "'tensor'"),
        (dict(output_activations=DYNAMIC), "output_activations"),
        (dict(targets=["re:("]), "targets"),
        (dict(settings=dict(format="pack-quantized")), "pack-quantized"),
        (dict(settings=dict(transform_config=dict(config_groups={}))), "transform_config"),
        (dict(settings=dict(kv_cache_scheme=STATIC)), "kv_cache_scheme: type='int'"),
    ],
)
def test_unsupported_schemes_are_rejected_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        parse_compressed_tensors_config(**changes)


def test_random_weights_of_a_quantized_config_are_int8():
    assert len(get_int8_projections(random_model(parse_compressed_tensors_config()))) == 14
