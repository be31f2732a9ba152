"""Compares a graph mode's logprobs with eager mode's."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hotloop.engine.llm import LLM
from hotloop.engine.prompts import Prompt, split_prompts
from hotloop.engine.sampling_params import SamplingParams
from hotloop.engine.stream import Completion

PREFILL_TOLERANCE = 0.0689
DECODE_TOLERANCE = 0.1378
TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Comparison:
    """The differences between the logprobs of two runs."""

    prefill: float  # the largest absolute difference at the first output token
    decode: float  # the largest absolute difference at a later token
    tokens: int  # the number of compared tokens
    diverged: int  # the number of prompts for which the runs sampled different tokens

    def __str__(self) -> str:
        return (
            f"largest logprob difference {self.prefill:.4g} at prefill (limit {PREFILL_TOLERANCE})"
            f" and {self.decode:.4g} in decode (limit {DECODE_TOLERANCE}), over {self.tokens}"
            f" tokens; {self.diverged} prompts diverged at a near-tie"
        )


def compare_completions(expected: Sequence[Completion], actual: Sequence[Completion]) -> Comparison:
    """Compare two greedy runs that have top logprobs. Raises AssertionError if they disagree."""
    max_prefill_difference = 0.0
    max_decode_difference = 0.0
    token_count = 0
    diverged_count = 0
    mismatches = []
    for prompt_index, completions in enumerate(zip(expected, actual, strict=True)):
        _check_completions(prompt_index, *completions)
        for index, (expected_id, actual_id, difference) in enumerate(_compare_tokens(*completions)):
            token_count += 1
            if index == 0:
                tolerance = PREFILL_TOLERANCE
                max_prefill_difference = max(max_prefill_difference, difference)
            else:
                tolerance = DECODE_TOLERANCE
                max_decode_difference = max(max_decode_difference, difference)
            if not difference <= tolerance:  # also true for NaN
                mismatches.append(
                    f"prompt {prompt_index}, token {index}: ids {expected_id} and {actual_id},"
                    f" logprobs differ by {difference:.4g}"
                )
            if expected_id != actual_id:  # later tokens have different contexts
                diverged_count += 1
                break
    comparison = Comparison(
        max_prefill_difference, max_decode_difference, token_count, diverged_count
    )
    if mismatches:
        raise AssertionError(f"{mismatches[0]} ({len(mismatches)} over the limit); {comparison}")
    return comparison


def _check_completions(prompt_index: int, expected: Completion, actual: Completion) -> None:
    if error := expected.error or actual.error:
        raise AssertionError(f"prompt {prompt_index} failed: {error}")
    lengths = {
        len(values or ())
        for completion in (expected, actual)
        for values in (completion.token_ids, completion.top_logprobs)
    }
    if len(lengths) > 1 or 0 in lengths:
        raise AssertionError(f"prompt {prompt_index} lacks tokens or logprobs in one of the runs")


def _compare_tokens(expected: Completion, actual: Completion) -> Iterator[tuple[int, int, float]]:
    """Yield both runs' token ids, and the larger of those two tokens' logprob differences."""
    assert expected.top_logprobs and actual.top_logprobs
    for expected_id, actual_id, expected_top, actual_top in zip(
        expected.token_ids,
        actual.token_ids,
        expected.top_logprobs,
        actual.top_logprobs,
        strict=True,
    ):
        difference = max(
            abs(expected_top[token_id] - actual_top[token_id])
            if token_id in expected_top and token_id in actual_top
            else math.inf
            for token_id in (expected_id, actual_id)
        )
        yield expected_id, actual_id, difference


def compare_logprobs(
    model: str | os.PathLike[str],
    prompts: Iterable[Prompt],
    *,
    max_tokens: int = 32,
    **llm_options: Any,
) -> Comparison:
    """Run `prompts` greedily in a graph mode and in eager mode, and print the largest differences.

    `llm_options` are passed to `LLM`, except that `graph_mode="auto"` means "full" on a CPU too.
    Raises AssertionError if the runs disagree, or if no CUDA graph was replayed on a GPU.
    """
    if not (batch := split_prompts(prompts)):
        raise ValueError("prompts must not be empty")
    if llm_options.get("graph_mode", "auto") == "auto":
        llm_options["graph_mode"] = "full"
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, logprobs=TOP_LOGPROBS, ignore_eos=True
    )
    with LLM(model, **llm_options) as llm:
        actual = llm.generate(batch, params)
        if llm.device.type == "cuda" and not llm.stats().graph_replays:
            raise AssertionError(f"no CUDA graph was replayed in graph_mode {llm.graph_mode}")
    llm_options.update(graph_mode="eager", static_kernels=False)
    with LLM(model, **llm_options) as eager_llm:
        expected = eager_llm.generate(batch, params)
    comparison = compare_completions(expected, actual)
    print(f"{llm.graph_mode} against eager: {comparison}")
    return comparison
