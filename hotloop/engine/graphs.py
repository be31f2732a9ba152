"""The graph modes: how a step's forward pass and sampler are compiled, captured and replayed."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from hotloop.compat.torch_internals import create_unowned_alias, use_inductor_cache_directory
from hotloop.cuda_graph import CAPTURE_LOCK, get_capture_stream, open_capture
from hotloop.engine.buffers import StepBuffers, StepInputs
from hotloop.engine.compiled import CompiledCausalLM, Model, compile_model, configure_tracing
from hotloop.engine.config import EngineConfig
from hotloop.engine.logprobs import SamplerOutputs
from hotloop.engine.padding import StepPadding, StepShape
from hotloop.engine.piecewise import OpenCapture, Replay, capture_piecewise
from hotloop.engine.sampler_stage import PLAIN_VARIANT, VARIANTS, SamplerStage, SamplerVariant
from hotloop.engine.step import TokenMasks
from hotloop.models import Batch, CausalLM
from hotloop.ops.precompile import precompile_kernels
from hotloop.ops.tuning import enable_autotuning

_AUTOTUNE_OPTIONS = {"coordinate_descent_tuning": True}
_WARM_UP_CONTEXT_LENGTH = 1024  # which static kernels are therefore tuned for


class ModelOutputs(NamedTuple):
    """Valid until the next step."""

    logits: Tensor
    hidden: Tensor | None  # the last layer's output [T, H], for a `CausalLM`


class _Captured[Outputs](NamedTuple):
    replays: list[Replay]
    outputs: Outputs  # unowned: all graphs share their memory, so one step runs at a time

    def replay(self) -> Outputs:
        for replay in self.replays:
            replay()
        return self.outputs


def _create_captured[Outputs: (ModelOutputs, SamplerOutputs)](
    replays: list[Replay], outputs: Outputs
) -> _Captured[Outputs]:
    aliases = [None if tensor is None else create_unowned_alias(tensor) for tensor in outputs]
    return _Captured(replays, type(outputs)._make(aliases))


def create_graph_capturer(device: torch.device) -> OpenCapture | None:
    """Return a factory of captures that share a new memory pool, or None on a CPU."""
    if device.type != "cuda":
        return None
    return functools.partial(
        open_capture, get_capture_stream(device), torch.cuda.graph_pool_handle()
    )


class GraphRunner:
    """Runs the forward pass and the sampler stage of each step, in one graph mode."""

    def __init__(
        self,
        model: Model,
        buffers: StepBuffers,
        sampler: SamplerStage,
        config: EngineConfig,
        device: torch.device,
    ) -> None:
        self.model = model  # compiled for dynamic shapes after `warm_up`
        self.padding = StepPadding(config, is_gpu=device.type == "cuda")
        self.replay_count = 0
        self._buffers = buffers
        self._sampler = sampler
        self._config = config
        self._device = device
        self._static_models: dict[StepShape, Model] = {}
        self._captured_models: dict[StepShape, _Captured[ModelOutputs]] = {}
        self._captured_samplers: dict[tuple[StepShape, SamplerVariant], _Captured[SamplerOutputs]]
        self._captured_samplers = {}
        self._captured_plain_steps: dict[StepShape, _Captured[SamplerOutputs]] = {}
        self._cache_directory: str | None = None

    def run_step(self, inputs: StepInputs, variant: SamplerVariant) -> SamplerOutputs:
        """Run the model and then the sampler, in a single graph if there is one."""
        if variant == PLAIN_VARIANT and (captured := self._captured_plain_steps.get(inputs.shape)):
            self.replay_count += 1
            return captured.replay()
        return self.run_sampler(self.run_model(inputs).logits, inputs, variant)

    def run_model(self, inputs: StepInputs, needs_hidden: bool = False) -> ModelOutputs:
        if captured := self._captured_models.get(inputs.shape):
            self.replay_count += 1
            return captured.replay()
        return self._call_model(inputs, needs_hidden)

    def run_sampler(
        self,
        logits: Tensor,
        inputs: StepInputs,
        variant: SamplerVariant,
        masks: TokenMasks | None = None,
    ) -> SamplerOutputs:
        """Sample from the `logits` of `run_model`. With `masks`, the sampler runs eagerly."""
        if masks is None and (captured := self._captured_samplers.get((inputs.shape, variant))):
            return captured.replay()
        return self._sampler.sample_tokens(logits, inputs, variant, masks)

    def warm_up(self, check_open: Callable[[], None]) -> None:
        """Compile and capture all that a step can need. `check_open` raises to stop early."""
        graphs = self._config.graphs
        if graphs.mode == "eager":
            return
        is_gpu = self._device.type == "cuda"
        context_length = min(self._config.max_length, _WARM_UP_CONTEXT_LENGTH) if is_gpu else 1

        def load_dummy_inputs(shape: StepShape) -> StepInputs:
            check_open()
            inputs = self._buffers.get_inputs(shape)
            self._buffers.load_dummy_inputs(inputs, context_length)
            return inputs

        eager_model = self.model
        # Autotuning synchronizes the device, which would invalidate another engine's capture.
        with CAPTURE_LOCK if is_gpu else contextlib.nullcontext(), configure_tracing(eager_model):
            self.model = compile_model(eager_model, graphs.fuse, {}, dynamic=True)
            if is_gpu:
                self._precompile_kernels(load_dummy_inputs)
                # The largest step reserves its memory, or fails now rather than while serving.
                self.run_step(load_dummy_inputs(self.padding.padded_shapes[0]), VARIANTS[-1])
            else:
                for shape in self._get_tracing_shapes():
                    self.run_step(load_dummy_inputs(shape), PLAIN_VARIANT)

            capturer = create_graph_capturer(self._device)
            with self._enable_autotuning() if graphs.static_kernels else contextlib.nullcontext():
                for shape in self.padding.captured_shapes:
                    inputs = load_dummy_inputs(shape)
                    if graphs.static_kernels:
                        self._static_models[shape] = compile_model(
                            eager_model, graphs.fuse, _AUTOTUNE_OPTIONS, dynamic=False
                        )
                    if capturer:
                        self._capture_shape(inputs, capturer)
                    elif graphs.static_kernels:
                        self.run_step(inputs, PLAIN_VARIANT)
        self.replay_count = 0

    def close(self) -> None:
        self._captured_models.clear()
        self._captured_samplers.clear()
        self._captured_plain_steps.clear()
        self._static_models.clear()
        if self._cache_directory is not None:
            shutil.rmtree(self._cache_directory, ignore_errors=True)

    def _call_model(self, inputs: StepInputs, needs_hidden: bool = False) -> ModelOutputs:
        tensors = inputs.tensors
        batch = Batch(
            token_ids=self._buffers.gather_token_ids(inputs),
            positions=tensors["positions"],
            slots=tensors["slots"],
            block_table=tensors["block_table"],
            seq_lens=tensors["seq_lens"],
            query_starts=tensors["query_starts"],
            decode_only=inputs.shape.decode_only,
        )
        model = self._static_models.get(inputs.shape, self.model)
        if needs_hidden and isinstance(model, CausalLM | CompiledCausalLM):
            hidden = model.hidden_states(batch)
            return ModelOutputs(model.last_logits(hidden, batch), hidden)
        logits = model(batch)
        row_count = inputs.shape.sequence_count
        if not isinstance(logits, Tensor) or logits.shape[:-1] != (row_count,):
            actual = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"the model must return logits [{row_count}, V], got {actual}")
        return ModelOutputs(logits, None)

    def _precompile_kernels(self, load_dummy_inputs: Callable[[StepShape], StepInputs]) -> None:
        sequence_counts = set()
        with precompile_kernels(self._device):
            for shape in self.padding.padded_shapes:
                inputs = load_dummy_inputs(shape)
                logits = self._call_model(inputs).logits
                if shape.sequence_count not in sequence_counts:
                    sequence_counts.add(shape.sequence_count)
                    for variant in VARIANTS:
                        outputs = self._sampler.sample_tokens(logits, inputs, variant)
                        self._sampler.logprobs.precompile_separate(outputs)
                    bitmask = np.full((1, -(-logits.shape[1] // 32)), -1, np.int32)
                    masks = TokenMasks(bitmask, np.zeros(1, np.int64))
                    self._sampler.sample_tokens(logits, inputs, PLAIN_VARIANT, masks)

    def _capture_shape(self, inputs: StepInputs, capturer: OpenCapture) -> None:
        """Capture the forward pass once, and the sampler stage once per variant."""
        # Ops compile, load their kernels and allocate state on first use, which cannot be captured.
        logits = self._call_model(inputs).logits
        for variant in VARIANTS:
            self._sampler.sample_tokens(logits, inputs, variant)
        del logits

        shape = inputs.shape
        is_piecewise = self._config.graphs.mode == "piecewise"
        call_model = functools.partial(self._call_model, inputs, needs_hidden=True)
        if is_piecewise:
            model_replays, model_outputs = capture_piecewise(call_model, capturer)
        else:
            with capturer() as graph:
                model_outputs = call_model()
            model_replays = [graph.replay]
        self._captured_models[shape] = _create_captured(model_replays, model_outputs)

        sampler_replays = []
        for variant in VARIANTS:
            with capturer() as graph:
                outputs = self._sampler.sample_tokens(model_outputs.logits, inputs, variant)
            self._captured_samplers[shape, variant] = _create_captured([graph.replay], outputs)
            sampler_replays.append(graph.replay)
            del outputs  # the next variant can reuse the memory
        # A graph's first launch uploads it to the device.
        for replay in model_replays + sampler_replays:
            replay()
        del model_outputs

        if shape.decode_only and not is_piecewise:
            # The most common step is also the shortest, so it gets a single graph with no gap.
            with capturer() as graph:
                logits = self._call_model(inputs).logits
                outputs = self._sampler.sample_tokens(logits, inputs, PLAIN_VARIANT)
            self._captured_plain_steps[shape] = _create_captured([graph.replay], outputs)
            graph.replay()

    def _get_tracing_shapes(self) -> list[StepShape]:
        """Return a small shape for each trace that the compiler makes."""
        token_count = min(3, self._config.max_step_tokens)
        shapes = []
        for sequence_count in min(2, self._config.max_batch_size), 1:
            shapes.append(StepShape(token_count, sequence_count, decode_only=False))
            shapes.append(StepShape(sequence_count, sequence_count, decode_only=True))
        return shapes

    @contextlib.contextmanager
    def _enable_autotuning(self) -> Iterator[None]:
        """Autotune kernels, with the compilers' caches in a directory that `close` removes."""
        # Not `TemporaryDirectory`, whose finalizer would also run in a forked child.
        directory = self._cache_directory = tempfile.mkdtemp(prefix="hotloop-")
        with (
            use_inductor_cache_directory(directory),
            triton.knobs.cache.scope(),
            enable_autotuning(),
        ):
            triton.knobs.cache.dir = os.path.join(directory, "triton")
            yield
