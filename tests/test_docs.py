"""Run the Python blocks of each page, in order, as one program.

A block fenced as `python gpu` runs only where there is a GPU. `python fragment` is never run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hotloop.ops.registry import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK_PATTERN = re.compile(r"^```python(?P<tag>.*)\n(?P<code>(?s:.*?))^```$", re.MULTILINE)
RUNS_BY_TAG = {"": True, "gpu": torch.cuda.is_available(), "fragment": False}


def extract_program(page):
    """The page's code, each line at its line number in the page."""
    text, source = page.read_text(), ""
    for block in BLOCK_PATTERN.finditer(text):
        if RUNS_BY_TAG[block["tag"].strip()]:
            source += "\n" * (text.count("\n", 0, block.start("code")) - source.count("\n"))
            source += block["code"]
    return source


@pytest.mark.parametrize("page", list(filter(extract_program, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(extract_program(page))
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    env.pop("TRITON_INTERPRET", None)
    subprocess.run([sys.executable, script], cwd=tmp_path, env=env, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_local_links_resolve(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", BLOCK_PATTERN.sub("", page.read_text()))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_reference_names_every_op():
    page = (ROOT / "docs/ops.md").read_text()
    assert not [name for name in REGISTRY if f"`{name}`" not in page]
