"""Schemas are public. Each module of `fake_impls` has a snapshot of the same name in `schemas/`.

After a deliberate change: EXPECTTEST_ACCEPT=1 pytest compile_tests/test_schemas.py
"""

import os
import runpy
from pathlib import Path

import torch

from hotloop import ops
from hotloop.ops.registry import REGISTRY

SNAPSHOT_DIRECTORY = Path(__file__).parent / "schemas"
SNAPSHOT_TEMPLATE = 'from expecttest import Expect\n\nSCHEMAS = Expect("""\\\n{}""")\n'


def assert_matches_snapshot(name, overloads):
    path = SNAPSHOT_DIRECTORY / f"{name}.py"
    schemas = "".join(sorted(f"{overload._schema}\n" for overload in overloads))
    if os.getenv("EXPECTTEST_ACCEPT"):
        path.write_text(SNAPSHOT_TEMPLATE.format(schemas))
    assert path.exists(), "no snapshot: run this test with EXPECTTEST_ACCEPT=1"
    runpy.run_path(str(path))["SCHEMAS"].assert_expected(schemas)


def test_schema_matches_snapshot(op):
    module = op.fake.__module__
    family = [other.overload for other in REGISTRY.values() if other.fake.__module__ == module]
    assert_matches_snapshot(module.rpartition(".")[2], family)


def test_op_is_exported_and_documented(op):
    assert getattr(ops, op.name).__doc__


def test_view_op_schemas_match_snapshot():
    """A program that was exported and then decomposed calls these ops."""
    names = "copy", "touch", *(f"hotloop_{op.name}" for op in REGISTRY.values() if op.mutates)
    overloads = [getattr(torch.ops.hotloop_views, name).default for name in names]
    assert_matches_snapshot("views", overloads)
