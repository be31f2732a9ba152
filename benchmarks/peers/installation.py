"""Unpack the peers' kernels, make them importable, and compile them."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
from collections import namedtuple
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl


def install_stub_module(name: str, **attributes: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes)


def install_peer_imports(work_directory: Path) -> None:
    """Make the peers importable, with stubs for the server modules that they import."""
    sys.path.insert(0, str(work_directory))
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        has_device_capability=lambda _: True,
        fp8_dtype=lambda: torch.float8_e4m3fn,
    )
    output_fields = "logprob_token_ids logprobs selected_token_ranks"
    output_fields += " cu_num_generated_tokens cu_num_generated_tokens_tensor"
    install_stub_module("vllm.triton_utils", triton=triton, tl=tl, HAS_TRITON=True)
    install_stub_module("vllm.envs", VLLM_BATCH_INVARIANT=False)
    install_stub_module("vllm.logger", init_logger=lambda _: None)
    install_stub_module("vllm.platforms", current_platform=platform, CpuArchEnum=object)
    install_stub_module("vllm.platforms.interface", DeviceCapability=object)
    install_stub_module("vllm.config.model", PROCESSED_LOGPROBS_MODES=(), LogprobsMode=str)
    install_stub_module("vllm.utils.flashinfer", has_flashinfer=lambda: True)
    install_stub_module("vllm.sampling_params", MAX_LOGPROB_TOKEN_IDS=128, SamplingParams=object)
    install_stub_module(
        "vllm.v1.outputs", LogprobsTensors=namedtuple("Out", output_fields, defaults=(None, None))
    )
    install_stub_module(
        "vllm.v1.worker.gpu.buffer_utils", StagedWriteTensor=object, UvaBackedTensor=object
    )
    install_stub_module("vllm.v1.worker.gpu.spec_decode.draft_logits", draft_logits_row=None)
    install_stub_module(
        "vllm.v1.kv_cache_interface",
        KVQuantMode=object,
        is_quantized_kv_cache=lambda dtype: dtype.startswith("fp8"),
    )
    install_stub_module(
        "vllm.model_executor.layers.quantization.utils.quant_utils",
        FP8_DTYPE=torch.float8_e4m3fn,
        get_fp8_min_max=lambda: (-448.0, 448.0),
    )
    install_stub_module(
        "vllm.model_executor.warmup.jit_warmup_triton_helper",
        DispatchSpec=object,
        TritonWarmupTensor=object,
        triton_kernel_dispatcher_with_warmup=lambda **_: lambda fn: fn,
    )
    install_stub_module("sglang.srt.utils", is_gfx95_supported=lambda: False)
    install_stub_module("sglang.srt.utils.device", is_cuda=lambda: True)


def build_flashinfer(spec: Any) -> None:
    """Compile one FlashInfer module into the directory where it looks for prebuilt ones."""
    if not spec.is_aot:
        spec.build(verbose=False, need_lock=True)
        spec.aot_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(spec.jit_library_path, spec.aot_path)


def run_build_jobs(*jobs: Callable[[], Any]) -> None:
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            if error := future.exception():
                print(f"build failed: {str(error)[-2000:]}", file=sys.stderr)


def prepare_environment(args: argparse.Namespace) -> dict[str, str]:
    """Unpack the archives and return the workers' environment."""
    work_directory = args.work
    cache_directory = work_directory / "built"
    if not (work_directory / ".unpacked").exists():
        with tarfile.open(args.archive) as archive:
            archive.extractall(work_directory, filter="data")
        (work_directory / ".unpacked").touch()
    (cache_directory / "flashinfer").mkdir(parents=True, exist_ok=True)
    if args.cache:
        with tarfile.open(args.cache) as archive:
            archive.extractall(cache_directory, filter="data")
    if not (prebuilt_directory := work_directory / "flashinfer/data/aot").exists():
        prebuilt_directory.symlink_to(cache_directory / "flashinfer")
    # Not every CUDA toolkit has curand.h, but the wheels that torch depends on do.
    include_directories = Path(torch.__file__).parents[1].glob("nvidia/cu1*/include")
    # FlashInfer links against libcuda.so, which a machine without a GPU lacks. A stub suffices.
    link_command = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.devnull]
    subprocess.run([*link_command, "-o", work_directory / "libcuda.so"], check=True)
    return os.environ | {
        "LIBRARY_PATH": os.pathsep.join(
            filter(None, [os.environ.get("LIBRARY_PATH"), str(work_directory)])
        ),
        "CPATH": os.pathsep.join(
            filter(None, [os.environ.get("CPATH"), *map(str, include_directories)])
        ),
        "FLASHINFER_WORKSPACE_BASE": str(work_directory),
        "SGLANG_JIT_CACHE_DIR": str(cache_directory / "sglang"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache_directory / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": str(cache_directory / "triton"),
        "TRITON_STORE_BINARY_ONLY": "1",
    }


def save_cache(args: argparse.Namespace) -> None:
    if args.save_cache:
        with tarfile.open(args.save_cache, "w:xz", preset=1) as archive:
            archive.add(args.work / "built", ".")
