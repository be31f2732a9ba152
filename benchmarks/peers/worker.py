"""The worker process of one suite: checks each implementation's output, then times it."""

import argparse
import ctypes
import functools
import itertools
import json
import os
import re
import runpy
import statistics
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from hotloop.measure.timing import Call, measure_graph_us, measure_wall_us
from installation import install_peer_imports
from suites import SUITES
from suites.case import Case, Implementations


def measure_implementation(case: Case, name: str, call: Call, is_timed: bool) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if hasattr(case, "reset"):
        case.reset()
    out = call(0)
    torch.cuda.synchronize()
    if hasattr(case, "error") and not name.startswith("floor."):
        row["error"] = round(case.error(out), 5)
        row["ok"] = row["error"] <= getattr(case, "tolerance", 0.01)
    if is_timed:
        if hasattr(case, "wall"):
            times_us = [measure_wall_us(call, 1, 1) for _ in range(7 if case.bytes > 500e6 else 21)]
        else:
            times_us = measure_graph_us(call, case.sets)
        row["us"] = round(statistics.median(times_us), 2)
        row["min_max_us"] = [round(min(times_us), 2), round(max(times_us), 2)]
        if getattr(case, "eager", False):
            row["eager_us"] = round(
                statistics.median(measure_wall_us(call, 30, case.sets) for _ in range(5)), 1
            )
    return row


def run_suite(args: argparse.Namespace, is_timed: bool) -> Iterator[dict[str, Any]]:
    suite_name = args.worker
    suite = SUITES[suite_name]
    extra_factories = [load_extra_file(path).get(suite_name) for path in args.extra]
    torch.manual_seed(0)
    # One small case compiles these suites' kernels, and their large cases exceed GPU memory when
    # the workers run concurrently.
    first_case_only = not is_timed and suite_name in ("relayout", "offload", "reload")
    for case in itertools.islice(suite.create_cases(), 1 if first_case_only else None):
        label = "".join(f"{key}={value} " for key, value in case.id.items())
        if not re.search(args.case, label):
            vars(case).clear()
            continue
        implementations: Implementations = {}
        for factory in filter(None, [suite.get_implementations, *extra_factories]):
            try:
                implementations |= factory(case)
            except Exception:
                traceback.print_exc()
        for name, call in implementations.items():
            if name in args.skip or not re.search(args.only, name):
                continue
            row = {"suite": suite_name, **case.id, "name": name, "bytes": case.bytes}
            try:
                row |= measure_implementation(case, name, call, is_timed)
            except Exception as error:
                row["failed"] = repr(error)[-400:]
                print(suite_name, label, name, traceback.format_exc()[-1500:], file=sys.stderr)
                try:
                    torch.cuda.synchronize()
                except Exception:  # the CUDA context is lost: restart without this implementation
                    os.execv(sys.executable, [sys.executable, *sys.argv, f"--skip={name}"])
                if not is_timed:
                    args.skip.append(name)
                    print(json.dumps(row), flush=True)
            yield row
        vars(case).clear()  # breaks the reference cycles through its callbacks
        torch.cuda.empty_cache()


@functools.cache
def load_extra_file(path: str) -> dict[str, Any]:
    return runpy.run_path(path)


def run_worker(args: argparse.Namespace) -> None:
    """Compile and check, print "ready", wait for stdin to close, then print rows as JSON lines."""
    install_peer_imports(args.work)
    torch.cuda.init()
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # for modules linked against the stub
    if build_kernels := SUITES[args.worker].build_kernels:
        build_kernels()
    torch.cuda.set_stream(torch.cuda.Stream())
    for _ in run_suite(args, is_timed=False):
        pass
    torch.cuda.empty_cache()
    print("ready", flush=True)
    sys.stdin.read()
    for row in run_suite(args, is_timed=True):
        print(json.dumps(row), flush=True)
