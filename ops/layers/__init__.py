"""Norms, activations and rotary embeddings."""

from hotloop.ops.layers.activation import silu_and_mul
from hotloop.ops.layers.norm import add_rms_norm, rms_norm
from hotloop.ops.layers.rope_write_kv import rope_write_kv
from hotloop.ops.layers.rotary import rope

__all__ = [
    "add_rms_norm",
    "rms_norm",
    "rope",
    "rope_write_kv",
    "silu_and_mul",
]
