"""Rollouts for TRL's `GRPOTrainer` from a colocated `LLM`; see docs/rl.md."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

from hotloop.engine.llm import LLM
from hotloop.engine.sampling_params import SamplingParams

RolloutFunc = Callable[[list[Any], Any], dict[str, Any]]

# The `SamplingParams` field for each of transformers' generation arguments.
_SAMPLING_FIELDS = {
    "eos_token_id": "stop_token_ids",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "stop_strings": "stop",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# These do not affect the sampled tokens.
_INERT_ARGUMENTS = ("bos_token_id", "cache_implementation", "pad_token_id", "use_cache")


def create_rollout_func(llm: LLM, *, sleep: bool = True) -> RolloutFunc:
    """Return a `rollout_func` that samples from `llm` with the trainer's weights and settings.

    With `sleep`, `llm` releases its weights and KV pool after each call, for the training step.
    """
    if not isinstance(llm, LLM):
        raise TypeError(f"llm must be a hotloop.LLM, got {type(llm).__name__}")
    if llm.model.tp_group.size > 1 or llm.data_parallel > 1:
        raise ValueError(
            "llm must have tensor_parallel=1 and data_parallel=1: each trainer process has its own"
            " prompts, and needs its own LLM"
        )

    def generate_rollouts(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        _check_trainer(trainer)
        params = _create_sampling_params(trainer.generation_kwargs)
        # The trainer repeats each prompt. A run of equal prompts is prefilled once.
        runs = [(prompt, len(list(run))) for prompt, run in itertools.groupby(prompts)]
        prompt_ids = [_encode_prompt(prompt, trainer) for prompt, _ in runs]
        # The trainer seeds torch's generator differently in each process, and checkpoints it.
        seeds = torch.randint(2**62, (len(runs),), device="cpu").tolist()
        run_params = [
            dataclasses.replace(params, n=sample_count, seed=seed)
            for (_, sample_count), seed in zip(runs, seeds, strict=True)
        ]
        try:
            # On every call: `load_best_model_at_end` changes the weights at the same `global_step`.
            llm.load_weights(trainer.model)
            llm.wake_up()  # second, so that gathers and merges can use the memory of the KV pool
            completions = llm.generate(prompt_ids, run_params, use_tqdm=False)
        finally:
            if sleep:
                llm.sleep(level=2)
        for completion in completions:
            if completion.finish_reason not in ("stop", "length"):
                raise RuntimeError(
                    f"a rollout ended with finish_reason={completion.finish_reason!r} and"
                    f" error={completion.error!r}"
                )
        return {
            "prompt_ids": [completion.prompt_token_ids for completion in completions],
            "completion_ids": [completion.token_ids for completion in completions],
            "logprobs": [completion.logprobs for completion in completions],
        }

    return generate_rollouts


def _check_trainer(trainer: Any) -> None:
    if trainer.args.use_vllm:
        raise ValueError("use_vllm must be False: the rollout function replaces vLLM")
    if trainer.tools or trainer.environment_factories:
        raise ValueError(
            "tools and environment_factory are not supported: the trainer generates the turns"
            " after a tool call without the rollout function"
        )


def _create_sampling_params(generation_kwargs: dict[str, Any]) -> SamplingParams:
    """Translate the arguments that the trainer would pass to transformers' `generate`."""
    fields: dict[str, Any] = {}
    for name, value in generation_kwargs.items():
        if name in _SAMPLING_FIELDS:
            if value is not None or name == "max_new_tokens":
                fields[_SAMPLING_FIELDS[name]] = value
        elif value is not None and name not in (*_INERT_ARGUMENTS, "do_sample"):
            raise ValueError(
                f"generation_kwargs has {name}={value!r:.80}, which is not supported: the rollout"
                f" function implements do_sample, {', '.join(_SAMPLING_FIELDS)}"
            )
    if isinstance(fields.get("stop_token_ids"), int):
        fields["stop_token_ids"] = [fields["stop_token_ids"]]
    if not generation_kwargs["do_sample"]:
        fields["temperature"] = 0
    # Only the trainer's EOS tokens end a rollout: it takes any other ending for a truncation.
    return SamplingParams(**fields, ignore_eos=True, logprobs=0, logprobs_mode="processed")


def _encode_prompt(prompt: Any, trainer: Any) -> list[int]:
    """Return the token ids that the trainer's own generation would start from."""
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        # A prompt that a chat template has rendered already starts with BOS.
        has_bos = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        return tokenizer(text=prompt, add_special_tokens=not has_bos)["input_ids"]
    return tokenizer.apply_chat_template(
        prompt,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        **trainer.chat_template_kwargs,
    )["input_ids"]
