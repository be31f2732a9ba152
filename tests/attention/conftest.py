"""Fixtures of the attention tests."""

from compile_tests.conftest import run_in_subprocess
from tests.attention.op_runners import run_op

__all__ = ["run_in_subprocess", "run_op"]
