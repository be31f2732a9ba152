"""Releases an engine's memory and maps it again at the same addresses, which graphs depend on.

An engine starts with ordinary tensors. Its first `release` moves the large ones into address
ranges and, on a GPU, captures the graphs again.
"""

import contextlib
from dataclasses import dataclass

from torch import Tensor

from hotloop.cache import HostTier, KVPool
from hotloop.cuda_graph import release_cached_memory
from hotloop.engine.model_runner import ModelRunner
from hotloop.engine.virtual_memory import AddressRange, GraphMemoryPool, create_range, map_range
from hotloop.models import CausalLM

# Tensors up to this size stay in memory. A device range is a multiple of 2 MiB.
_MAX_RESIDENT_BYTES = {"cuda": 1 << 20, "cpu": 4096}


@dataclass
class _Allocation:
    address_range: AddressRange
    data: Tensor  # the bytes of the moved tensor
    is_released: bool = False
    host_copy: Tensor | None = None

    def release(self) -> None:
        self.is_released = True
        self.address_range.release_memory()

    def restore(self) -> None:
        """Map the memory, with the contents of `host_copy` or else zeros."""
        if not self.is_released:
            return
        map_range(self.address_range)
        if self.host_copy is not None:
            self.data.copy_(self.host_copy)
        elif self.data.is_cuda:
            self.data.zero_()
        self.is_released = False
        self.host_copy = None


class EngineMemory:
    """The weights, KV pool, sampler tables and graph memory. Use it on the engine thread only."""

    def __init__(
        self, model: CausalLM, pool: KVPool, host_tier: HostTier | None, runner: ModelRunner
    ) -> None:
        self._model = model
        self._pool = pool
        self._host_tier = host_tier
        self._runner = runner
        # By the id of the tensor. Transient memory has no contents that outlive `release`.
        self._weights: dict[int, _Allocation] = {}
        self._transient: dict[int, _Allocation] = {}
        self._graph_pool: GraphMemoryPool | None = None
        self._needs_capture = False

    def release(self, keep_weights: bool) -> None:
        """Release all memory. No step may be in flight, and no request may hold KV pages."""
        self._synchronize()
        try:
            self._move_tensors()
            if self._needs_capture:
                self.restore()
            for allocation in self._weights.values():
                if not keep_weights:
                    allocation.host_copy = None
                elif not allocation.is_released:
                    allocation.host_copy = allocation.data.to("cpu", copy=True)
                allocation.release()
        finally:
            self._release_transient()
            self._release_cached_memory()

    def restore_weights(self) -> None:
        for allocation in self._weights.values():
            allocation.restore()
        self._synchronize()  # the caller may write the weights on another stream

    def restore(self) -> None:
        """Map all memory again. After an exception, only weights may be mapped."""
        try:
            self.restore_weights()
            for allocation in self._transient.values():
                allocation.restore()
            if self._needs_capture:
                self._capture_graphs()
            for segment in self._graph_pool.ranges if self._graph_pool else ():
                map_range(segment)
            self._synchronize()  # the host tier uses its staging pages on another stream
        except BaseException:
            self._release_transient()
            raise

    def close(self) -> None:
        """Free the graph memory, after the runner has closed. Tensors own the other ranges."""
        if self._graph_pool is not None:
            self._graph_pool.close()
            self._graph_pool = None

    def _move_tensors(self) -> None:
        # Transient memory first: releasing it frees memory for the copy of each weight.
        for tensor in self._select_unmoved(self._list_transient_tensors(), self._transient):
            allocation = self._transient[id(tensor)] = self._move_tensor(
                tensor, keep_contents=False
            )
            allocation.release()
        self._release_cached_memory()
        for tensor in self._select_unmoved(list(self._model.parameters()), self._weights):
            self._weights[id(tensor)] = self._move_tensor(tensor, keep_contents=True)
        self._release_cached_memory()

    def _list_transient_tensors(self) -> list[Tensor]:
        tensors = [cache for cache in (*self._pool.k, *self._pool.v) if cache is not None]
        # A row of the tables is written again when its request resumes.
        tensors += self._runner.sampler.state.tables or ()
        if self._host_tier is not None:
            tensors.append(self._host_tier.staging_pages)
        return tensors

    def _select_unmoved(self, tensors: list[Tensor], moved: dict[int, _Allocation]) -> list[Tensor]:
        max_resident_bytes = _MAX_RESIDENT_BYTES[self._pool.device.type]
        return [
            tensor
            for tensor in tensors
            if tensor.nbytes > max_resident_bytes and id(tensor) not in moved
        ]

    def _move_tensor(self, tensor: Tensor, keep_contents: bool) -> _Allocation:
        """Replace the storage of `tensor`, so that all references to the object stay valid."""
        if tensor.is_cuda and not self._needs_capture:
            self._needs_capture = True
            self._destroy_graphs()
        old_storage = tensor.untyped_storage()
        address_range = create_range(old_storage.nbytes(), tensor.device)
        map_range(address_range)
        data = address_range.create_tensor()[: old_storage.nbytes()]
        if keep_contents:
            data.copy_(data.new_empty(0).set_(old_storage))
            self._synchronize()
        tensor.set_(data.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return _Allocation(address_range, data)

    def _destroy_graphs(self) -> None:
        self._runner.graphs.close()
        self._runner.graphs.model = self._model  # `warm_up` compiles it
        self.close()
        self._release_cached_memory()

    def _capture_graphs(self) -> None:
        self._destroy_graphs()  # those of a failed attempt
        replay_count = self._runner.replay_count
        with contextlib.ExitStack() as stack:
            # NCCL registers the memory of a captured collective, which must then stay mapped.
            if self._pool.device.type == "cuda" and self._model.tp_group.group is None:
                self._graph_pool = GraphMemoryPool()
                stack.enter_context(self._graph_pool.redirect_captures())
            self._runner.warm_up(check_open=lambda: None)
        self._runner.graphs.replay_count = replay_count
        self._needs_capture = False

    def _release_transient(self) -> None:
        self._synchronize()
        for allocation in self._transient.values():
            allocation.release()
        for segment in self._graph_pool.ranges if self._graph_pool else ():
            segment.release_memory()

    def _synchronize(self) -> None:
        self._runner.synchronize()
        if self._host_tier is not None:
            self._host_tier.synchronize()

    def _release_cached_memory(self) -> None:
        if self._pool.device.type == "cuda":
            release_cached_memory()
