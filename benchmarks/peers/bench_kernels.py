"""Time peer kernels (vLLM, SGLang, FlashInfer), bandwidth bounds and custom kernels on one GPU.

hotloop must be importable.

On a machine with pip:     python pack_kernels.py peers.tar.xz
On the offline GPU host:   python bench_kernels.py peers.tar.xz --out results.json \\
                               [--cache built.tar.xz] [--save-cache built.tar.xz] \\
                               [--suite sampling] [--case 'batch=(1|64) '] [--extra custom.py]

FlashInfer takes about 20 minutes of CPU time to compile. Do that once, on any machine that has
nvcc and the host's Python packages (no GPU needed; compiles for Hopper), and pass it as --cache:

    python bench_kernels.py peers.tar.xz --build-only --save-cache built.tar.xz

The other peers compile in the first GPU run, whose --save-cache then holds everything.

--extra FILE adds implementations. FILE defines a function per suite, with the suite's name:
sampling(case), kv_write(case), relayout(case), offload(case), reload(case) or decode(case). Each
returns {name: call}, where call(i) runs once on input set i. The create_*_cases functions in
suites/ document a case's attributes and the result of a call:

    def sampling(case):
        return {"custom": lambda i: custom.sample(case.logits[i], case.temperature, case.top_k)}

Method. Suites first compile and check their outputs in parallel, then are timed one at a time.
"us" is the median device time per call over replays of one CUDA graph of many calls. The calls
cycle through input sets and L2 is flushed before each replay, so inputs come from device memory.
"eager_us" (smallest sizes) is wall time per call of a Python loop without a graph. For offload
and reload, "us" is the wall time of one call and a synchronize. Implementations named "floor.*"
are bandwidth bounds: they only move the case's "bytes".
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import triton

from installation import build_flashinfer, install_peer_imports, prepare_environment, save_cache
from suites import SUITES
from suites.decode import get_decode_jit_specs
from suites.sampling import get_sampling_jit_specs
from worker import run_worker


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("archive", type=Path, help="written by pack_kernels.py")
    parser.add_argument("--out", type=Path, default=Path("results.json"))
    parser.add_argument(
        "--suite", action="append", choices=list(SUITES), help="repeatable; default: all"
    )
    parser.add_argument(
        "--case", default="", help="regex on labels such as 'dist=flat mode=top_p batch=8 '"
    )
    parser.add_argument("--only", default="", help="regex on implementation names")
    parser.add_argument(
        "--skip", action="append", default=[], help="an implementation to omit; repeatable"
    )
    parser.add_argument(
        "--extra", action="append", default=[], help="a file of implementations; repeatable"
    )
    parser.add_argument("--cache", type=Path, help="compiled kernels from an earlier --save-cache")
    parser.add_argument(
        "--save-cache", type=Path, help="where to write the compiled kernels (.tar.xz)"
    )
    parser.add_argument(
        "--build-only", action="store_true", help="only compile FlashInfer; needs no GPU"
    )
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "peer-kernels"))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return run_worker(args)

    start_time = time.monotonic()
    env = prepare_environment(args)
    if args.build_only:
        os.environ.update(env, FLASHINFER_CUDA_ARCH_LIST="9.0a")
        if Path("/usr/local/cuda").is_dir():  # else FlashInfer infers it from nvcc's path
            os.environ.setdefault("CUDA_HOME", "/usr/local/cuda")
        install_peer_imports(args.work)
        for spec in get_sampling_jit_specs() + get_decode_jit_specs():
            build_flashinfer(spec)
        return save_cache(args)

    versions = {
        distribution.name: distribution.version
        for distribution in importlib.metadata.distributions(path=[str(args.work)])
    }
    versions |= {"torch": torch.__version__, "triton": triton.__version__}
    query = "--query-gpu=name,driver_version,power.limit,pcie.link.gen.max,pcie.link.width.max"
    gpu_description = subprocess.check_output(
        ["nvidia-smi", query, "--format=csv,noheader"], text=True
    )
    report: dict[str, Any] = {"gpu": gpu_description.strip(), "versions": versions, "rows": []}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        suite: subprocess.Popen([sys.executable, *sys.argv, f"--worker={suite}"], env=env, **pipes)
        for suite in args.suite or SUITES
    }

    def collect_rows(suite: str, sentinel: str | None) -> None:
        for line in workers[suite].stdout or ():
            if line == sentinel:
                break
            if line.startswith('{"suite"'):
                report["rows"].append(row := json.loads(line))
                print(
                    *(
                        f"{key}={value}"
                        for key, value in row.items()
                        if key not in ("bytes", "min_max_us")
                    )
                )
        report["seconds"] = round(time.monotonic() - start_time)
        args.out.write_text(json.dumps(report, indent=1))
        print(f"{suite}: {'ready' if sentinel else 'done'} at {report['seconds']} s", flush=True)

    for suite in workers:
        collect_rows(suite, sentinel="ready\n")
    save_cache(args)
    for suite, process in workers.items():
        assert process.stdin is not None
        process.stdin.close()
        collect_rows(suite, sentinel=None)
    failed_rows = [row for row in report["rows"] if not row.get("ok", "failed" not in row)]
    crashed_suites = [suite for suite, process in workers.items() if process.wait()]
    if failed_rows or crashed_suites:
        sys.exit(
            f"{len(failed_rows)} rows failed or gave wrong output; crashed suites: {crashed_suites}"
        )


if __name__ == "__main__":
    main()
