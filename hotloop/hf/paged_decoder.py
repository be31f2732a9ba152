"""The paged path: packed prefill, then decode steps with compiled layers in a CUDA graph."""

import contextlib
import copy
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hotloop import passes
from hotloop.compat import torch_internals
from hotloop.cuda_graph import CAPTURE_LOCK
from hotloop.hf.generation_state import GenerationState
from hotloop.hf.graph_runner import GraphRunner
from hotloop.hf.model_inspection import get_forward_function
from hotloop.hf.paged_attention import (
    ATTENTION_IMPLEMENTATION,
    AttentionMetadata,
    LayerCache,
    build_block_table,
)
from hotloop.hf.path_selection import CACHE_NAME, get_prompt_mask
from hotloop.hf.sampling import SampleResult, TokenSampler
from hotloop.hf.validation import validate_token_ids
from hotloop.layer_compilation import compile_layer_call

_INITIAL_OUTPUT_CAPACITY = 512  # generated tokens per row, after which the cache doubles
_SYNC_INTERVAL = 8  # steps between synchronizations, if no Python code reads the tokens
_COMPILED_DEVICE_TYPES = {"cuda"}  # on a CPU, compilation takes more time than it saves
_RECOMPILE_LIMIT = 64  # each layer type, batch size class and cache dtype needs its own graph
_COMPILED_LAYER_CALLS: weakref.WeakKeyDictionary[nn.Module, Callable[..., Any]]
_COMPILED_LAYER_CALLS = weakref.WeakKeyDictionary()


def _get_compiled_layer_call(model: nn.Module) -> Callable[..., Any]:
    if model not in _COMPILED_LAYER_CALLS:
        options = passes.options(static_weights=True)
        _COMPILED_LAYER_CALLS[model] = compile_layer_call(options=options)
    return _COMPILED_LAYER_CALLS[model]


@contextlib.contextmanager
def _allow_compilation() -> Iterator[None]:
    # Autotuning synchronizes the device, which would invalidate another thread's graph capture.
    with CAPTURE_LOCK, torch.compiler.config.patch(recompile_limit=_RECOMPILE_LIMIT):  # type: ignore[attr-defined]
        yield


class PagedDecoder:
    """Decodes one batch on a copy of the model's modules, so other threads can use the model."""

    def __init__(
        self, model: Any, config: Any, model_kwargs: Mapping[str, Any], use_fp8: bool
    ) -> None:
        self._device = model.device
        self._model_kwargs = model_kwargs
        self._returns_cache = bool(config.return_dict_in_generate)
        self._forward_function = get_forward_function(model)
        self._model = torch_internals.copy_module_tree(model, copy.copy(model.config))
        self._model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        self._decode_layer_call: Callable[..., Any] = operator.call
        if self._device.type in _COMPILED_DEVICE_TYPES and not config.disable_compile:
            self._decode_layer_call = _get_compiled_layer_call(model)
        self.saturated_count = None
        if use_fp8:
            self.saturated_count = torch.zeros((), dtype=torch.int64, device=self._device)
        self._layer_caches = {
            module: LayerCache(self.saturated_count)
            for module in self._model.modules()
            if isinstance(module, GradientCheckpointingLayer)  # the base class of decoder layers
        }

    def generate(self, sampler: TokenSampler, state: GenerationState) -> dict[str, Any]:
        """Run until every row of `state` has finished. Return additional fields of the output."""
        samples_in_python = bool(sampler.python_processors)

        def sample_tokens(logits: Tensor) -> SampleResult:
            result = state.advance(sampler.sample(logits, state.sequences))
            # Both the pad token and the -1 of an invalid row can be outside the vocabulary.
            torch.clamp(result.token_ids, 0, self._model.config.vocab_size - 1, out=self._token_ids)
            return result

        def run_step() -> Any:
            logits = self._decode()
            return logits if samples_in_python else sample_tokens(logits)

        result = sample_tokens(self._prefill(state.sequences, state.max_steps))
        if samples_in_python or state.requires_check_every_step or self._device.type != "cuda":
            run_ahead_limit = 0
        else:
            # A step that transformers would not run must stay within learned position embeddings.
            max_positions = self._model.config.max_position_embeddings
            run_ahead_limit = min(state.max_steps, max_positions - int(self._position_ids.max()))
        with contextlib.closing(GraphRunner(run_step, self._device)) as runner:
            while True:
                state.record(result)
                step_count = state.step_count
                runs_ahead = step_count < run_ahead_limit and step_count % _SYNC_INTERVAL != 1
                if not runs_ahead and state.check_finished():
                    break
                if self._reserve_slot():
                    runner.close()
                result = sample_tokens(runner.run()) if samples_in_python else runner.run()
        cache = self._model_kwargs.get(CACHE_NAME)
        if not self._returns_cache or cache is None:
            return {}
        self._export_cache(cache, decoded_count=state.step_count - 1)
        return {CACHE_NAME: cache}

    def _prefill(self, input_ids: Tensor, max_steps: int) -> Tensor:
        """Run the prompts packed into one row, without padding. Return the logits [B, V]."""
        mask = get_prompt_mask(input_ids, self._model_kwargs).to(self._device)
        position_ids = self._model_kwargs["position_ids"].to(self._device).expand_as(mask)
        inputs = {"position_ids": position_ids[mask][None]}
        if (inputs_embeds := self._model_kwargs.get("inputs_embeds")) is not None:
            inputs["inputs_embeds"] = inputs_embeds.to(self._device)[mask][None]
        else:
            inputs["input_ids"] = input_ids.to(self._device)[mask][None]
            validate_token_ids(inputs["input_ids"], self._model.config.vocab_size)

        self._prompt_mask = mask
        self._seq_lens = mask.sum(1)
        self._token_ids = torch.zeros_like(self._seq_lens)
        self._position_ids = position_ids[:, -1:].clone()
        self._max_seq_len = int(self._seq_lens.max())
        self._max_capacity = self._max_seq_len + max_steps
        self._build_block_table(self._max_seq_len + _INITIAL_OUTPUT_CAPACITY)
        query_starts = nn.functional.pad(self._seq_lens.cumsum(0), (1, 0))
        slots = self._get_slots(mask)[mask]
        metadata = AttentionMetadata(slots, self._block_table, self._seq_lens, query_starts)
        logits = self._forward(operator.call, metadata, query_starts[1:] - 1, **inputs)
        # Layers beyond `config.num_hidden_layers` do not run.
        self._layer_caches = {
            layer: cache for layer, cache in self._layer_caches.items() if cache.k_cache is not None
        }
        return logits[0]

    def _decode(self) -> Tensor:
        """Append `_token_ids`, and return the logits [B, V]. All state is updated in place."""
        slots = self._slot_table.gather(1, self._seq_lens[:, None])[:, 0]
        self._seq_lens += 1
        self._position_ids += 1
        metadata = AttentionMetadata(slots, self._block_table, self._seq_lens, None)
        is_compiled = self._decode_layer_call is not operator.call
        with _allow_compilation() if is_compiled else contextlib.nullcontext():
            logits = self._forward(
                self._decode_layer_call,
                metadata,
                logits_to_keep=0,
                input_ids=self._token_ids[:, None],
                position_ids=self._position_ids,
            )
        return logits[:, 0]

    def _forward(
        self,
        layer_call: Callable[..., Any],
        metadata: AttentionMetadata,
        logits_to_keep: int | Tensor,
        **inputs: Tensor,
    ) -> Tensor:
        with contextlib.ExitStack() as cleanup:
            for layer, cache in self._layer_caches.items():
                layer.forward = functools.partial(
                    layer_call, layer.forward, layer_cache=cache, attention_metadata=metadata
                )
                # The reference cycle would keep the cache allocated until garbage collection.
                cleanup.callback(delattr, layer, "forward")
            return self._forward_function(
                self._model,
                **inputs,
                use_cache=False,
                logits_to_keep=logits_to_keep,
                return_dict=True,
            ).logits

    def _reserve_slot(self) -> bool:
        """Ensure capacity for one more token per row. Return whether the cache was reallocated."""
        self._max_seq_len += 1
        if self._max_seq_len <= self._slot_table.shape[1]:
            return False
        self._build_block_table(2 * self._max_seq_len)
        for cache in self._layer_caches.values():
            cache.grow(self._block_table.numel())
        return True

    def _build_block_table(self, token_capacity: int) -> None:
        self._block_table, self._slot_table = build_block_table(
            len(self._seq_lens), min(token_capacity, self._max_capacity), self._device
        )

    def _get_slots(self, mask: Tensor) -> Tensor:
        """Return the slot of each position of a padded batch. Padding gets an arbitrary slot."""
        return self._slot_table.gather(1, (mask.cumsum(1) - 1).clamp(min=0))

    def _export_cache(self, cache: Any, decoded_count: int) -> None:
        """Move the keys and values to transformers' padded `cache`, one layer at a time."""
        mask = nn.functional.pad(self._prompt_mask, (0, decoded_count), value=True)
        slots = self._get_slots(mask)
        for layer_cache in self._layer_caches.values():
            keys, values = layer_cache.pop_states(slots, mask, self._model.dtype)
            cache.update(keys, values, layer_cache.layer_index)
