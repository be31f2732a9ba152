"""Sampling from Qwen3's vocabulary."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotloop.measure.timing import compute_set_count
from installation import build_flashinfer, run_build_jobs
from suites.case import BF16, DEVICE, Case, Implementations, create_random_bf16
from suites.roofline import read_tensor

VOCAB_SIZE = 151936
TEMPERATURE = 0.7
TOP_K = 50
TOP_P = 0.9
NUM_LOGPROBS = 5
BATCH_SIZES = (1, 8, 64, 256, 1024)


def get_sampling_jit_specs() -> list[Any]:
    from flashinfer.jit.cake_sampling import gen_cake_sampling_module
    from flashinfer.jit.sampling import gen_sampling_module
    from flashinfer.jit.topk import gen_topk_module

    return [gen_topk_module(), gen_sampling_module(), gen_cake_sampling_module()]


def build_sampling_kernels() -> None:
    from sglang.kernels.ops.sampling import argmax_jit, softmax_jit

    run_build_jobs(
        *(functools.partial(build_flashinfer, spec) for spec in get_sampling_jit_specs()),
        lambda: argmax_jit.argmax(create_random_bf16(1, VOCAB_SIZE)),
        lambda: softmax_jit.softmax(create_random_bf16(1, VOCAB_SIZE)),
    )


def create_logits(distribution: str, row_count: int) -> torch.Tensor:
    noise = torch.randn(row_count, VOCAB_SIZE, device=DEVICE)
    if distribution == "flat":
        return (2 * noise).to(BF16)
    # Zipf over a random order, with top-1 probability about 0.5 after the temperature.
    rank = torch.rand_like(noise).argsort(dim=-1) + 1
    return (20 + TEMPERATURE * (0.2 * noise - 1.73 * rank.log())).to(BF16)


def create_sampling_cases() -> Iterator[Case]:
    """logits [sets, batch, vocab] bf16 (read only); per-row temperature, top_k, top_p (None when
    unused), seeds; positions [sets, batch]; num_logprobs. A call returns the token ids, or a
    tuple that starts with them."""
    for distribution, batch_size in itertools.product(("flat", "peaked"), BATCH_SIZES):
        set_count = compute_set_count(2 * batch_size * VOCAB_SIZE)
        logits = create_logits(distribution, set_count * batch_size).view(
            set_count, batch_size, VOCAB_SIZE
        )
        create_row_tensor = functools.partial(torch.full, (batch_size,), device=DEVICE)
        for mode in ("greedy", "temperature", "top_k_top_p", "top_p", "top_k_top_p_logprobs"):
            case = Case(
                id={"dist": distribution, "mode": mode, "batch": batch_size},
                bytes=logits[0].nbytes,
                sets=set_count,
                eager=batch_size == 1,
                logits=list(logits),
                temperature=create_row_tensor(0.0 if mode == "greedy" else TEMPERATURE),
                top_k=create_row_tensor(TOP_K, dtype=torch.int32) if "top_k" in mode else None,
                top_p=create_row_tensor(TOP_P) if "top_p" in mode else None,
                seeds=torch.randint(1 << 62, (batch_size,), device=DEVICE),
                # Per-set RNG offsets: an inverse-CDF sampler's time depends on its random number.
                positions=[
                    torch.randint(1 << 20, (batch_size,), device=DEVICE) for _ in range(set_count)
                ],
                num_logprobs=NUM_LOGPROBS if "logprobs" in mode else None,
            )
            case.error = functools.partial(compute_sampling_error, case)
            yield case


def compute_sampling_error(case: Case, out: Any) -> float:
    """Return the fraction of tokens outside the allowed set. This does not test frequencies."""
    tokens = (out[0] if isinstance(out, tuple) else out).view(-1, 1)[:64].long()
    scaled_logits = case.logits[0][:64].float() / TEMPERATURE
    kept_count = VOCAB_SIZE if case.top_k is None else TOP_K
    if case.id["mode"] == "greedy":
        kept_count = 1
    top_logits = scaled_logits.topk(kept_count).values
    if case.top_p is not None:
        # bf16 logits tie, and some peers keep every tie of the k-th. Allow that larger mass.
        kept = scaled_logits.masked_fill(scaled_logits < top_logits[:, -1:], -torch.inf)
        probs = (top_logits - kept.logsumexp(-1, keepdim=True)).exp()
        top_logits = top_logits.masked_fill(probs.cumsum(-1) - probs > TOP_P + 0.005, float("inf"))
    is_outside = scaled_logits.gather(1, tokens) < top_logits.amin(-1, keepdim=True)
    return is_outside.float().mean().item()


def get_sampling_implementations(case: Case) -> Implementations:
    import flashinfer
    from flashinfer import cake_sampling
    from sglang.kernels.ops.sampling import argmax_jit, softmax_jit
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
    from vllm.v1.worker.gpu.sample import greedy_argmax, gumbel, logprob

    input_logits = case.logits
    temperature = case.temperature
    top_k = case.top_k
    top_p = case.top_p
    rows = torch.arange(len(temperature), dtype=torch.int32, device=DEVICE)
    top_k_indices = torch.arange(TOP_K, device=DEVICE)
    rng_options = [{"seed": case.seeds, "offset": positions} for positions in case.positions]

    def sample_gumbel(
        set_index: int, logits: torch.Tensor, apply_temperature: bool
    ) -> torch.Tensor:
        return gumbel.gumbel_sample(
            logits,
            rows,
            temperature,
            case.seeds,
            case.positions[set_index],
            apply_temperature,
            False,
        )

    def compute_scaled_logits(set_index: int) -> torch.Tensor:
        logits = input_logits[set_index].float()
        gumbel.apply_temperature(logits, rows, temperature)
        return logits

    def add_logprobs(tokens: torch.Tensor, logits: torch.Tensor) -> Any:
        if case.num_logprobs is None:
            return tokens
        return tokens, logprob.compute_topk_scores(logits, case.num_logprobs, tokens.long())

    def run_vllm_sampler(set_index: int, raw: bool = False) -> Any:
        """Run the kernels of vLLM's Sampler when it does not dispatch to FlashInfer."""
        logits = apply_top_k_top_p_triton(compute_scaled_logits(set_index), top_k, top_p)
        return add_logprobs(
            sample_gumbel(set_index, logits, False), input_logits[set_index] if raw else logits
        )

    def run_flashinfer_sampler(set_index: int, top_k_max: int | None) -> Any:
        tokens = flashinfer.sampling.top_k_top_p_sampling_from_logits(
            compute_scaled_logits(set_index),
            top_k,
            top_p,
            top_k_max=top_k_max,
            **rng_options[set_index],
        )
        return add_logprobs(tokens, input_logits[set_index])

    def sample_top_k_first(set_index: int) -> Any:
        """Select the top k of the bf16 logits, then sample from those candidates."""
        values, token_ids = flashinfer.top_k(
            input_logits[set_index], TOP_K, sorted=True, deterministic=True
        )
        probs = (
            (values / temperature[:, None])
            .masked_fill(top_k_indices >= top_k[:, None], -torch.inf)
            .softmax(-1)
        )
        sampled_indices = flashinfer.sampling.top_p_sampling_from_probs(
            probs, top_p, **rng_options[set_index]
        ).long()[:, None]
        return token_ids.gather(1, sampled_indices)

    def sample_from_probs(softmax: Callable[..., torch.Tensor], set_index: int) -> Any:
        probs = softmax(input_logits[set_index], temperature)
        if top_p is None:
            return flashinfer.sampling.sampling_from_probs(probs, **rng_options[set_index])
        if top_k is None:
            return flashinfer.sampling.top_p_sampling_from_probs(
                probs, top_p, **rng_options[set_index]
            )
        tokens = cake_sampling.top_k_top_p_sampling_from_probs(probs, top_k, top_p, top_k_max=TOP_K)
        return add_logprobs(tokens, input_logits[set_index])

    def sample_with_cake_logprobs(set_index: int) -> Any:
        """Read the logprobs from the sorted candidates in the cake sampler's workspace."""
        values, kept = torch.empty(2, len(temperature), 1024, device=DEVICE)
        token_ids = torch.empty_like(values, dtype=torch.int32)
        cake_workspace = values, token_ids, torch.empty_like(top_k)
        tokens = cake_sampling.top_k_top_p_sampling_from_probs(
            softmax_jit.softmax(input_logits[set_index], temperature),
            top_k,
            top_p,
            top_k_max=TOP_K,
            renorm_out=kept,
            workspace=cake_workspace,
        )
        sampled_indices = (
            (token_ids[:, :TOP_K] == tokens[:, None]).view(torch.uint8).argmax(-1, keepdim=True)
        )
        logprobs = kept[:, :TOP_K].log()
        top_slice = slice(None), slice(case.num_logprobs)
        return (
            tokens,
            logprobs.gather(1, sampled_indices),
            sampled_indices + 1,
            token_ids[top_slice],
            logprobs[top_slice],
        )

    implementations: Implementations = {
        "floor.read": lambda set_index: read_tensor(input_logits[set_index])
    }
    if case.id["mode"] == "greedy":
        workspace = torch.zeros(len(temperature), dtype=torch.int64, device=DEVICE)
        return implementations | {
            "torch.argmax": lambda set_index: input_logits[set_index].argmax(-1),
            "vllm.sampler": lambda set_index: sample_gumbel(
                set_index, input_logits[set_index], False
            ),
            "vllm.greedy_argmax": lambda set_index: greedy_argmax.greedy_argmax(
                input_logits[set_index]
            ),
            "sglang.argmax": lambda set_index: argmax_jit.argmax(
                input_logits[set_index], workspace=workspace
            ),
        }
    # With logprobs, "_raw" marks those of the unprocessed logits (vLLM's default).
    suffix = "_raw" if case.num_logprobs else ""
    sampler_name = ("cake" if top_k is not None else "sample") + suffix
    implementations["vllm.sampler"] = run_vllm_sampler
    implementations[f"flashinfer.softmax+{sampler_name}"] = functools.partial(
        sample_from_probs, flashinfer.sampling.softmax
    )
    implementations[f"sglang.softmax+flashinfer.{sampler_name}"] = functools.partial(
        sample_from_probs, softmax_jit.softmax
    )
    if top_p is None:
        implementations["vllm.gumbel_bf16"] = lambda set_index: sample_gumbel(
            set_index, input_logits[set_index], True
        )
        implementations["flashinfer.from_logits"] = lambda set_index: (
            flashinfer.sampling.sampling_from_logits(
                compute_scaled_logits(set_index), **rng_options[set_index]
            )
        )
    if top_k is not None:
        implementations[f"flashinfer.from_logits{suffix}"] = lambda set_index: (
            run_flashinfer_sampler(set_index, None)
        )
        implementations[f"flashinfer.from_logits_kmax{suffix}"] = lambda set_index: (
            run_flashinfer_sampler(set_index, TOP_K)
        )
    if top_k is not None and not suffix:
        implementations["flashinfer.top_k_first"] = sample_top_k_first
    if suffix:
        implementations["sglang.softmax+flashinfer.cake"] = sample_with_cake_logprobs
        implementations["vllm.sampler_raw"] = lambda set_index: run_vllm_sampler(
            set_index, raw=True
        )
    return implementations
