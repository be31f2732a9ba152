"""The FP8 KV cache scales that a checkpoint may store beside its weights."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

KV_SCALE_PATTERN = re.compile(r"model\.layers\.(\d+)\.self_attn\.(?:[kv]_proj\.)?(k|v|kv)_scale")
_KV_INDICES = {"k": [0], "v": [1], "kv": [0, 1]}


def parse_kv_scales(
    named_tensors: Iterable[tuple[str, Tensor]], layer_count: int, head_count: int
) -> Tensor:
    """Return fp32 scales [layer_count, 2, head_count] on the CPU. Missing scales are 0."""
    scales = torch.zeros(layer_count, 2, head_count, dtype=torch.float32, device="cpu")
    for name, tensor in named_tensors:
        match = KV_SCALE_PATTERN.fullmatch(name)
        assert match, name
        layer_index = int(match[1])
        if layer_index >= layer_count:
            raise ValueError(f"unexpected tensor name: {name}; the model has {layer_count} layers")
        values = tensor.detach().to("cpu", torch.float32).flatten()
        if len(values) not in (1, head_count) or not (values.isfinite() & (values > 0)).all():
            raise ValueError(f"{name} must hold 1 or {head_count} positive scales, got {tensor}")
        scales[layer_index, _KV_INDICES[match[2]]] = values
    return scales


def list_missing_kv_scales(scales: Tensor) -> list[str]:
    """Return the tensor names of the zero entries in a result of `parse_kv_scales`."""
    return [
        f"model.layers.{layer_index}.self_attn.{'kv'[kv_index]}_scale"
        for layer_index, kv_index in (scales[:, :, 0] == 0).nonzero().tolist()
    ]
