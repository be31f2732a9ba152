"""Fixtures of the KV cache tests."""

from tests.attention.op_runners import run_op

__all__ = ["run_op"]
