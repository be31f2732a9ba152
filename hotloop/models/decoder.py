"""The decoder-only language model that every architecture fills with its layers."""

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hotloop import ops
from hotloop.models.attention import CachedAttention
from hotloop.models.batch import Batch
from hotloop.models.cache_spec import CacheSpec
from hotloop.models.kv_scales import list_missing_kv_scales, parse_kv_scales
from hotloop.models.layers import LayerBuilder, Linear
from hotloop.models.protocols import KVCachePool, LanguageModel
from hotloop.models.weight_loader import EMBEDDING_NAME, HEAD_NAME, NamedTensors
from hotloop.models.weight_update import run_to_completion, stage_update
from hotloop.quantization import UnquantizedMethod, WeightLoader
from hotloop.quantization.weight_loader import create_parameter

# Per block of `compute_logprobs` with a sharded or quantized head. An all-gather copies them twice.
_MAX_BLOCK_LOGITS = 1 << 25


class PreNormBlock(nn.Module):
    """The Llama decoder layer: `hidden += sublayer(norm(hidden))`, for attention and then the MLP.

    A sublayer is called as `sublayer(hidden, batch, norm=None, residual=None)`, and returns this
    rank's partial sum. It takes `norm` and `residual` so that its GEMMs can fuse them. A block
    with another norm placement omits them.
    """

    def __init__(
        self, builder: LayerBuilder, name: str, attention: CachedAttention, mlp: nn.Module
    ) -> None:
        super().__init__()
        self.tp_group = builder.tp_group
        self.attention_norm = builder.create_norm(f"{name}.input_layernorm")
        self.attention = attention
        self.mlp_norm = builder.create_norm(f"{name}.post_attention_layernorm")
        self.mlp = mlp

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        for sublayer, norm in (self.attention, self.attention_norm), (self.mlp, self.mlp_norm):
            residual = self.tp_group.keep_on_rank_zero(hidden)
            hidden = self.tp_group.all_reduce_sum(sublayer(hidden, batch, norm, residual))
        return hidden


class CausalLM(nn.Module):
    """An embedding, `layers`, a final norm and an LM head.

    Each layer is a module that maps `(hidden, batch)` to `hidden` and contains one
    `CachedAttention`. After `bind`, `model(batch)` returns fp32 logits [B, V]. `config` has this
    rank's head counts, and therefore the shape of its KV pool.
    """

    cos_sin: Tensor

    def __init__(self, builder: LayerBuilder, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        config = builder.config
        self.tp_group = builder.tp_group
        self.config = config.shard_heads(self.tp_group.size)
        self.layers = nn.ModuleList(layers)
        self.norm = builder.create_norm("model.norm")
        head = builder.shard_projection("lm_head", config.vocab_size)
        self.vocab_start = head.local_rows.start
        if config.tied_head:
            self.head = Linear(UnquantizedMethod(), config.dtype, [[head]], config.hidden_size)
            self.embedding = self.head.weight
        else:
            self.head = builder.create_linear(config.hidden_size, head, skip_quantization=True)
            shape = (len(head.local_rows), config.hidden_size)
            self.embedding = create_parameter(*shape, dtype=config.dtype)
        self.register_buffer("cos_sin", config.rotary.create_table(), persistent=False)
        # The FP8 cache scales that were loaded with the current weights: [layers, 2, kv_heads].
        self.kv_scales: Tensor | None = None
        self.is_bound = False
        self.weights_version = 0  # incremented by each `load_weights` call that starts to write
        self._unsharded_kv_heads = config.kv_heads

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def forward(self, batch: Batch) -> Tensor:
        return self.last_logits(self.hidden_states(batch), batch)

    def hidden_states(self, batch: Batch) -> Tensor:
        """Write the batch's keys and values, and return all T rows before the final norm."""
        hidden = self.embed(batch)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return hidden

    def embed(self, batch: Batch) -> Tensor:
        if not self.is_bound:
            raise RuntimeError("the model has no KV cache: call model.bind(pool) first")
        if self.tp_group.group is None:
            return nn.functional.embedding(batch.token_ids, self.embedding)
        local_ids = batch.token_ids - self.vocab_start
        clamped_ids = local_ids.clamp(0, len(self.embedding) - 1)
        embeddings = nn.functional.embedding(clamped_ids, self.embedding)
        is_local = clamped_ids == local_ids
        return self.tp_group.all_reduce_sum(torch.where(is_local[:, None], embeddings, 0))

    def last_logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the logits of each sequence's last token."""
        return self.logits(hidden if batch.decode_only else hidden[batch.query_starts[1:] - 1])

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the fp32 logits of each row of `hidden`."""
        local_logits = self.head(hidden, self.norm, out_dtype=torch.float32)
        return self.tp_group.all_gather_columns(local_logits, self.config.vocab_size)

    def compute_logprobs(self, hidden: Tensor, token_ids: Tensor, top_count: int) -> ops.Logprobs:
        """Return the raw logprobs of `token_ids` [T] and the top `top_count` in `logits(hidden)`.

        The logits of only one block of rows exist at a time. Every rank must make the same call.
        """
        if self.tp_group.group is None and isinstance(self.head.quant_method, UnquantizedMethod):
            return ops.linear_logprobs(self.norm(hidden), self.head.weight, token_ids, top_count)
        rows_per_block = _MAX_BLOCK_LOGITS // self.config.vocab_size
        blocks = zip(hidden.split(rows_per_block), token_ids.split(rows_per_block), strict=True)
        results = [
            ops.token_logprobs(self.logits(rows), ids, 1.0, num_logprobs=top_count, mode="raw")
            for rows, ids in blocks
        ]
        return ops.Logprobs(*map(torch.cat, zip(*results, strict=True)))

    def get_cache_specs(self) -> list[CacheSpec]:
        """Return each layer's cache requirements, with this rank's head count."""
        return [attention.cache_spec for attention in self._get_attention_layers()]

    def bind(self, pool: KVCachePool) -> None:
        """Make the layers use `pool`. An FP8 pool receives `kv_scales`, unless that is None."""
        config = self.config
        expected = (config.layers, config.kv_heads, config.head_size, config.latent, self.device)
        actual = (len(pool.k), *pool.k[0].shape[2:], pool.v[0] is None, pool.k[0].device)
        if actual != expected:
            raise ValueError(
                "pool must have (layers, heads, head_size, latent, device)"
                f" {expected}, got {actual}"
            )
        for index, attention in enumerate(self._get_attention_layers()):
            # Plain attributes: the pool's tensors must not become part of the module's state.
            vars(attention).update(
                cos_sin=self.cos_sin,
                k_cache=pool.k[index],
                v_cache=pool.v[index],
                k_scale=pool.k_scales[index],
                v_scale=pool.v_scales[index],
                saturated=None if pool.k_scales[index] is None else pool.saturated,
            )
        self.is_bound = True
        self._copy_kv_scales_to_pool()

    def set_kv_scales(self, scales: Tensor | None) -> None:
        """Set `kv_scales` to this rank's heads of `scales`, and copy them to a bound FP8 pool."""
        if scales is None or self.config.latent:  # K and V scales do not describe a latent cache
            self.kv_scales = None
        else:
            self.kv_scales = scales.chunk(self.tp_group.size, 2)[self.tp_group.rank]
            self._copy_kv_scales_to_pool()

    def load_weights(self, named_tensors: NamedTensors) -> set[str]:
        """Overwrite any subset of the weights in place, and return their checkpoint names.

        `named_tensors` may be a trainer's module. DTensors are gathered on the calling thread, so
        all ranks of their mesh must make the call.

        All tensors are validated before the first write. An exception during the writes, such as
        KeyboardInterrupt, is raised after the last one. `kv_scales` becomes None, unless
        `named_tensors` includes the scales of all layers.
        """
        loaders = self.get_weight_loaders()
        update = stage_update(loaders, named_tensors)
        if update.is_empty:
            return set()
        kv_scales = parse_kv_scales(update.kv_scales, self.config.layers, self._unsharded_kv_heads)
        has_all_scales = not list_missing_kv_scales(kv_scales)
        set_kv_scales = functools.partial(self.set_kv_scales, kv_scales if has_all_scales else None)
        self.weights_version += 1
        run_to_completion([*update.writes, self.process_weights_after_loading, set_kv_scales])
        return {name for name, loader in loaders.items() if loader in update.sources}

    def get_weight_names(self) -> set[str]:
        """Return the names that `load_weights` calls must return to have replaced every weight."""
        return {name for name, loader in self.get_weight_loaders().items() if not loader.optional}

    def process_weights_after_loading(self) -> None:
        """Recompute the derived weights of all submodules, children before their parents."""
        _, *submodules = self.modules()
        for module in reversed(submodules):
            if hasattr(module, "process_weights_after_loading"):
                module.process_weights_after_loading()  # type: ignore[operator]

    def get_weight_loaders(self) -> dict[str, WeightLoader]:
        """Return the loader of each checkpoint tensor, by name."""
        loaders: dict[str, WeightLoader] = {}
        for module in self.modules():
            if hasattr(module, "create_weight_loaders"):
                loaders.update(module.create_weight_loaders())  # type: ignore[operator]
        if self.config.tied_head:
            loaders[HEAD_NAME] = loaders[EMBEDDING_NAME]
        return loaders

    def create_weight_loaders(self) -> Iterator[tuple[str, WeightLoader]]:
        def write_embedding(tensor: Tensor) -> None:
            self.embedding.copy_(tensor.narrow(0, self.vocab_start, len(self.embedding)))

        shape = (self.config.vocab_size, self.config.hidden_size)
        # With large embeddings, a tied model would predict its input token in any context.
        random_std = 0.02 if self.config.tied_head else 1.0
        yield EMBEDDING_NAME, WeightLoader(shape, write_embedding, random_std=random_std)

    def _get_attention_layers(self) -> list[CachedAttention]:
        return [module for module in self.modules() if isinstance(module, CachedAttention)]

    def _copy_kv_scales_to_pool(self) -> None:
        if self.kv_scales is None or not self.is_bound:
            return
        for attention, scales in zip(self._get_attention_layers(), self.kv_scales, strict=True):
            if attention.k_scale is not None and attention.v_scale is not None:
                attention.k_scale.copy_(scales[0])
                attention.v_scale.copy_(scales[1])


if TYPE_CHECKING:  # mypy checks that CausalLM implements the protocol
    _IMPLEMENTATION: type[LanguageModel] = CausalLM
