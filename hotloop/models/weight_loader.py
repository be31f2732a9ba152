"""Matching named tensors to a model's weight loaders, and validating them."""

import collections
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from hotloop.models.kv_scales import KV_SCALE_PATTERN
from hotloop.quantization.weight_loader import WeightLoader, discard_tensor

EMBEDDING_NAME = "model.embed_tokens.weight"
HEAD_NAME = "lm_head.weight"

NamedTensors = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
WeightLoaders = Mapping[str, WeightLoader]

# Old checkpoints store RoPE tables, which are computed from the config instead.
_ROPE_BUFFER_PATTERN = re.compile(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")
_BASE_MODEL_PREFIX = re.compile(r"^(model\.){0,2}(?=(layers|embed_tokens|norm|rotary_emb)\.)")
_HEAD_PREFIX = re.compile(r"^model\.(?=lm_head\.)")


def normalize_tensor_name(name: str) -> str:
    """Add a missing `model.` prefix or remove an extra one, as transformers does."""
    return _HEAD_PREFIX.sub("", _BASE_MODEL_PREFIX.sub("model.", name))


def is_weight_name(name: str) -> bool:
    return not (_ROPE_BUFFER_PATTERN.fullmatch(name) or KV_SCALE_PATTERN.fullmatch(name))


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` names for an error message."""
    names = list(names)
    text = ", ".join(f"{name:.200}" for name in names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def check_names_expected(loaders: WeightLoaders, names: Iterable[str]) -> None:
    if unexpected := [name for name in names if name not in loaders]:
        raise ValueError(
            f"unexpected tensor names: {format_names(unexpected)};"
            " the model has no matching parameters"
        )


def check_names_complete(loaders: WeightLoaders, names: Collection[str]) -> None:
    """Check that `names`, which all have loaders, provide each required tensor once."""
    counts = collections.Counter(names)
    for name in names:
        counts.update(loaders[name].component_names)
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise ValueError(
            f"the checkpoint stores {format_names(duplicates)} both separately and fused"
        )
    provided = {loaders[name] for name in counts}
    missing = [
        name for name, loader in loaders.items() if loader not in provided and not loader.optional
    ]
    if missing:
        raise ValueError(f"the checkpoint is missing the tensors {format_names(missing)}")


def check_tensor_data(name: str, tensor: Tensor) -> None:
    """Check that `tensor` is a dense tensor whose values can be read."""
    if type(tensor) not in (Tensor, nn.Parameter):
        raise TypeError(f"{name} must be a plain torch.Tensor, got {type(tensor).__name__}")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be dense and hold data, got a sparse or meta tensor")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} has no data: its storage was freed")


def check_tensor_metadata(name: str, tensor: Tensor, loader: WeightLoader) -> None:
    is_broadcastable = tensor.numel() == 1 or tensor.shape == (*loader.shape, 1)
    if tensor.shape != loader.shape and not (loader.allow_broadcast and is_broadcastable):
        raise ValueError(f"{name} must have shape {list(loader.shape)}, got {list(tensor.shape)}")
    if tensor.dtype not in loader.dtypes:
        expected = " or ".join(map(str, loader.dtypes))
        raise TypeError(f"{name} must have dtype {expected}, got {tensor.dtype}")


def _check_tensor(name: str, tensor: Tensor, loader: WeightLoader) -> None:
    check_tensor_data(name, tensor)
    check_tensor_metadata(name, tensor, loader)
    if loader.constraint and not loader.constraint.predicate(tensor).all():
        raise ValueError(f"{name} must be {loader.constraint.description}")


def match_tensor(
    loaders: WeightLoaders, name: str, tensor: Tensor
) -> Iterator[tuple[str, Tensor, WeightLoader]]:
    """Validate `tensor`, and yield it or, if it is fused, its components, each with its loader."""
    loader = loaders[name]
    _check_tensor(name, tensor, loader)
    if not loader.component_names:
        yield name, tensor, loader
        return
    blocks_per_matrix = len(loader.component_names) // len(tensor)
    blocks = (block for matrix in tensor for block in matrix.chunk(blocks_per_matrix))
    for component_name, block in zip(loader.component_names, blocks, strict=True):
        yield from match_tensor(loaders, component_name, block)


def check_tensors_equal(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Check two tensors that share a loader."""
    other = other.to(tensor.device)
    if not tensor.is_set_to(other) and not torch.equal(tensor, other):
        raise ValueError(f"{other_name} and {name} differ, but are one parameter in this model")


def load_random_weights(loaders: WeightLoaders, device: torch.device, seed: int) -> None:
    """Write values that depend only on `seed`, the tensor's name and the device type."""
    generator = torch.Generator(device)
    loaded = set()
    for name, loader in loaders.items():
        if loader in loaded or loader.write is discard_tensor:
            continue
        loaded.add(loader)
        generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        tensor = torch.empty(loader.shape, dtype=torch.float32, device=device)
        loader.write(tensor.normal_(loader.random_mean, loader.random_std, generator=generator))
