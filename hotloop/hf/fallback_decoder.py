"""The fallback path: the model's own attention and KV cache, with hotloop's sampler."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from hotloop.compat import transformers_internals
from hotloop.hf.fp8_cache import Fp8Cache
from hotloop.hf.generation_state import GenerationState
from hotloop.hf.path_selection import CACHE_NAME
from hotloop.hf.sampling import TokenSampler
from hotloop.hf.validation import make_unsupported_error

_MODE_LOCKS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def resolve_synced_gpus(model: nn.Module, synced_gpus: bool | None) -> bool:
    """Apply transformers' default: synchronize the ranks if each holds a shard of the weights."""
    if synced_gpus is not None:
        return synced_gpus
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return is_distributed and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model))


class FallbackDecoder:
    """Decodes one batch, calling the model with the same arguments as transformers' own loop."""

    def __init__(
        self,
        model: Any,
        config: Any,
        model_kwargs: dict[str, Any],
        synced_gpus: bool,
        device: torch.device,
    ) -> None:
        self._model = model
        self._config = config
        self._model_kwargs = model_kwargs
        self._synced_gpus = synced_gpus
        self._device = device
        cache = model_kwargs.get(CACHE_NAME)
        self._fp8_cache = cache if isinstance(cache, Fp8Cache) else None
        self.saturated_count = None
        if self._fp8_cache is not None:  # it can be the output of an earlier call
            self.saturated_count = torch.zeros((), dtype=torch.int64, device=device)
            self._fp8_cache.saturated_count = self.saturated_count

    def generate(self, sampler: TokenSampler, state: GenerationState) -> dict[str, Any]:
        """Run until every row of `state` has finished. Return additional fields of the output."""
        config = self._config
        step_outputs: dict[str, list[Any]] = {
            name: []
            for name in ("attentions", "hidden_states")
            if config.return_dict_in_generate and getattr(config, f"output_{name}")
        }
        outputs = self._forward(state.sequences, is_prefill=True)
        if self._fp8_cache is not None and self._model_kwargs[CACHE_NAME] is not self._fp8_cache:
            raise make_unsupported_error(
                "kv_cache_dtype='fp8' for a model that replaces its cache, as prefix tuning does"
            )
        is_finished = False
        while True:
            if not is_finished:
                logits = outputs.logits[:, -1].to(self._device, torch.float32).contiguous()
                state.record(state.advance(sampler.sample(logits, state.sequences)))
                for name, values in step_outputs.items():
                    values.append(getattr(outputs, name))
                is_finished = state.check_finished()
            del outputs  # the prefill's logits can be large
            if self._are_all_ranks_finished(is_finished):
                break
            outputs = self._forward(state.sequences, is_prefill=False)
        caches = (self._model_kwargs.get(name) for name in ALL_CACHE_NAMES)
        cache = next((cache for cache in caches if cache is not None), None)
        fields = {name: tuple(values) for name, values in step_outputs.items()}
        return fields | {CACHE_NAME: cache if config.return_dict_in_generate else None}

    def _forward(self, sequences: Tensor, is_prefill: bool) -> Any:
        model, model_kwargs = self._model, self._model_kwargs
        with _use_evaluation_mode(model):
            if is_prefill:
                outputs = transformers_internals.run_prefill(
                    model, sequences, self._config, model_kwargs
                )
            else:
                input_length = 1 if model_kwargs["use_cache"] else None
                inputs = model.prepare_inputs_for_generation(
                    sequences, next_sequence_length=input_length, **model_kwargs
                )
                outputs = model(**inputs, return_dict=True)
        self._model_kwargs = transformers_internals.update_model_kwargs(
            model, outputs, model_kwargs
        )
        return outputs

    def _are_all_ranks_finished(self, is_finished: bool) -> bool:
        """With sharded weights, each forward pass is a collective that every rank must join."""
        if not self._synced_gpus:
            return is_finished
        unfinished_count = torch.tensor(float(not is_finished), device=self._device)
        dist.all_reduce(unfinished_count)
        return unfinished_count.item() == 0


@contextlib.contextmanager
def _use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    # Without the lock, one thread could restore training mode during another's forward pass.
    with _MODE_LOCKS.setdefault(model, threading.RLock()):
        training_modules = [module for module in model.modules() if module.training]
        for module in training_modules:
            module.training = False
        try:
            yield
        finally:
            for module in training_modules:
                module.training = True
