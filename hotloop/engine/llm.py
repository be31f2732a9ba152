"""`LLM`: a checkpoint, its KV pool and an engine behind one object."""

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from hotloop.cache import HostTier, KVPool
from hotloop.cuda_graph import release_cached_memory
from hotloop.engine import kv_memory
from hotloop.engine.batcher import Batcher
from hotloop.engine.config import (
    EngineConfig,
    check_memory_utilization,
    create_engine_config,
    create_graph_config,
    resolve_max_step_tokens,
)
from hotloop.engine.data_parallel import ReplicaGroup
from hotloop.engine.distributed import TensorParallelGroups, check_world_size
from hotloop.engine.executor import Executor
from hotloop.engine.input_processing import (
    Conversation,
    InputProcessor,
    Params,
    Prompt,
    select_params,
)
from hotloop.engine.lifecycle import Lifecycle
from hotloop.engine.model_runner import ModelRunner
from hotloop.engine.progress import resolve_use_tqdm, show_progress
from hotloop.engine.request import Request
from hotloop.engine.sampling_params import (
    SamplingParams,
    check_integer,
    create_default_sampling_params,
)
from hotloop.engine.sleep import EngineMemory
from hotloop.engine.stats import Stats
from hotloop.engine.stream import Completion, Stream
from hotloop.engine.tensor_parallel import DistributedExecutor, Follower
from hotloop.models import DTYPES, CausalLM, Checkpoint, load_model
from hotloop.models.weight_loader import NamedTensors


class LLM:
    """Generates text from a hub id or a directory. Thread-safe; see docs/runtime.md."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str = "auto",
        kv_cache_dtype: str = "auto",
        graph_mode: str = "auto",
        capture_sizes: Iterable[int] | None = None,
        fuse: bool = True,
        static_kernels: bool = False,
        max_model_len: int | None = None,
        max_batch_size: int = 256,
        max_step_tokens: int | None = None,
        page_size: int = 16,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        host_cache_tokens: int = 0,
        prefix_caching: bool = True,
        random_weights: bool = False,
        quantization: str | None = None,
        tensor_parallel: int = 1,
        data_parallel: int = 1,
    ) -> None:
        tensor_parallel = check_integer("tensor_parallel", tensor_parallel, 1)
        self.data_parallel = check_integer("data_parallel", data_parallel, 1)
        world_size = tensor_parallel * data_parallel
        if world_size > 1:
            check_world_size(tensor_parallel, data_parallel)
        if seed is not None:
            seed = SamplingParams(seed=seed).seed
        if gpu_memory_utilization is not None:
            check_memory_utilization(gpu_memory_utilization)
        if dtype not in ("auto", *DTYPES, *DTYPES.values()):
            raise ValueError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
        if kv_cache_dtype not in ("auto", "fp8"):
            raise ValueError(f"kv_cache_dtype must be auto or fp8, not {kv_cache_dtype!r}")
        self.device = _resolve_device(device, os.getenv("LOCAL_RANK") if world_size > 1 else None)
        graphs = create_graph_config(self.device, graph_mode, capture_sizes, fuse, static_kernels)
        self.graph_mode = graphs.mode
        check_integer("max_batch_size", max_batch_size, 1)
        max_step_tokens = resolve_max_step_tokens(max_step_tokens, max_batch_size, self.device)
        check_integer("page_size", page_size, 1, 256)
        check_integer("host_cache_tokens", host_cache_tokens, 0)
        if kv_cache_tokens is not None:
            check_integer("kv_cache_tokens", kv_cache_tokens, 1)
        checkpoint = Checkpoint(model, revision=revision)
        self.config = checkpoint.config
        self.max_model_len = self.config.max_positions
        if max_model_len is not None:
            self.max_model_len = check_integer(
                "max_model_len", max_model_len, 1, self.max_model_len
            )
        self.eos_token_ids = checkpoint.eos_token_ids
        self._generation_config = checkpoint.generation_config
        self.tokenizer: Any = checkpoint.load_tokenizer()
        self._warned_of_saturation = False
        self._close_lock = threading.RLock()

        with contextlib.ExitStack() as resources:
            groups = _create_groups(tensor_parallel, self.device)
            if groups:
                resources.callback(groups.close)
            self._replicas = ReplicaGroup(data_parallel) if data_parallel > 1 else None
            if self._replicas:
                resources.callback(self._replicas.close)
            self.rank = torch.distributed.get_rank() if world_size > 1 else 0
            self.model = load_model(
                checkpoint,
                self.device,
                DTYPES.get(dtype) if isinstance(dtype, str) else dtype,
                random_weights=random_weights,
                quantization=quantization,
                group=groups.model_group if groups else None,
                max_model_len=self.max_model_len,
            )
            kv_dtype = torch.float8_e4m3fn if kv_cache_dtype == "fp8" else self.model.config.dtype
            job_group = self._replicas or groups
            page_count, self.max_model_len = kv_memory.compute_pool_size(
                self.model,
                kv_dtype,
                EngineConfig(
                    max_batch_size, max_step_tokens, max_model_len, self.max_model_len, graphs
                ),
                page_size=page_size,
                kv_cache_tokens=kv_cache_tokens,
                memory_utilization=gpu_memory_utilization,
                process_count=world_size,
                all_reduce_min=job_group.all_reduce_min if job_group else int,
            )
            pool = kv_memory.create_pool(self.model, page_count, page_size, kv_dtype)
            self.model.bind(pool)
            update_kv_scales: Callable[[], None] | None = None
            if kv_cache_dtype == "fp8":
                encode = None if self.tokenizer is None else self.tokenizer.encode
                tokens = kv_memory.create_calibration_tokens(self.model, encode)
                update_kv_scales = functools.partial(
                    kv_memory.update_kv_scales, self.model, pool, tokens
                )
                update_kv_scales()

            host_tier = None
            if host_cache_tokens:
                host_tier = HostTier(pool, -(-host_cache_tokens // page_size))
                resources.callback(host_tier.close)
                kv_memory.warm_up_host_tier(host_tier)
            config = create_engine_config(
                pool, max_batch_size, self.max_model_len, max_step_tokens, graphs
            )
            self._inputs = InputProcessor(
                tokenizer=self.tokenizer,
                vocab_size=self.config.vocab_size,
                eos_token_ids=self.eos_token_ids,
                max_model_len=self.max_model_len,
                max_length=config.max_length,
                use_prefix_cache=prefix_caching,
                seed=seed,
            )
            try:
                batcher = _create_batcher(self.model, pool, config, host_tier, groups)
                memory = EngineMemory(self.model, pool, host_tier, batcher.runner)
                resources.callback(memory.close)
                resources.enter_context(batcher)
            except torch.OutOfMemoryError as error:
                raise MemoryError(
                    "the largest step does not fit beside the weights and the KV pool: lower"
                    " kv_cache_tokens, gpu_memory_utilization, max_step_tokens or max_batch_size"
                ) from error
            self._batcher: Batcher | Follower | None = batcher
            self._lifecycle: Lifecycle | None = Lifecycle(
                batcher, self.model, memory, groups, update_kv_scales
            )
            self._final_stats = batcher.stats()
            self._finalizer = weakref.finalize(
                self, _release_resources, resources.pop_all(), os.getpid()
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """End every stream with "cancelled", and free the memory. A forked child does nothing."""
        batcher = self._batcher
        if batcher is None or batcher.is_forked:
            return
        batcher.stop()
        self._final_stats = batcher.stats()
        del batcher
        with self._close_lock:
            self._finalizer()
            self._batcher = self._lifecycle = None
            vars(self).pop("model", None)
            if self.device.type == "cuda":
                release_cached_memory()

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
    ) -> Stream:
        """Start one request without waiting."""
        params = select_params(params, sampling_params)
        return self._start_requests([self._inputs.create_request(prompt, params)])[0]

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
    ) -> list[Completion]:
        """Complete each prompt, with one `params` for all or one each. All are validated first."""
        params = select_params(params, sampling_params)
        return self._run_requests(self._inputs.create_requests(prompts, params), use_tqdm)

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        **template_options: Any,
    ) -> list[Completion]:
        """Reply to each conversation, a list of {"role": ..., "content": ...} messages."""
        params = select_params(params, sampling_params)
        requests = self._inputs.create_chat_requests(conversations, params, template_options)
        return self._run_requests(requests, use_tqdm)

    def encode_chat(self, conversation: Conversation, **template_options: Any) -> list[int]:
        """Return the prompt that the checkpoint's chat template renders for `conversation`."""
        return self._inputs.encode_chat(conversation, template_options)

    def get_default_sampling_params(self, **overrides: Any) -> SamplingParams:
        """Return the parameters in the checkpoint's generation_config.json, with `overrides`."""
        return create_default_sampling_params(self._generation_config, overrides)

    def load_weights(self, named_tensors: NamedTensors, *, keep_kv_cache: bool = False) -> None:
        """Overwrite weights in place, by checkpoint name. Running requests continue with them.

        They recompute their keys and values, unless `keep_kv_cache` is True.
        """
        self._get_lifecycle().load_weights(named_tensors, keep_kv_cache)

    def pause(self) -> None:
        """Finish the steps in flight, and launch no more until `resume`. `submit` queues."""
        self._get_lifecycle().pause()

    def resume(self) -> None:
        self._get_lifecycle().resume()

    def cancel_all(self) -> None:
        """Finish every running and waiting request with "cancelled"."""
        self._get_batcher().cancel_all()

    def sleep(self, level: int = 1) -> None:
        """Release memory until `wake_up`. Level 1 keeps the weights on the host; 2 does not."""
        self._get_lifecycle().sleep(level)

    def wake_up(self) -> None:
        """Undo `sleep`. After level 2, requests also wait until `load_weights` has all weights."""
        self._get_lifecycle().wake_up()

    def stats(self) -> Stats:
        batcher = self._batcher
        stats = batcher.stats() if batcher else self._final_stats
        if stats.kv_saturated and not self._warned_of_saturation:
            self._warned_of_saturation = True
            warnings.warn(
                f"{stats.kv_saturated} keys and values were too large for the FP8 cache and were"
                ' clipped. Use kv_cache_dtype="auto" if the output quality suffers.',
                RuntimeWarning,
                stacklevel=2,
            )
        return stats

    def _get_batcher(self) -> Batcher | Follower:
        if (batcher := self._batcher) is None:
            raise RuntimeError("the LLM is closed")
        return batcher

    def _get_lifecycle(self) -> Lifecycle:
        if (lifecycle := self._lifecycle) is None:
            raise RuntimeError("the LLM is closed")
        return lifecycle

    def _check_can_wait(self) -> None:
        if lifecycle := self._lifecycle:
            lifecycle.check_can_wait()

    def _cancel_request(self, request: Request) -> None:
        if batcher := self._batcher:
            batcher.cancel(request)

    def _start_requests(self, requests: list[Request]) -> list[Stream]:
        self._get_batcher().enqueue(requests)
        return [
            Stream(request, self._cancel_request, self.stats, self._check_can_wait)
            for request in requests
        ]

    def _run_requests(self, requests: list[Request], use_tqdm: bool | None) -> list[Completion]:
        shows_progress = resolve_use_tqdm(use_tqdm) and self.rank == 0
        run_locally = functools.partial(self._run_local_requests, shows_progress=shows_progress)
        if self._replicas is None:
            return run_locally(requests)
        self._get_batcher().check_open()
        return self._replicas.run_requests(requests, run_locally)

    def _run_local_requests(
        self, requests: list[Request], shows_progress: bool
    ) -> list[Completion]:
        self._get_lifecycle().check_can_generate()
        streams = self._start_requests(requests)
        try:
            if shows_progress:
                show_progress(requests)
            return [stream.result() for stream in streams]
        except BaseException:
            for stream in streams:
                stream.cancel()
            raise


def _resolve_device(device: torch.device | str | None, local_rank: str | None) -> torch.device:
    try:
        resolved = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ValueError(f"device must be cpu or cuda, not {device!r}") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type == "cuda" and resolved.index is None and local_rank is not None:
        device = resolved = torch.device("cuda", int(local_rank))
    if resolved.type != "cuda" or (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be cpu or a CUDA device that is present, not {device!r}")
    if resolved.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return resolved


def _create_groups(tensor_parallel: int, device: torch.device) -> TensorParallelGroups | None:
    return TensorParallelGroups(device, tensor_parallel) if tensor_parallel > 1 else None


def _create_batcher(
    model: CausalLM,
    pool: KVPool,
    config: EngineConfig,
    host_tier: HostTier | None,
    groups: TensorParallelGroups | None,
) -> Batcher | Follower:
    if groups and groups.rank > 0:
        return Follower(groups, model, pool, config, host_tier)
    create_executor: Callable[[ModelRunner], Executor] = Executor
    if groups:
        create_executor = functools.partial(DistributedExecutor, groups, host_tier)
    return Batcher(
        model,
        pool,
        config.max_batch_size,
        max_model_len=config.max_model_len,
        max_step_tokens=config.max_step_tokens,
        graph_mode=config.graphs.mode,
        capture_sizes=config.graphs.capture_sizes,
        fuse=config.graphs.fuse,
        static_kernels=config.graphs.static_kernels,
        host=host_tier,
        create_executor=create_executor,
    )


def _release_resources(resources: contextlib.ExitStack, pid: int) -> None:
    if os.getpid() == pid:  # a forked child must leave the parent's process groups alone
        resources.close()
