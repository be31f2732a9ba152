"""The interfaces between a model, its KV pool and the code that runs it."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from hotloop.models.batch import Batch
from hotloop.models.cache_spec import CacheSpec
from hotloop.models.config import ModelConfig
from hotloop.models.weight_loader import NamedTensors
from hotloop.ops import Logprobs


class KVCachePool(Protocol):
    """The attributes of a `hotloop.cache.KVPool` that a model reads, indexed by layer."""

    @property
    def k(self) -> Sequence[Tensor]: ...
    @property
    def v(self) -> Sequence[Tensor | None]: ...
    @property
    def k_scales(self) -> Sequence[Tensor | None]: ...
    @property
    def v_scales(self) -> Sequence[Tensor | None]: ...
    @property
    def saturated(self) -> Tensor | None: ...


class LanguageModel(Protocol):
    """What the runtime uses of a model. `CausalLM` implements it and documents each member.

    `model(batch)` equals `embed`, then `layer(hidden, batch)` for each of `layers`, then
    `last_logits`. The runtime compiles one layer and reuses the trace for layers of equal
    structure, so a layer's forward pass must not read its index or its name.
    """

    config: ModelConfig
    kv_scales: Tensor | None
    weights_version: int

    @property
    def device(self) -> torch.device: ...
    @property
    def layers(self) -> Iterable[nn.Module]: ...
    def __call__(self, batch: Batch, /) -> Tensor: ...
    def embed(self, batch: Batch) -> Tensor: ...
    def hidden_states(self, batch: Batch) -> Tensor: ...
    def logits(self, hidden: Tensor) -> Tensor: ...
    def last_logits(self, hidden: Tensor, batch: Batch) -> Tensor: ...
    def compute_logprobs(self, hidden: Tensor, token_ids: Tensor, top_count: int) -> Logprobs: ...
    def get_cache_specs(self) -> list[CacheSpec]: ...
    def bind(self, pool: KVCachePool) -> None: ...
    def load_weights(self, named_tensors: NamedTensors) -> None: ...
