"""Writes msmodelslim checkpoints, with a reference implementation of each quantized layer."""

import functools
import json

import torch
from safetensors.torch import save_file

DESCRIPTION_NAME = "quant_model_description.json"


def select_mixed_type(layer_name):
    """Assign all three quantization types, also among one layer's experts."""
    if "kv_b_proj" in layer_name or "experts.5" in layer_name:
        return "FLOAT"
    return "W8A8" if "self_attn" in layer_name or "2.mlp" in layer_name else "W8A8_DYNAMIC"


def apply_dynamic_layer(x, weight, weight_scale, bias):
    input_scale = x.abs().amax(1, keepdim=True) / 127
    return (x / input_scale).round() @ weight.T * input_scale * weight_scale.T + bias


def apply_static_layer(x, weight, input_scale, input_offset, quant_bias, deq_scale):
    quantized = (x / input_scale + input_offset).round().clamp(-128, 127)
    return (quantized @ weight.T + quant_bias) * deq_scale


def quantize_layer(layer_name, quant_type, float_weight, bias):
    """Return the layer's tensors by name suffix, and its reference function."""
    weight_scale = float_weight.abs().amax(1, keepdim=True) / 127
    weight = (float_weight / weight_scale).round()
    tensors = dict(
        weight=weight.to(torch.int8),
        weight_scale=weight_scale,
        weight_offset=torch.zeros_like(weight_scale),
    )
    if quant_type == "W8A8_DYNAMIC":
        return tensors, functools.partial(
            apply_dynamic_layer, weight=weight, weight_scale=weight_scale, bias=bias
        )
    input_scale = torch.tensor([0.0625]).half()
    input_offset = torch.tensor([4.0 if "k_proj" in layer_name else 3.0])
    deq_scale = weight_scale[:, 0] * input_scale
    constants = dict(
        input_scale=input_scale,
        input_offset=input_offset,
        deq_scale=deq_scale,
        quant_bias=(bias / deq_scale - input_offset * weight.sum(1)).round().int(),
    )
    tensors |= constants
    if "layers.0" in layer_name:  # as in fp16 checkpoints
        tensors["deq_scale"] = deq_scale.view(torch.int32).long()
    return tensors, functools.partial(apply_static_layer, weight=weight, **constants)


def write_msmodelslim_checkpoint(float_tensors, directory, select_type=select_mixed_type):
    """Replace model.safetensors with two shards. Return each int8 layer's reference function."""
    tensors = dict(float_tensors)
    description = dict(model_quant_type="W8A8_DYNAMIC") | dict.fromkeys(tensors, "FLOAT")
    reference_functions = {}
    for name, weight in float_tensors.items():
        layer_name = name.removesuffix(".weight")
        if not name.endswith("proj.weight") or (quant_type := select_type(layer_name)) == "FLOAT":
            continue
        bias = float_tensors.get(f"{layer_name}.bias", torch.zeros(()))
        layer_tensors, function = quantize_layer(layer_name, quant_type, weight, bias)
        reference_functions[layer_name] = function
        for suffix, tensor in layer_tensors.items():
            tensors[f"{layer_name}.{suffix}"] = tensor
            description[f"{layer_name}.{suffix}"] = quant_type
    shard_names = [f"quant_model_weight_w8a8_dynamic-0000{i}-of-00002.safetensors" for i in (1, 2)]
    weight_map = {name: shard_names[index % 2] for index, name in enumerate(tensors)}
    for shard_name in shard_names:
        shard = {name: tensors[name] for name in tensors if weight_map[name] == shard_name}
        save_file(shard, directory / shard_name)
    (directory / "model.safetensors").unlink()
    index_path = directory / "quant_model_weight_w8a8_dynamic.safetensors.index.json"
    index_path.write_text(json.dumps(dict(weight_map=weight_map)))
    (directory / DESCRIPTION_NAME).write_text(json.dumps(description))
    return reference_functions
