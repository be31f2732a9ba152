"""A model's KV pool: its layout, its default size, and the scales of an FP8 one."""

import os
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.cache import HostTier, KVPool
from hotloop.cuda_graph import release_cached_memory
from hotloop.engine.config import EngineConfig
from hotloop.engine.padding import StepPadding
from hotloop.engine.sampler_state import count_table_bytes
from hotloop.kv_calibration import compute_fp8_scale
from hotloop.models import Batch, CausalLM
from hotloop.quantization.linear_weights import LinearWeights

_GPU_FREE_MEMORY_FRACTION = 0.8
_CPU_POOL_BYTES = 2 << 30
_CPU_MAX_MEMORY_FRACTION = 0.5  # of what the weights leave, if one sequence needs a larger pool
_GRAPH_BYTES_PER_LAYER = 256 << 10  # an allowance for the driver's copy of a captured shape
_PROMPT_LOGPROBS_BYTES = 640 << 20  # the bound on the workspace of `ops.linear_logprobs`
_WORKSPACE_BYTES = 256 << 20  # an allowance for kernel code, op workspaces and fragmentation
_MAX_EXPERTS_PER_TOKEN = 8  # in the published checkpoints of the supported architectures
_CALIBRATION_TOKEN_COUNT = 256
_CALIBRATION_TEXT = """The harbour pilot checked the tide table twice before 6:45 a.m., then asked:
"Can a ship that draws 11.2 m cross the bar today?" Nobody knew, so they worked it out.

def depth(hour: float, low=9.5, swing=3.1) -> float:
    return low + swing * (1 - math.cos(2 * math.pi * hour / 12.42)) / 2

{"port": "Saint-Nazaire", "berths": [3, 14, 27], "open": true}

La marée monte lentement. Die Flut kommt früh. Прилив начался. 潮水正在上涨。
1. Wait for high water.  2. Sound the channel!  3. Enter at 4 knots (about 7.4 km/h).
"""


class PageBudget(NamedTuple):
    preferred_count: int
    max_count: int  # at least `preferred_count`


class PoolSize(NamedTuple):
    page_count: int
    max_model_len: int


def compute_pool_size(
    model: CausalLM,
    dtype: torch.dtype,
    config: EngineConfig,
    *,
    page_size: int,
    kv_cache_tokens: int | None,
    memory_utilization: float | None,
    process_count: int,
    all_reduce_min: Callable[[int], int],
) -> PoolSize:
    """Return the same size on all ranks. A default pool holds at least one whole sequence.

    That is `config.max_length` tokens, or as many as fit if `config.max_model_len` is None.
    """
    max_length = config.max_length
    page_limit = None
    if memory_utilization is not None:
        page_limit = all_reduce_min(
            compute_page_limit(model, page_size, dtype, config, memory_utilization, process_count)
        )
    if kv_cache_tokens is not None:
        page_count = -(-kv_cache_tokens // page_size)
    else:
        if page_limit is None:
            budget = compute_page_budget(
                model, page_size, dtype, config.max_batch_size, process_count
            )
            budget = PageBudget(*map(all_reduce_min, budget))
        else:
            budget = PageBudget(preferred_count=page_limit, max_count=max(page_limit, 1))
        if config.max_model_len is None:
            max_length = min(max_length, budget.max_count * page_size)
        sequence_pages = -(-max_length // page_size)
        page_count = min(budget.preferred_count, config.max_batch_size * sequence_pages)
        page_count = max(page_count, sequence_pages)
    if page_limit is not None and page_count > page_limit:
        raise MemoryError(
            f"gpu_memory_utilization={memory_utilization} leaves memory for"
            f" {page_limit * page_size} KV cache tokens, and {page_count * page_size} are required:"
            " raise it, or lower kv_cache_tokens, max_model_len, max_batch_size or max_step_tokens"
        )
    return PoolSize(page_count, max_length)


def create_pool(model: CausalLM, page_count: int, page_size: int, dtype: torch.dtype) -> KVPool:
    """Allocate a pool for `model`. A sliding-window layer also stores every token."""
    specs = model.get_cache_specs()
    layouts = {(spec.head_count, spec.head_size, spec.kind == "latent") for spec in specs}
    if len(layouts) != 1:
        raise ValueError(
            "all layers must have the same KV cache (head_count, head_size, is_latent),"
            f" got {sorted(layouts)}"
        )
    head_count, head_size, is_latent = layouts.pop()
    return KVPool(
        len(specs), page_count, page_size, head_count, head_size, dtype, model.device, is_latent
    )


def compute_page_budget(
    model: CausalLM, page_size: int, dtype: torch.dtype, max_batch_size: int, process_count: int
) -> PageBudget:
    """Return how many pages a default pool may have. On a CPU, the processes share the memory."""
    page_bytes = _compute_page_bytes(model, page_size, dtype)
    if model.device.type == "cuda":
        release_cached_memory()
        free_bytes = torch.cuda.mem_get_info(model.device)[0]
        free_bytes -= count_table_bytes(max_batch_size, model.config.vocab_size)
        max_bytes = preferred_bytes = int(_GPU_FREE_MEMORY_FRACTION * free_bytes)
    else:
        weight_bytes = sum(weight.nbytes for weight in model.parameters())
        available_bytes = get_host_memory_bytes() // process_count - weight_bytes
        max_bytes = int(_CPU_MAX_MEMORY_FRACTION * available_bytes)
        preferred_bytes = min(_CPU_POOL_BYTES, max_bytes)
    return PageBudget(max(preferred_bytes // page_bytes, 1), max(max_bytes // page_bytes, 1))


def compute_page_limit(
    model: CausalLM,
    page_size: int,
    dtype: torch.dtype,
    config: EngineConfig,
    memory_utilization: float,
    process_count: int,
) -> int:
    """Return how many pages fit in `memory_utilization` of the device, beside weights and steps."""
    used_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if model.device.type == "cuda":
        release_cached_memory()
        free_bytes, total_bytes = torch.cuda.mem_get_info(model.device)
        available_bytes = min(int(memory_utilization * total_bytes) - used_bytes, free_bytes)
        available_bytes -= estimate_step_bytes(model, config)
    else:
        total_bytes = get_host_memory_bytes() // process_count
        available_bytes = int(memory_utilization * total_bytes) - used_bytes
    return max(available_bytes // _compute_page_bytes(model, page_size, dtype), 0)


def estimate_step_bytes(model: CausalLM, config: EngineConfig) -> int:
    """Return a generous estimate of the GPU memory for activations, sampler tables and graphs."""
    vocab_size = model.config.vocab_size
    linear_layers = [
        module for module in model.layers.modules() if isinstance(module, LinearWeights)
    ]
    max_width = max(
        layer.channel_shape[-1] * min(layer.matrix_count, _MAX_EXPERTS_PER_TOKEN)
        for layer in linear_layers
    )
    token_bytes = (3 * max_width + 4 * model.config.hidden_size) * model.config.dtype.itemsize
    logits_bytes = config.max_batch_size * vocab_size * torch.float32.itemsize
    activation_bytes = config.max_step_tokens * token_bytes + 2 * logits_bytes
    step_bytes = _WORKSPACE_BYTES + count_table_bytes(config.max_batch_size, vocab_size)
    step_bytes += activation_bytes
    prompt_logits_bytes = config.max_step_tokens * vocab_size * torch.float32.itemsize
    step_bytes += min(prompt_logits_bytes, _PROMPT_LOGPROBS_BYTES)
    if shapes := StepPadding(config, is_gpu=True).captured_shapes:
        # Graphs have a memory pool of their own.
        step_bytes += shapes[0].token_count * token_bytes + 2 * logits_bytes
        step_bytes += len(shapes) * len(model.layers) * _GRAPH_BYTES_PER_LAYER
    return step_bytes


def _compute_page_bytes(model: CausalLM, page_size: int, dtype: torch.dtype) -> int:
    values_per_token = sum(
        spec.head_count * spec.head_size * (1 if spec.kind == "latent" else 2)
        for spec in model.get_cache_specs()
    )
    return page_size * values_per_token * dtype.itemsize


def get_host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def warm_up_host_tier(host_tier: HostTier) -> None:
    """Offload and restore one page, which compiles the tier's kernels."""
    host_tier.offload([0], [0])
    host_tier.restore([0], [0])
    host_tier.clear()


def create_calibration_tokens(
    model: CausalLM, encode: Callable[[str], list[int]] | None
) -> list[int]:
    """Return a fixed input: a built-in text if there is a tokenizer, then random tokens."""
    config = model.config
    rng = random.Random(0)
    tokens = encode(_CALIBRATION_TEXT) if encode else []
    # With random weights, the config may have a smaller vocabulary than the tokenizer.
    tokens = [token for token in tokens if token < config.vocab_size]
    tokens += [rng.randrange(config.vocab_size) for _ in range(_CALIBRATION_TOKEN_COUNT)]
    return tokens[: min(_CALIBRATION_TOKEN_COUNT, config.max_positions)]


def calibrate_on_default_input(
    model: CausalLM, pool: KVPool, encode: Callable[[str], list[int]] | None
) -> None:
    """Calibrate an FP8 pool's scales on the built-in input."""
    calibrate_kv_scales(model, pool, create_calibration_tokens(model, encode))


def update_kv_scales(model: CausalLM, pool: KVPool, calibration_tokens: list[int]) -> None:
    """Calibrate the scales of the model's FP8 pool, unless its weights came with scales."""
    if model.kv_scales is None:
        calibrate_kv_scales(model, pool, calibration_tokens)


@torch.no_grad()
def calibrate_kv_scales(model: CausalLM, pool: KVPool, tokens: list[int]) -> None:
    """Set an FP8 pool's scales in place from one pass over `tokens`, and bind `model` to it."""

    def create_tensor(values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=model.device)

    length = len(tokens)
    page_count = -(-length // pool.page_size)
    unquantized_pool = create_pool(model, page_count, pool.page_size, model.config.dtype)
    positions = create_tensor(range(length), torch.int64)
    batch = Batch(
        token_ids=create_tensor(tokens, torch.int64),
        positions=positions,
        slots=positions,
        block_table=create_tensor([range(page_count)]),
        seq_lens=create_tensor([length]),
        query_starts=create_tensor([0, length]),
    )
    model.bind(unquantized_pool)
    try:
        model.hidden_states(batch)
    finally:
        model.bind(pool)
    caches = [cache for cache in (*unquantized_pool.k, *unquantized_pool.v) if cache is not None]
    amax = torch.stack([cache.abs().amax((0, 1, 3)) for cache in caches])
    scales = [scale for scale in (*pool.k_scales, *pool.v_scales) if scale is not None]
    for scale, value in zip(scales, compute_fp8_scale(amax, pool.dtype), strict=True):
        scale.copy_(value)
