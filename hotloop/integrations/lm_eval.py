"""The `hotloop` model of lm-evaluation-harness. Importing registers it; see docs/evaluation.md.

Run as a module, this is lm-eval's command line with that model available.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from hotloop.engine.chat_template import Conversation, render_conversation, resolve_chat_options
from hotloop.engine.llm import LLM
from hotloop.engine.sampling_params import SAMPLING_PARAM_NAMES, SamplingParams, check_integer
from hotloop.engine.stream import Completion

_TokenPair = tuple[list[int], list[int]]  # a context and its continuation
_EngineInput = tuple[list[int], SamplingParams]

_CLI_DEFAULT_DEVICE = "cuda:0"
# Bounds the completions in memory, and the work that an interrupted run leaves uncached.
_REQUESTS_PER_CALL = 4096
_FORCING_BIAS = 1e30  # makes a token the argmax
_GENERATION_OPTION_NAMES = SAMPLING_PARAM_NAMES - {"n", "stop"}


@register_model("hotloop")
class HotloopLM(TemplateLM):
    """Evaluates `LLM(pretrained, **llm_options)`. The other options are those of the `hf` model.

    lm-eval's command line passes `batch_size` and `trust_remote_code`, which have no effect: the
    engine batches up to `max_batch_size` requests, and runs no code from a checkpoint.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str],
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        batch_size: int | str | None = None,
        trust_remote_code: bool = False,
        **llm_options: Any,
    ) -> None:
        super().__init__()
        if think_end_token is not None and not isinstance(think_end_token, str):
            raise TypeError(f"think_end_token must be a string, not {think_end_token!r}")
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking=True needs think_end_token, such as '</think>'")
        self.max_gen_toks = check_integer("max_gen_toks", max_gen_toks, 1)
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._think_end_token = think_end_token
        self._template_variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_variables["enable_thinking"] = enable_thinking

        # lm-eval passes its default on every rank, and on a machine without a GPU.
        if llm_options.get("device") == _CLI_DEFAULT_DEVICE:
            del llm_options["device"]
        llm_options.setdefault("seed", torch.initial_seed())  # lm-eval sets it from `--seed`
        self.llm = LLM(pretrained, **llm_options)
        self._device = self.llm.device
        self.tokenizer: Any = self.llm.tokenizer
        try:
            if self.tokenizer is None:
                raise ValueError(f"pretrained={pretrained} has no tokenizer")
            pool_tokens = llm_options.get("kv_cache_tokens") or self.llm.max_model_len
            length_limit = min(self.llm.max_model_len, pool_tokens)
            self.max_length = length_limit
            if max_length is not None:
                self.max_length = check_integer("max_length", max_length, 1, length_limit)
        except BaseException:
            self.llm.close()
            raise
        # The engine's limit also counts the last predicted token, which is not an input.
        self._max_scoring_inputs = min(self.max_length, length_limit - 1)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The context of a text that has none."""
        if self._prefix_token_id is not None:
            return self._prefix_token_id
        bos_token_id = self.tokenizer.bos_token_id
        return self.eot_token_id if bos_token_id is None else bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """A part of the file name under which lm-eval caches templated requests."""
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        if add_special_tokens is not None:
            return self.tokenizer.encode(
                string, add_special_tokens=add_special_tokens, verbose=False
            )
        # A chat template may have rendered the BOS token already.
        has_prefix = string.startswith(self.tokenizer.decode(self.prefix_token_id))
        if has_prefix or self._add_bos_token is False:
            return self.tok_encode(string, add_special_tokens=False)
        token_ids = self.tok_encode(string, add_special_tokens=True)
        bos_token_id = self.tokenizer.bos_token_id
        if self._add_bos_token and bos_token_id is not None and token_ids[:1] != [bos_token_id]:
            token_ids.insert(0, bos_token_id)
        return token_ids

    def apply_chat_template(
        self, chat_history: Conversation, add_generation_prompt: bool = True
    ) -> str:
        keywords = dict(
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template_kwargs=self._template_variables,
        )
        options = resolve_chat_options(self.tokenizer, keywords)
        return render_conversation(self.tokenizer, chat_history, options)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        windows_by_request = [self._split_windows(request.args[0]) for request in requests]
        all_windows = list(itertools.chain.from_iterable(windows_by_request))
        scores = self._score_pairs(all_windows, disable_tqdm)
        totals = []
        for request, windows in zip(requests, windows_by_request, strict=True):
            total = math.fsum(logprob for logprob, _ in itertools.islice(scores, len(windows)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
            totals.append(total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        inputs = [self._create_generation_input(*request.args) for request in requests]
        texts = []
        for request, completion in zip(requests, self._generate(inputs, disable_tqdm), strict=True):
            # Decoded without the prompt, as by the `hf` model: a leading space can differ.
            text = self.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
            stop_strings = request.args[1].get("until")
            text = postprocess_generated_text(text, stop_strings, self._think_end_token)
            self.cache_hook.add_partial("generate_until", request.args, text)
            texts.append(text)
        return texts

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
        **kwargs: Any,
    ) -> list[tuple[float, bool]]:
        pairs = [(context_ids, continuation_ids) for _, context_ids, continuation_ids in requests]
        scores = []
        for request, score in zip(requests, self._score_pairs(pairs, disable_tqdm), strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], score)
            scores.append(score)
        return scores

    def _split_windows(self, text: str) -> list[_TokenPair]:
        windows = get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self._max_scoring_inputs, context_len=1
        )
        return [make_disjoint_window(window) for window in windows]

    def _score_pairs(
        self, pairs: Sequence[_TokenPair], disable_tqdm: bool
    ) -> Iterator[tuple[float, bool]]:
        """Yield each continuation's logprob, and whether all of its tokens have rank 0."""
        for _, continuation_ids in pairs:
            check_integer(
                "a continuation's token count", len(continuation_ids), 1, self._max_scoring_inputs
            )
        inputs = itertools.starmap(self._create_scoring_input, pairs)
        completion: Any  # its optional fields were requested
        for pair, completion in zip(pairs, self._generate(inputs, disable_tqdm), strict=True):
            logprobs = list(completion.logprobs)
            ranks = list(completion.ranks)
            if count_in_prompt := len(pair[1]) - 1:
                logprobs += completion.prompt_logprobs[-count_in_prompt:]
                ranks += completion.prompt_ranks[-count_in_prompt:]
            yield math.fsum(logprobs), not any(ranks)

    def _create_scoring_input(
        self, context_ids: list[int], continuation_ids: list[int]
    ) -> _EngineInput:
        """The last token is scored as a forced output, whose raw logprob ignores the bias.

        A continuation of one token then needs no prompt logprobs, and can use the prefix cache.
        """
        *input_ids, last_token_id = (context_ids or [self.prefix_token_id]) + continuation_ids
        params = SamplingParams(
            temperature=0,
            max_tokens=1,
            ignore_eos=True,
            logit_bias={last_token_id: _FORCING_BIAS},
            logprobs=0,
            logprobs_mode="raw",
            prompt_logprobs=0 if len(continuation_ids) > 1 else None,
        )
        return input_ids[-self._max_scoring_inputs :], params

    def _create_generation_input(self, context: str, gen_kwargs: dict[str, Any]) -> _EngineInput:
        options: dict[str, Any] = dict(normalize_gen_kwargs(gen_kwargs, self.max_gen_toks))
        max_tokens = check_integer(
            f"max_gen_toks, with max_length={self.max_length},",
            options.pop("max_gen_toks"),
            1,
            self.max_length - 1,
        )
        input_ids = self.tok_encode(context) or [self.prefix_token_id]
        input_ids = input_ids[max_tokens - self.max_length :]
        if "max_length" in options:  # of the context and the output together
            total_length = check_integer(
                "max_length", options.pop("max_length"), len(input_ids) + 1
            )
            max_tokens = total_length - len(input_ids)
        stop_strings = [string for string in options.pop("until") if string]
        if self._think_end_token is not None:
            stop_strings = []  # they apply only to the text after the reasoning
        if not options.pop("do_sample"):
            options["temperature"] = 0
        if "min_new_tokens" in options:
            options["min_tokens"] = options.pop("min_new_tokens")
        if options.get("num_beams") == 1:
            del options["num_beams"]
        if unsupported_names := sorted(options.keys() - _GENERATION_OPTION_NAMES):
            raise ValueError(f"unsupported generation arguments: {unsupported_names}")
        params = self.llm.get_default_sampling_params(
            max_tokens=max_tokens, stop=stop_strings, **options
        )
        return input_ids, params

    def _generate(self, inputs: Iterable[_EngineInput], disable_tqdm: bool) -> Iterator[Completion]:
        """Yield the completion of each input, in order. A failed request raises RuntimeError."""
        for batch in itertools.batched(inputs, _REQUESTS_PER_CALL):
            prompts, params = zip(*batch, strict=True)
            use_tqdm = False if disable_tqdm else None
            for completion in self.llm.generate(prompts, params, use_tqdm=use_tqdm):
                if completion.finish_reason not in ("stop", "length"):
                    raise RuntimeError(
                        f"a request ended with finish_reason={completion.finish_reason!r}:"
                        f" {completion.error}"
                    )
                yield completion


if __name__ == "__main__":
    cli_evaluate()
