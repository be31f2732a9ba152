"""Functional collectives, which are private in torch 2.11 and public in torch 2.16."""

import importlib
from types import ModuleType


def _import_functional_collectives() -> ModuleType:
    try:
        return importlib.import_module("torch.distributed.functional_collectives")
    except ModuleNotFoundError:
        return importlib.import_module("torch.distributed._functional_collectives")


_collectives = _import_functional_collectives()

all_reduce = _collectives.all_reduce
wait_tensor = _collectives.wait_tensor
# `all_gather_tensor` is the name in torch 2.11. Releases that have both deprecate it.
all_gather_single = (
    getattr(_collectives, "all_gather_single", None) or _collectives.all_gather_tensor
)
