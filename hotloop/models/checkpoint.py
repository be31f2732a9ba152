"""A checkpoint's config, tokenizer and tensors."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from hotloop.config_reader import JsonConfigReader
from hotloop.models.adapter import ADAPTER_WEIGHTS_NAME, AdapterConfig, AdapterWeights
from hotloop.models.checkpoint_files import (
    ADAPTER_CONFIG_NAME,
    CONFIG_NAME,
    CheckpointFiles,
    find_msmodelslim_description,
    import_dependency,
    open_checkpoint_files,
    resolve_weight_files,
)
from hotloop.models.registry import parse_config
from hotloop.models.tokenizer import load_tokenizer
from hotloop.models.weight_loader import EMBEDDING_NAME, HEAD_NAME, normalize_tensor_name
from hotloop.quantization import QuantMethod, msmodelslim


class TensorEntry(NamedTuple):
    """A tensor's entry in the header of a safetensors shard."""

    path: Path
    stored_name: str  # before `normalize_tensor_name`
    dtype: str  # as safetensors names it, such as "BF16"


class Checkpoint:
    """A directory, or a hub id at `revision`: a branch, a tag or a commit hash.

    The constructor downloads only config files. All later downloads use the same commit.

    If `source` holds a PEFT LoRA adapter, this is its base checkpoint with the adapter merged.
    `files` are those of `source`, and `base_files` those of the base, or `files` again.
    """

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source = os.fspath(source)
        self.files = open_checkpoint_files(source, revision)
        self.base_files = self.files
        self._adapter_config: AdapterConfig | None = None
        if adapter_reader := self.files.read_json(ADAPTER_CONFIG_NAME):
            self._adapter_config = AdapterConfig(adapter_reader)
            self.base_files = _open_base_files(self.files, self._adapter_config)
        config_reader = self.base_files.read_json(CONFIG_NAME)
        if config_reader is None:
            raise FileNotFoundError(f"{self.base_files.source} has no {CONFIG_NAME}")
        self._config_reader = config_reader
        self.config = parse_config(config_reader.raw_values)
        self._description_name = find_msmodelslim_description(self.base_files)
        if self._description_name and (reader := self.base_files.read_json(self._description_name)):
            quantization = msmodelslim.parse_description(reader) or self.config.quantization
            self.config = dataclasses.replace(self.config, quantization=quantization)
        if self._adapter_config and self.config.quantization is not None:
            raise ValueError(
                f"cannot merge the adapter {self.source} into {self.base_files.source}, which is"
                ' quantized: use a float base model, and quantization="w8a8" to quantize the result'
            )

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        """The contents of generation_config.json, or an empty dict if there is no such file."""
        reader = self._generation_config_reader
        return {} if reader is None else dict(reader.raw_values)

    @functools.cached_property
    def _generation_config_reader(self) -> JsonConfigReader | None:
        name = "generation_config.json"
        return self.files.read_json(name) or self.base_files.read_json(name)

    @functools.cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """`eos_token_id` from generation_config.json, or else from config.json."""
        reader = self._generation_config_reader
        if reader is None or "eos_token_id" not in reader.values:
            reader = self._config_reader
        value = reader.get("eos_token_id", [])
        token_ids = tuple(value) if isinstance(value, list) else (value,)
        if any(type(token_id) is not int for token_id in token_ids):
            reader.raise_unsupported("eos_token_id", "it must be an integer or a list of integers")
        return token_ids

    def load_tokenizer(self) -> Any:
        """Return the transformers tokenizer, or None if the checkpoint has no vocabulary file."""
        tokenizer = load_tokenizer(self.files, self._config_reader)
        if tokenizer is None and self._adapter_config:
            return load_tokenizer(self.base_files, self._config_reader)
        return tokenizer

    @functools.cached_property
    def tensor_index(self) -> dict[str, TensorEntry]:
        """The entries of all shard headers, by normalized name. This downloads the shards."""
        entries: dict[str, TensorEntry] = {}
        paths = resolve_weight_files(self.base_files, self._config_reader, self._description_name)
        for path in paths:
            with _open_shard(path) as shard:
                for stored_name in shard.offset_keys():
                    name = normalize_tensor_name(stored_name)
                    if name in entries:
                        raise ValueError(
                            f"{name} is stored in both {entries[name].path.name} and {path.name}"
                        )
                    dtype = shard.get_slice(stored_name).get_dtype()
                    entries[name] = TensorEntry(path, stored_name, dtype)
        tied_entry = entries.get(EMBEDDING_NAME) or entries.get(HEAD_NAME)
        if self._adapter_config and self.config.tied_head and tied_entry:
            # An adapter may change the two differently, so each needs an entry.
            entries.setdefault(EMBEDDING_NAME, tied_entry)
            entries.setdefault(HEAD_NAME, tied_entry)
        return entries

    @functools.cached_property
    def _adapter_weights(self) -> AdapterWeights | None:
        if self._adapter_config is None:
            return None
        path = self.files.find_file(ADAPTER_WEIGHTS_NAME)
        if path is None:
            raise FileNotFoundError(
                f"{self.source} has no {ADAPTER_WEIGHTS_NAME}; hotloop reads only safetensors files"
            )
        with _open_shard(path) as shard:
            tensors = [(name, shard.get_tensor(name)) for name in shard.offset_keys()]
        has_tied_head = self.config.tied_head
        return AdapterWeights(self._adapter_config, tensors, self.tensor_index, has_tied_head)

    def get_quant_methods(self) -> dict[str, QuantMethod]:
        """Return the method of each quantized layer, with its `input_values`, by layer name."""
        if self.config.quantization is None:
            return {}
        dtypes = {name: entry.dtype for name, entry in self.tensor_index.items()}
        methods = {
            normalize_tensor_name(f"{layer_name}.").removesuffix("."): method
            for layer_name, method in self.config.quantization.get_quant_methods(dtypes).items()
        }
        input_names = {
            layer_name: [
                name
                for suffix in method.get_input_tensor_names()
                if (name := f"{layer_name}.{suffix}") in dtypes
            ]
            for layer_name, method in methods.items()
        }
        # A missing or malformed tensor is reported when the weights are loaded.
        tensors = self.tensors(name for names in input_names.values() for name in names)
        scalars = {name: tensor.flatten()[:1].tolist() for name, tensor in tensors}
        for layer_name, names in input_names.items():
            values = tuple(value for name in names for value in scalars[name])
            methods[layer_name] = dataclasses.replace(methods[layer_name], input_values=values)
        return methods

    def tensors(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors in `names`, or all, on the CPU. One shard is open at a time."""
        adapter = self._adapter_weights
        names_by_shard: dict[Path, list[str]] = {}
        for name in self.tensor_index if names is None else names:
            names_by_shard.setdefault(self.tensor_index[name].path, []).append(name)
        for path, shard_names in names_by_shard.items():
            with _open_shard(path) as shard:
                for name in shard_names:
                    tensor = shard.get_tensor(self.tensor_index[name].stored_name)
                    yield name, adapter.merge_tensor(name, tensor) if adapter else tensor


def _open_base_files(adapter_files: CheckpointFiles, config: AdapterConfig) -> CheckpointFiles:
    setting = f"base_model_name_or_path={config.base_source!r:.200} in {ADAPTER_CONFIG_NAME}"
    try:
        files = open_checkpoint_files(config.base_source, config.base_revision)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"cannot open {setting}: {error}") from error
    # An adapter may be saved into the directory of its base.
    is_same_directory = files.directory.samefile(adapter_files.directory)
    if not is_same_directory and files.find_file(ADAPTER_CONFIG_NAME):
        raise ValueError(f"{setting} is not supported: it holds another adapter")
    return files


@contextlib.contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    safetensors = import_dependency("safetensors")
    try:
        with safetensors.safe_open(path, framework="pt") as shard:
            yield shard
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error!s:.500}") from None
