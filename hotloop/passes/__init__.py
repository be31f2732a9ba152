"""Inductor passes that rewrite plain layers into fused ops, and a backend that runs them."""

from hotloop.passes.dynamo import backend
from hotloop.passes.fusion import options, report

__all__ = ["backend", "options", "report"]
