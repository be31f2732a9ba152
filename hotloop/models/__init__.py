"""Language models as plain modules over the ops, and their checkpoints."""

from hotloop.models.batch import Batch
from hotloop.models.cache_spec import CacheSpec
from hotloop.models.checkpoint import Checkpoint
from hotloop.models.config import DTYPES, ModelConfig
from hotloop.models.decoder import CausalLM
from hotloop.models.loading import load_model, random_model
from hotloop.models.protocols import LanguageModel
from hotloop.models.registry import parse_config

__all__ = [
    "DTYPES",
    "Batch",
    "CacheSpec",
    "CausalLM",
    "Checkpoint",
    "LanguageModel",
    "ModelConfig",
    "load_model",
    "parse_config",
    "random_model",
]
