"""The calls that dominate a decode or prefill step, as meta tensors of published models' shapes."""

import functools

import torch

from compile_tests.offline import GPUS, compile_op, get_kernel_resources
from hotloop.ops.registry import REGISTRY

VOCAB_SIZE = 151936


def create_tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


create_floats = functools.partial(create_tensor, dtype=torch.float32)
create_integers = functools.partial(create_tensor, dtype=torch.int64)


def create_linear_call(m, weight_sizes, k, has_norm=False, **options):
    return "fused_linear", dict(
        x=create_tensor(m, k),
        weights=[create_tensor(n, k) for n in weight_sizes],
        norm_weight=create_tensor(k) if has_norm else None,
        settled=True,
        **options,
    )


def create_int8_call(m, n, k):
    weight = create_tensor(n, k, dtype=torch.int8)
    return "int8_linear", dict(x=create_tensor(m, k), weight=weight, weight_scale=create_floats(n))


def create_caches(dtype):
    return {name: create_tensor(4096, 16, 8, 128, dtype=dtype) for name in ("k_cache", "v_cache")}


def create_attention_call(sequence_count, token_count, cache_dtype=torch.bfloat16):
    is_decode = sequence_count == token_count
    return "paged_attention", dict(
        q=create_tensor(token_count, 16, 128),
        **create_caches(cache_dtype),
        block_table=create_integers(sequence_count, 64, dtype=torch.int32),
        seq_lens=create_integers(sequence_count, dtype=torch.int32),
        query_starts=None if is_decode else create_integers(sequence_count + 1, dtype=torch.int32),
    )


def create_write_call(token_count):
    k, v = create_tensor(token_count, 8, 128), create_tensor(token_count, 8, 128)
    caches = create_caches(torch.float8_e4m3fn)
    return "write_kv", dict(k=k, v=v, **caches, slots=create_integers(token_count))


def create_sample_call(row_count):
    return "sample", dict(
        logits=create_tensor(row_count, VOCAB_SIZE),
        temperature=create_floats(row_count),
        seeds=create_integers(row_count),
        positions=create_integers(row_count),
    )


def create_expert_call(token_count):
    return "expert_linear", dict(
        x=create_tensor(token_count, 2048),
        ids=create_integers(token_count, 6, dtype=torch.int32),
        weight=create_tensor(64, 2816, 2048),
        gated=True,
    )


# For each case: the call, and whether its largest kernel must have a `cp.async` pipeline.
CASES = {
    "stacked_qkv_1": (create_linear_call(1, (2048, 1024, 1024), 1024, has_norm=True), False),
    "stacked_qkv_64": (create_linear_call(64, (2048, 1024, 1024), 1024), True),
    "stacked_gate_up_8": (create_linear_call(8, (12288, 12288), 4096, gated=True), True),
    "gemv": (create_linear_call(1, (4096,), 4096), False),
    "split_k_64": (create_linear_call(64, (1024,), 3072, residual=create_tensor(64, 1024)), True),
    "int8_gemv": (create_int8_call(1, 3648, 2048), False),
    "int8_64": (create_int8_call(64, 3648, 2048), True),
    "experts_64": (create_expert_call(64), True),
    "decode_attention": (create_attention_call(64, 64), True),
    "decode_attention_fp8": (create_attention_call(64, 64, torch.float8_e4m3fn), True),
    "prefill_attention": (create_attention_call(1, 1024), True),
    "write_kv": (create_write_call(1024), False),
    "rms_norm": (("rms_norm", dict(x=create_tensor(64, 4096), weight=create_tensor(4096))), False),
    "sample": (create_sample_call(64), False),
}


def compile_case(case_name):
    """Return the resources of each kernel that the case launches on sm_90, by kernel name."""
    (op_name, keywords), _ = CASES[case_name]
    op = REGISTRY[op_name]
    args = [keywords.get(name, parameter.default) for name, parameter in op.parameters.items()]
    return {kernel.name: get_kernel_resources(kernel) for kernel in compile_op(op, args, GPUS[90])}
