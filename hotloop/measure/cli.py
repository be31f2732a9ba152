"""`hotloop bench`."""

import argparse
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import triton

from hotloop.measure.call_modes import CALL_MODES, get_available_modes, measure_case
from hotloop.measure.roofline import measure_memory_bandwidth
from hotloop.ops.registry import REGISTRY, Op

_MIN_COLUMN_WIDTH = 11


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hotloop bench",
        description="Time ops against their bandwidth bound (the column `floor`), their PyTorch"
        " reference and the compiled reference. The replayed call modes report device time in a"
        " CUDA graph, and the others wall time.",
    )
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if available")
    parser.add_argument("--case", action="append", help="time only this case; repeatable")
    parser.add_argument(
        "--way", action="append", choices=CALL_MODES, help="time only this call mode; repeatable"
    )
    parser.add_argument("--list", action="store_true", help="print the ops and cases, and exit")
    parser.add_argument("--json", action="store_true", help="print one JSON object per case")
    return parser


def _select_cases(
    selected_ops: Sequence[Op], case_names: Sequence[str] | None
) -> list[tuple[Op, str, Mapping[str, Any]]]:
    """Return all benchmark cases, or the named ones, which may also be the tests' small cases."""
    cases = []
    for op in selected_ops:
        known_cases = {**op.samples, **op.benchmarks}
        for name in case_names or op.benchmarks:
            if name in known_cases:
                cases.append((op, name, known_cases[name]))
    return cases


def _describe_environment(device: torch.device) -> str:
    if device.type == "cuda":
        device_name = torch.cuda.get_device_name(device)
    else:
        device_name = f"CPU, {torch.get_num_threads()} threads"
    return (
        f"{device_name}, read bandwidth {measure_memory_bandwidth(device) / 1000:,.0f} GB/s; "
        f"torch {torch.__version__}, Triton {triton.__version__}; microseconds per call"
    )


def _print_row(label: str, cells: Iterable[str], columns: Sequence[str]) -> None:
    padded_cells = [
        cell.rjust(max(len(column), _MIN_COLUMN_WIDTH))
        for cell, column in zip(cells, columns, strict=True)
    ]
    print(label, *padded_cells, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _create_parser()
    options = parser.parse_args(argv)
    if unknown_ops := [name for name in options.ops if name not in REGISTRY]:
        parser.error(f"unknown op {unknown_ops[0]!r}; choose from {', '.join(sorted(REGISTRY))}")
    selected_ops = [REGISTRY[name] for name in options.ops or sorted(REGISTRY)]
    if options.list:
        for op in selected_ops:
            print(f"{op.name}:", *op.benchmarks)
        return 0

    cases = _select_cases(selected_ops, options.case)
    if unknown_cases := sorted(set(options.case or ()) - {name for _, name, _ in cases}):
        parser.error(f"unknown case {unknown_cases[0]!r}; --list prints the cases")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: no CUDA device is available")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    mode_names = options.way or get_available_modes(device)
    if unavailable_modes := sorted(set(mode_names) - set(get_available_modes(device))):
        parser.error(f"--way {unavailable_modes[0]} needs a CUDA device")

    print(_describe_environment(device), file=sys.stderr)
    columns = ["floor", *mode_names]
    label_width = max((len(f"{op.name} {name}") for op, name, _ in cases), default=0)
    if not options.json:
        _print_row(" " * label_width, columns, columns)
    for op, name, case in cases:
        row = measure_case(op, case, device, mode_names)
        if options.json:
            print(json.dumps({"op": op.name, "case": name, **row}), flush=True)
        else:
            cells = ["-" if row[column] is None else f"{row[column]:,.2f}" for column in columns]
            _print_row(f"{op.name} {name}".ljust(label_width), cells, columns)
    return 0
