"""Input processing: prompts, conversations and sampling parameters become validated requests."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hotloop.engine.chat_template import Conversation as Conversation
from hotloop.engine.chat_template import render_conversation, resolve_chat_options
from hotloop.engine.detokenizer import Detokenizer
from hotloop.engine.incremental_decoder import Vocabulary
from hotloop.engine.prompts import Prompt as Prompt
from hotloop.engine.prompts import split_prompts, unwrap_prompt
from hotloop.engine.request import Grammar, Request, create_token_array
from hotloop.engine.sampling_params import SamplingParams, check_integer
from hotloop.engine.seeds import SeedSource, derive_sample_seed
from hotloop.engine.structured_output import GrammarCompiler

Params = SamplingParams | Sequence[SamplingParams] | None


class ChatPrompt(list[int]):
    """Token ids after which a new message starts, so the output is decoded without the prompt."""


def select_params[T](params: T | None, sampling_params: T | None) -> T | None:
    """Return whichever of the two aliases was passed."""
    if params is not None and sampling_params is not None:
        raise TypeError("pass either params or sampling_params, not both")
    return sampling_params if params is None else params


@contextlib.contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{location}: {error}") from error.__cause__
    except ValueError as error:
        raise ValueError(f"{location}: {error}") from error.__cause__


class InputProcessor:
    """Builds requests for one model. `max_length` bounds a sequence, its output included.

    `seed` determines the seeds of the requests that have none, in the order of their creation.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        eos_token_ids: Collection[int],
        max_model_len: int,
        max_length: int,
        use_prefix_cache: bool,
        seed: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.eos_token_ids = set(eos_token_ids)
        # A fine-tuned checkpoint often keeps the base model's EOS in generation_config.json.
        if tokenizer is not None and tokenizer.eos_token_id is not None:
            self.eos_token_ids.add(tokenizer.eos_token_id)
        self.max_model_len = max_model_len
        self.max_length = max_length
        self._use_prefix_cache = use_prefix_cache
        self._vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        self._seed_source = SeedSource(seed)
        self._grammar_compiler = GrammarCompiler(tokenizer, vocab_size)

    def create_request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        if isinstance(params, SamplingParams) and params.n > 1:
            raise ValueError(f"a stream has one sample, but n={params.n}: use generate or chat")
        return self.create_samples(prompt, params)[0]

    def create_samples(
        self, prompt: Prompt, params: SamplingParams | None, prompt_index: int = 0
    ) -> list[Request]:
        """Return the `params.n` requests of one prompt."""
        params = SamplingParams() if params is None else params
        self._check_params(params)
        prompt = unwrap_prompt(prompt)
        token_ids = self._encode_text(prompt) if isinstance(prompt, str) else prompt
        tokens = create_token_array("the prompt", token_ids, self.vocab_size)
        self._check_prompt_length(len(tokens))

        stop_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids |= self.eos_token_ids
        grammars: Sequence[Grammar | None] = [None] * params.n
        if params.constraint_field:
            grammars = self._grammar_compiler.create_matchers(params, stop_ids)
        context_ids = () if isinstance(prompt, ChatPrompt) else tokens
        create_detokenizer = self._bind_detokenizer(context_ids, params)
        max_total_tokens = self.max_length
        if params.max_tokens is not None:
            max_total_tokens = min(max_total_tokens, len(tokens) + params.max_tokens)
        seed = self._seed_source.generate_seed() if params.seed is None else params.seed

        samples: list[Request] = []
        for sample_index, grammar in enumerate(grammars):
            request = Request(
                tokens[:],  # a copy, because the engine appends the output to it
                params,
                max_total_tokens,
                stop_ids,
                create_detokenizer,
                seed=derive_sample_seed(seed, sample_index),
                prompt_index=prompt_index,
                sample_index=sample_index,
                first_sample=samples[0] if samples else None,
                grammar=grammar,
            )
            request.use_prefix_cache = self._use_prefix_cache
            samples.append(request)
        return samples

    def create_requests(self, prompts: Prompt | Iterable[Prompt], params: Params) -> list[Request]:
        """Return the samples of all prompts, ordered by prompt and then by sample."""
        batch = split_prompts(prompts)
        params_list = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(params_list) != len(batch):
            raise ValueError(f"params has {len(params_list)} entries for {len(batch)} prompts")
        requests = []
        for index, (prompt, prompt_params) in enumerate(zip(batch, params_list, strict=True)):
            with _prefix_errors(f"prompts[{index}]"):
                requests += self.create_samples(prompt, prompt_params, index)
        return requests

    def create_chat_requests(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params,
        template_options: Mapping[str, Any],
    ) -> list[Request]:
        if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
            raise TypeError(
                'conversations must be a list of {"role": ..., "content": ...}, or a list of such'
                f" lists, not {type(conversations).__name__}"
            )
        options = resolve_chat_options(self.tokenizer, template_options)
        batch: list[Any] = list(conversations)
        if batch and isinstance(batch[0], Mapping):
            batch = [batch]
        prompts = []
        for index, conversation in enumerate(batch):
            with _prefix_errors(f"conversations[{index}]"):
                prompts.append(self._encode_conversation(conversation, options))
        return self.create_requests(prompts, params)

    def encode_chat(
        self, conversation: Conversation, template_options: Mapping[str, Any]
    ) -> list[int]:
        """Apply the chat template to `conversation`, and return the prompt's token ids."""
        options = resolve_chat_options(self.tokenizer, template_options)
        return self._encode_conversation(conversation, options)

    def _bind_detokenizer(
        self, context_ids: Sequence[int], params: SamplingParams
    ) -> Callable[[], Detokenizer] | None:
        if self._vocabulary is None:
            return None
        if params.constraint_field:
            # Decoders strip the space at the start of a text, but the grammar has matched it.
            context_ids = self._word_token_ids
        return functools.partial(
            Detokenizer,
            self._vocabulary,
            context_ids,
            params.stop,
            params.min_tokens,
            params.skip_special_tokens,
        )

    @functools.cached_property
    def _word_token_ids(self) -> list[int]:
        return self.tokenizer.encode("a", add_special_tokens=False)

    def _encode_conversation(self, conversation: Any, options: Mapping[str, Any]) -> list[int]:
        text = render_conversation(self.tokenizer, conversation, options)
        sanitize_by_default = getattr(self.tokenizer, "sanitize_control_tokens", False)
        if options.get("sanitize_control_tokens", sanitize_by_default):
            # The rendered text does not show which control tokens came from the messages.
            self._check_text(text)
            token_options = {**options, "tokenize": True, "return_dict": False}
            token_ids = self.tokenizer.apply_chat_template(list(conversation), **token_options)
        else:
            token_ids = self._encode_text(text, add_special_tokens=False)
        return token_ids if options.get("continue_final_message") else ChatPrompt(token_ids)

    def _encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self.tokenizer is None:
            raise ValueError("this model has no tokenizer, so a prompt must be a list of token ids")
        self._check_text(text)
        if not text:
            return []
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _check_text(self, text: str) -> None:
        # This bound rejects a very long text without the cost of tokenizing it.
        length = len(text)
        if length > self.max_model_len and length > self.max_model_len * self._max_token_length:
            raise ValueError(
                f"the prompt has {length} characters, too many for max_model_len,"
                f" {self.max_model_len} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode: {error}") from None

    @functools.cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _check_prompt_length(self, token_count: int) -> None:
        if token_count == 0:
            raise ValueError("the prompt is empty")
        limits = {"max_model_len": self.max_model_len, "kv_cache_tokens": self.max_length}
        for name, limit in limits.items():
            if token_count > limit:
                raise ValueError(
                    f"the prompt is too long: {token_count} tokens, and {name} is {limit}"
                )

    def _check_params(self, params: Any) -> None:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
        if params.stop_token_ids:
            create_token_array("stop_token_ids", params.stop_token_ids, self.vocab_size)
        if params.logit_bias:
            create_token_array("logit_bias", list(params.logit_bias), self.vocab_size)
        if params.logprobs:
            check_integer("logprobs", params.logprobs, 0, self.vocab_size)
        if params.prompt_logprobs:
            check_integer("prompt_logprobs", params.prompt_logprobs, 0, self.vocab_size)
        if params.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this model has none")
