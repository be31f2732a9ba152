"""The inner loop of LLM inference as PyTorch custom ops, and a compact runtime built on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hotloop.engine.batcher import Batcher as Batcher
    from hotloop.engine.batcher import Stats as Stats
    from hotloop.engine.llm import LLM as LLM
    from hotloop.engine.request import Sequence as Sequence
    from hotloop.engine.sampling_params import SamplingParams as SamplingParams
    from hotloop.engine.stream import Completion as Completion
    from hotloop.engine.stream import Event as Event
    from hotloop.engine.stream import Stream as Stream
    from hotloop.sampler import LogprobsTensors as LogprobsTensors
    from hotloop.sampler import Sampler as Sampler
    from hotloop.sampler import SamplerOutput as SamplerOutput
    from hotloop.sampler import SamplingMetadata as SamplingMetadata

# Imported on first use, so that `from hotloop import ops` loads only torch and triton.
_MODULE_BY_NAME = {
    "Batcher": "engine.batcher",
    "Completion": "engine.stream",
    "Event": "engine.stream",
    "LLM": "engine.llm",
    "LogprobsTensors": "sampler",
    "Sampler": "sampler",
    "SamplerOutput": "sampler",
    "SamplingMetadata": "sampler",
    "SamplingParams": "engine.sampling_params",
    "Sequence": "engine.request",
    "Stats": "engine.batcher",
    "Stream": "engine.stream",
}
_SUBMODULES = "cache", "hf", "models", "ops", "testing"

__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME and name not in _SUBMODULES:
        raise AttributeError(f"module 'hotloop' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"hotloop.{_MODULE_BY_NAME.get(name, name)}")
    except ModuleNotFoundError as error:
        if error.name == "numpy":
            error.msg += ': in a clone of hotloop, run `pip install ".[models]"`'
        raise
    return getattr(module, name) if name in _MODULE_BY_NAME else module


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_NAME, *_SUBMODULES})
