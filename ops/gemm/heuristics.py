"""Selection of a GEMM's kernel and tile sizes. The constants were measured on an H100."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

from triton import cdiv, next_power_of_2

from hotloop.ops.gemm.config import GemmConfig, GemmProblem, Regime
from hotloop.ops.gemm.weight_formats import FLOAT
from hotloop.ops.launch import DeviceProperties

FEW_ROWS = 64  # up to this M, a Triton kernel is faster than cuBLAS for any 16-bit weight
_MAX_FLOAT_M = 256  # above this M, cuBLAS is always faster
_MAX_GEMV_M = 2  # for quantized weights and experts. Each row reads its weights separately.
_MAX_GEMV_ROW_BYTES = 16384
_MAX_RESIDENT_BYTES = 200 << 10  # of an SM's 256 KB of registers
_MAX_SCAN_SIZE = 1024

# The cost model of the pipelined kernel.
_HBM_BYTES_PER_NS = 3000
_SM_BYTES_PER_NS = 62
_LAUNCH_NS = 1000
_MAX_LATENCY_BOUND_NS = 10000  # above this time and above `FEW_ROWS`, cuBLAS is faster
_MAX_PREFETCH_BYTES = 4 << 20  # more would delay the loads of the previous kernel


def select_gemm_config(gpu: DeviceProperties, problem: GemmProblem) -> GemmConfig:
    if _should_use_gemv(problem):
        return _select_gemv_config(gpu, problem)
    if problem.expert_count:
        return _select_grouped_config(gpu, problem)
    if problem.weight_format == FLOAT:
        return _select_float_config(gpu, problem)
    return _select_quantized_config(gpu, problem)


def select_per_head_config(problem: GemmProblem) -> GemmConfig:
    """A tile spans all of K. Both operands together take at most 96 KB, which fits every GPU."""
    block_k = max(next_power_of_2(problem.k), 16)
    if problem.m <= 16:
        block_m, weight_tile_bytes = 16, 16 << 10
    else:
        block_m, weight_tile_bytes = 32, 32 << 10
    block_n = min(weight_tile_bytes // (block_k * problem.operand_size), next_power_of_2(problem.n))
    return GemmConfig(Regime.PER_HEAD, block_m, min(max(block_n, 16), 128), block_k)


def _is_aligned_16_bit(problem: GemmProblem) -> bool:
    return problem.k > 0 and problem.operand_size == 2 and problem.is_aligned


def _should_use_gemv(problem: GemmProblem) -> bool:
    row_bytes = problem.k * problem.operand_size
    if not problem.is_contiguous or row_bytes > _MAX_GEMV_ROW_BYTES:
        return False
    if problem.expert_count or problem.weight_format != FLOAT:
        return problem.m <= _MAX_GEMV_M
    # Too large to be register-resident, yet so small that the latency of a launch matters.
    is_medium_weight = problem.k >= 2048 and 8 << 20 <= problem.n * row_bytes <= 64 << 20
    return problem.m == 1 and is_medium_weight and _is_aligned_16_bit(problem)


def _select_gemv_config(gpu: DeviceProperties, problem: GemmProblem) -> GemmConfig:
    block_k = max(next_power_of_2(problem.k), 16)
    is_int8 = problem.operand_size == 1
    # Each option is (bytes per tile, warps, programs per SM).
    with_8_warps = (65536, 8, 1) if is_int8 else (32768, 8, 2)
    with_16_warps = (65536, 16, 1)
    if block_k > 4096 and not is_int8:  # 8 warps would spill registers
        tile_bytes, num_warps, programs_per_sm = gpu.choose(with_16_warps, with_8_warps)
    else:
        tile_bytes, num_warps, programs_per_sm = gpu.choose(with_8_warps, with_16_warps)
    block_n = min(max(tile_bytes // (block_k * problem.operand_size), 2), 32)
    tiles_per_token = problem.top_k * cdiv(problem.n, block_n)
    return GemmConfig(
        Regime.GEMV,
        block_n=block_n,
        block_k=block_k,
        num_warps=num_warps,
        # With 16 warps on an SM, a thread has 128 registers, which hold two tiles.
        max_registers=128 if num_warps * programs_per_sm == 16 else None,
        gate_up_interleave=1 if problem.gated else 0,
        tiles_per_program=cdiv(tiles_per_token, programs_per_sm * gpu.sm_count),
    )


def _select_float_config(gpu: DeviceProperties, problem: GemmProblem) -> GemmConfig:
    """Select the candidate of the lowest estimated cost. Autotuning times the next two as well."""
    if _is_aligned_16_bit(problem) and problem.m <= _MAX_FLOAT_M:
        # Rounded, so that the kernel changes only at powers of two.
        problem = problem._replace(m=max(next_power_of_2(problem.m), 8))
        for generate_candidates in _generate_resident_candidates, _generate_pipelined_candidates:
            candidates = sorted(generate_candidates(gpu, problem), key=itemgetter(0))
            if candidates:
                return gpu.choose(*(config for _, config in candidates[:3]))
    return GemmConfig(Regime.CUBLAS)


def _generate_tile_shapes(
    m: int, n: int, block_n_options: Sequence[int]
) -> Iterator[tuple[int, int, int]]:
    """Yield `block_m`, `block_n` and the number of tiles."""
    for block_m in 8, 16, 32, 64, 128:
        if block_m <= m:
            for block_n in block_n_options:
                yield block_m, block_n, cdiv(m, block_m) * cdiv(n, block_n)


def _generate_resident_candidates(
    gpu: DeviceProperties, problem: GemmProblem
) -> Iterator[tuple[float, GemmConfig]]:
    """Yield the register-resident configs that fit in one wave, each with its relative cost."""
    block_n_options = (16, 32, 48, 64) if problem.gated else (8, 16, 32, 48, 64)
    for block_m, block_n, tile_count in _generate_tile_shapes(
        problem.m, problem.n, block_n_options
    ):
        resident_rows = block_n + block_m * (3 if problem.has_norm else 1)
        fits_registers = resident_rows * problem.k * problem.operand_size <= _MAX_RESIDENT_BYTES
        # A larger M qualifies only with a weight as narrow as a router's.
        is_skinny = problem.m <= 32 or (block_m == 8 and block_n <= 16)
        if not (is_skinny and fits_registers and tile_count <= gpu.sm_count):
            continue
        # An MMA instruction takes 16 channels, so `block_n == 8` only serves to make a weight fit.
        cost = (block_n if block_n > 8 else 17) + block_m * (4 if problem.has_norm else 2)
        config = GemmConfig(
            Regime.REGISTER_RESIDENT,
            block_m=block_m,
            block_n=block_n,
            num_warps=8,
            gate_up_interleave=min(8, block_n // 2) if problem.gated else 0,
        )
        yield cost, config


def _generate_pipelined_candidates(
    gpu: DeviceProperties, problem: GemmProblem
) -> Iterator[tuple[float, GemmConfig]]:
    """Yield the pipelined configs that can beat cuBLAS, each with its time in nanoseconds."""
    padded_m = max(problem.m, 16)
    hbm_time = problem.operand_size * problem.n * problem.k / _HBM_BYTES_PER_NS
    for block_m, block_n, tile_count in _generate_tile_shapes(
        padded_m, problem.n, (32, 48, 64, 128)
    ):
        # One operand must have the 64 rows of Hopper's WGMMA. `block_n == 48` is padded to that.
        if block_m < min(padded_m, 64) or (block_m < 64 and block_n < 48):
            continue
        for split_k in (1,) if problem.gated else (1, 2, 4, 8):
            wave_count = cdiv(tile_count * split_k, gpu.sm_count)
            k_per_split = cdiv(problem.k, 128 * split_k) * 128
            bytes_per_sm = problem.operand_size * k_per_split * (block_m + block_n) * wave_count
            load_time = bytes_per_sm / _SM_BYTES_PER_NS
            time = max(load_time, hbm_time) + load_time / 4
            if split_k > 1:  # the reduction kernel; the factor of 16 is fitted
                time += _LAUNCH_NS + 16 * split_k * problem.m * problem.n / _HBM_BYTES_PER_NS
            if problem.m <= FEW_ROWS or time <= _MAX_LATENCY_BOUND_NS:
                yield (
                    time,
                    _create_pipelined_config(
                        gpu, problem, block_m, block_n, split_k, is_single_wave=wave_count == 1
                    ),
                )


def _create_pipelined_config(
    gpu: DeviceProperties,
    problem: GemmProblem,
    block_m: int,
    block_n: int,
    split_k: int,
    is_single_wave: bool,
) -> GemmConfig:
    """Derive the other parameters of a latency-bound pipelined GEMM from its tile shape.

    Under PDL, programs are assigned to whichever SMs become free first. To spread a single wave
    over all SMs, each of its programs takes more than half of the shared memory.
    """
    operand_rows = block_m + next_power_of_2(block_n)
    bytes_per_k = operand_rows * problem.operand_size
    is_large_tile = operand_rows >= (192 if is_single_wave else 128)
    fits_three_stages = 3 * 128 * bytes_per_k <= gpu.shared_memory
    block_k = 128 if fits_three_stages and not is_large_tile and problem.k % 128 == 0 else 64
    min_shared_memory = gpu.shared_memory // (2 if is_single_wave else 4)
    k_per_split = cdiv(problem.k, split_k * block_k) * block_k
    prefetch_program_count = 2 * gpu.sm_count
    prefetched_rows = min(problem.n * split_k, prefetch_program_count * block_n)
    prefetch_k = _MAX_PREFETCH_BYTES // (problem.operand_size * prefetched_rows) // 64 * 64
    interleave = 8 if block_m < 64 else 1
    return GemmConfig(
        Regime.PIPELINED,
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        num_warps=8 if block_m == 128 else 4,
        num_stages=max(min_shared_memory // (bytes_per_k * block_k) + 1, 3),
        gate_up_interleave=interleave if problem.gated else 0,
        k_per_split=k_per_split,
        prefetch_k=min(prefetch_k, k_per_split),
        prefetch_program_count=prefetch_program_count,
        split_k=cdiv(problem.k, k_per_split),
        launch_dependents_early=True,
        preload_epilogue=True,
    )


def _select_quantized_config(gpu: DeviceProperties, problem: GemmProblem) -> GemmConfig:
    """Tile sizes for a dense layer that has no cuBLAS fallback. They were tuned for int8."""
    n_tile_count = cdiv(problem.n, 64)
    if problem.m <= 16:
        block_n = 32 if problem.n > 24 * gpu.sm_count else 16
        tile = dict(block_m=16, block_n=block_n, block_k_bytes=512, num_warps=2, max_stages=4)
    elif problem.m > 256:
        tile = dict(block_m=128, block_n=128, block_k_bytes=128, num_warps=4, max_stages=3)
    elif 2 * cdiv(problem.m, 32) * n_tile_count <= gpu.sm_count:
        # The smaller `block_m` is faster as long as half of the SMs stay free for the next kernels.
        tile = dict(block_m=32, block_n=64, block_k_bytes=256, num_warps=4, max_stages=5)
    else:
        is_single_wave = cdiv(problem.m, 64) * n_tile_count <= gpu.sm_count
        max_stages = 6 if is_single_wave else 4
        tile = dict(block_m=64, block_n=64, block_k_bytes=256, num_warps=4, max_stages=max_stages)
    prefetch_bytes = 4096 if problem.m <= 256 else 0
    config = _fit_config(gpu, problem, Regime.PIPELINED, prefetch_bytes=prefetch_bytes, **tile)
    return config._replace(group_m=8)


def _select_grouped_config(gpu: DeviceProperties, problem: GemmProblem) -> GemmConfig:
    # Rounded, so that the kernel changes only at powers of two.
    assignment_count = next_power_of_2(problem.m) * problem.top_k
    prefetch_bytes = 0
    if assignment_count > 64 * problem.expert_count:
        block_n = 256 if problem.operand_size < 4 else 64
        tile = dict(block_m=128, block_n=block_n, block_k_bytes=128, num_warps=8, max_stages=3)
    elif assignment_count > 8 * problem.expert_count:
        tile = dict(block_m=64, block_n=128, block_k_bytes=128, num_warps=4, max_stages=4)
    elif problem.operand_size == 1:  # small stages let four programs share an SM
        tile = dict(block_m=16, block_n=64, block_k_bytes=128, num_warps=4, max_stages=5)
        prefetch_bytes = 512
    else:
        tile = dict(block_m=16, block_n=64, block_k_bytes=256, num_warps=4, max_stages=4)
        prefetch_bytes = 1024
    config = _fit_config(gpu, problem, Regime.GROUPED, prefetch_bytes=prefetch_bytes, **tile)
    needs_sort = assignment_count > _MAX_SCAN_SIZE or config.block_m > 32
    return config._replace(
        prefetch_program_count=2 * gpu.sm_count,
        scan_size=0 if needs_sort else max(next_power_of_2(assignment_count), 128),
    )


def _fit_config(
    gpu: DeviceProperties,
    problem: GemmProblem,
    regime: Regime,
    *,
    block_m: int,
    block_n: int,
    block_k_bytes: int,
    num_warps: int,
    max_stages: int,
    prefetch_bytes: int,
) -> GemmConfig:
    """Convert sizes in bytes to elements, and limit them to K and to the GPU's shared memory."""
    block_k = min(block_k_bytes // problem.operand_size, max(next_power_of_2(problem.k), 32))
    stage_bytes = (block_m + block_n) * block_k * problem.operand_size
    return GemmConfig(
        regime,
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        num_warps=num_warps,
        num_stages=min(max_stages, gpu.shared_memory // stage_bytes),
        gate_up_interleave=1 if problem.gated else 0,
        k_per_split=problem.k,
        prefetch_k=min(prefetch_bytes // problem.operand_size, problem.k),
    )
