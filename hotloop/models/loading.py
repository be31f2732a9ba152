"""Creating a model and loading its weights, from a checkpoint or from a seed."""

import dataclasses
import os
from collections.abc import Mapping

import torch
from torch.distributed import ProcessGroup

from hotloop.memory import check_fits
from hotloop.models import weight_loader
from hotloop.models.checkpoint import Checkpoint
from hotloop.models.config import DTYPES, ModelConfig
from hotloop.models.decoder import CausalLM
from hotloop.models.kv_scales import KV_SCALE_PATTERN, list_missing_kv_scales, parse_kv_scales
from hotloop.models.layers import LayerBuilder
from hotloop.models.registry import get_architecture
from hotloop.models.tensor_parallel import TensorParallelGroup
from hotloop.models.weight_loader import EMBEDDING_NAME, HEAD_NAME
from hotloop.quantization import QuantMethod, WeightLoader, get_on_load_method


# Parameters created in inference mode could be updated only in inference mode.
@torch.inference_mode(False)
def load_model(
    source: Checkpoint | str | os.PathLike[str],
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    *,
    random_weights: bool = False,
    quantization: str | None = None,
    group: ProcessGroup | None = None,
    max_model_len: int | None = None,
) -> CausalLM:
    """Load a `Checkpoint`, a directory or a hub id. `dtype` defaults to the checkpoint's.

    `quantization="w8a8"` quantizes a float checkpoint while loading. With `group`, this process
    loads its tensor parallel shard, and all ranks must then make the same calls. `max_model_len`
    is the row count of the RoPE table, and becomes `model.config.max_positions`.
    """
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
    if random_weights:
        return random_model(
            checkpoint.config,
            device,
            dtype,
            quantization=quantization,
            group=group,
            max_model_len=max_model_len,
        )
    # Arguments are validated before the weights are downloaded.
    tp_group = TensorParallelGroup(group)
    config = _apply_options(checkpoint.config, dtype, max_model_len, tp_group)
    on_load_method = get_on_load_method(quantization)
    if config.quantization is not None:
        on_load_method = None  # the checkpoint's float layers stay in float
    if config.tied_head and _has_distinct_head(checkpoint):
        config = dataclasses.replace(config, tied_head=False)
    model = _create_model(config, device, tp_group, checkpoint.get_quant_methods(), on_load_method)
    _load_checkpoint_weights(model, checkpoint)
    _load_checkpoint_kv_scales(model, checkpoint)
    return model


@torch.inference_mode(False)
def random_model(
    config: ModelConfig,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    *,
    seed: int = 0,
    quantization: str | None = None,
    group: ProcessGroup | None = None,
    max_model_len: int | None = None,
) -> CausalLM:
    """Create a model with seeded random weights, which are generated on `device`."""
    tp_group = TensorParallelGroup(group)
    config = _apply_options(config, dtype, max_model_len, tp_group)
    on_load_method = get_on_load_method(quantization)
    if config.quantization is not None:
        on_load_method = get_on_load_method(config.quantization.on_load_name)
    model = _create_model(config, device, tp_group, {}, on_load_method)
    weight_loader.load_random_weights(model.get_weight_loaders(), model.device, seed)
    model.process_weights_after_loading()
    return model


def _apply_options(
    config: ModelConfig,
    dtype: torch.dtype | None,
    max_model_len: int | None,
    tp_group: TensorParallelGroup,
) -> ModelConfig:
    config.check_tensor_parallel_size(tp_group.size)
    if dtype is not None and dtype not in DTYPES.values():
        choices = ", ".join(map(str, DTYPES.values()))
        raise ValueError(f"dtype must be {choices} or None, got {dtype!r}")
    config = dataclasses.replace(config, dtype=dtype or config.dtype)
    return config.limit_context_length(max_model_len)


def _has_distinct_head(checkpoint: Checkpoint) -> bool:
    """transformers ignores `tie_word_embeddings` if the stored head differs from the embedding."""
    names = (EMBEDDING_NAME, HEAD_NAME)
    if not all(name in checkpoint.tensor_index for name in names):
        return False
    tensors = dict(checkpoint.tensors(names))
    return not torch.equal(tensors[EMBEDDING_NAME], tensors[HEAD_NAME])


def _create_model(
    config: ModelConfig,
    device: torch.device | str,
    tp_group: TensorParallelGroup,
    checkpoint_methods: Mapping[str, QuantMethod],
    on_load_method: QuantMethod | None,
) -> CausalLM:
    """Return a model with uninitialized weights, or raise MemoryError before allocating any."""
    architecture = get_architecture(config.model_type)
    builder = LayerBuilder(config, tp_group, checkpoint_methods, on_load_method)
    with torch.device("meta"):
        meta_model = architecture.create_model(config, builder)
    weight_bytes = sum(parameter.nbytes for parameter in meta_model.parameters())
    check_fits("the model's weights", weight_bytes, device, "use quantization or tensor_parallel")
    # `create_table` holds the angles, cosines and sines beside the table.
    peak_table_bytes = meta_model.cos_sin.nbytes * 5 // 2
    description = f"the RoPE table for {config.max_positions} positions"
    check_fits(description, peak_table_bytes, device, "set max_model_len")
    with torch.device(device):
        return architecture.create_model(config, builder)


def _load_checkpoint_weights(model: CausalLM, checkpoint: Checkpoint) -> None:
    loaders = model.get_weight_loaders()
    names = [name for name in checkpoint.tensor_index if weight_loader.is_weight_name(name)]
    weight_loader.check_names_expected(loaders, names)
    weight_loader.check_names_complete(loaders, names)
    loaded_names: dict[WeightLoader, str] = {}
    for stored_name, stored_tensor in checkpoint.tensors(names):
        for name, tensor, loader in weight_loader.match_tensor(loaders, stored_name, stored_tensor):
            if loader in loaded_names:
                [(other_name, other)] = checkpoint.tensors([loaded_names[loader]])
                weight_loader.check_tensors_equal(name, tensor, other_name, other)
            else:
                loader.write(tensor)
                loaded_names[loader] = name
    model.process_weights_after_loading()


def _load_checkpoint_kv_scales(model: CausalLM, checkpoint: Checkpoint) -> None:
    names = [name for name in checkpoint.tensor_index if KV_SCALE_PATTERN.fullmatch(name)]
    if not names:
        return
    config = checkpoint.config
    scales = parse_kv_scales(checkpoint.tensors(names), config.layers, config.kv_heads)
    if missing := list_missing_kv_scales(scales):
        raise ValueError(
            f"the checkpoint has KV scales, but is missing {weight_loader.format_names(missing)}"
        )
    model.set_kv_scales(scales)
