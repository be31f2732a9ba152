"""A request's sampling parameters, validated on construction."""

import dataclasses
import json
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal

MAX_SAMPLE_COUNT = 2**14  # the limit of `n`
CONSTRAINT_FIELDS = "json_schema", "regex", "choices", "grammar"

_FLOAT32_MAX = 3.4e38

# The value that None stands for, per filter.
_DISABLED_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
# The field that each key of generation_config.json sets.
_GENERATION_CONFIG_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}

# The minimum, the maximum and the range's description, per real-valued field.
_REAL_RANGES = {
    "temperature": (0, _FLOAT32_MAX, "finite and at least 0"),
    "top_p": (1e-38, 1, "above 0 and at most 1"),
    "min_p": (0, 1, "from 0 to 1"),
    "repetition_penalty": (1e-38, _FLOAT32_MAX, "finite and above 0"),
    "presence_penalty": (-_FLOAT32_MAX, _FLOAT32_MAX, "finite"),
    "frequency_penalty": (-_FLOAT32_MAX, _FLOAT32_MAX, "finite"),
}

_value_formatter = reprlib.Repr(maxlevel=2, maxstring=60, maxother=60)


def format_value(value: Any) -> str:
    """Return a `repr` of bounded length, for an error message."""
    if isinstance(value, int) and value.bit_length() > 128:  # `repr` limits the number of digits
        return f"an integer of {value.bit_length()} bits"
    return _value_formatter.repr(value)


def check_integer(name: str, value: Any, low: float, high: float = math.inf) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {format_value(value)}")
    integer = int(value)
    if not low <= integer <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {format_value(integer)}")
    return integer


def check_seed(seed: Any) -> int:
    return check_integer("seed", seed, -(2**63), 2**64 - 1)


def _check_real(name: str, value: Any, low: float, high: float, expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {format_value(value)}")
    if not low <= value <= high:  # type: ignore[operator]
        raise ValueError(f"{name} must be {expected}, not {format_value(value)}")
    try:
        return float(value)
    except OverflowError:  # a huge negative integer passes `low == -inf`
        raise ValueError(f"{name} must be {expected}, not {format_value(value)}") from None


def _check_stop_strings(stop: Any) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else stop or ()
    if not isinstance(strings, Sequence) or not all(
        isinstance(string, str) and string for string in strings
    ):
        raise ValueError(f"stop must contain non-empty strings, not {format_value(stop)}")
    return tuple(strings)


def _check_stop_token_ids(token_ids: Any) -> tuple[int, ...]:
    if token_ids is None:
        return ()
    if not isinstance(token_ids, Iterable):
        raise TypeError(f"stop_token_ids must be a list of ids, not {format_value(token_ids)}")
    return tuple(check_integer("stop_token_ids", token_id, 0) for token_id in token_ids)


def _check_logit_bias(logit_bias: Any) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise TypeError(f"logit_bias must map ids to numbers, not {format_value(logit_bias)}")
    biases = {}
    for key, bias in logit_bias.items():
        token_id = check_integer("a logit_bias id", key, 0, 2**31 - 1)
        biases[token_id] = _check_real(
            "logit_bias", bias, -math.inf, _FLOAT32_MAX, "finite or -inf"
        )
    return biases


def _check_json_schema(schema: Any) -> dict[str, Any]:
    """Return a copy of a schema, or the schema of a pydantic model class."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"json_schema must be a dict or a pydantic model class, not {format_value(schema)}"
        )
    try:
        return json.loads(json.dumps(dict(schema), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not serializable as JSON: {error}") from None


def _check_choices(choices: Any) -> tuple[str, ...]:
    is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
    if not (is_list and all(isinstance(choice, str) for choice in choices)):
        raise TypeError(f"choices must be a list of strings, not {format_value(choices)}")
    if not choices:
        raise ValueError("choices must contain at least one string")
    return tuple(choices)


def _check_constraint(name: str, value: Any) -> Any:
    if name == "json_schema":
        return _check_json_schema(value)
    if name == "choices":
        return _check_choices(value)
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {format_value(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from None
    return value


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """How a request samples its tokens and when it stops. See docs/sampling-params.md."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 256
    logprobs: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    n: int = 1
    prompt_logprobs: int | None = None
    min_tokens: int = 0
    skip_special_tokens: bool = True
    json_schema: Mapping[str, Any] | type | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        for name, disabled_value in _DISABLED_FILTERS.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, disabled_value)
        validated: dict[str, Any] = {
            name: _check_real(name, getattr(self, name), low, high, expected)
            for name, (low, high, expected) in _REAL_RANGES.items()
        }
        validated["top_k"] = check_integer("top_k", self.top_k, -1)
        validated["n"] = check_integer("n", self.n, 1, MAX_SAMPLE_COUNT)
        validated["min_tokens"] = check_integer("min_tokens", self.min_tokens, 0, 2**31 - 1)
        if self.max_tokens is not None:
            validated["max_tokens"] = check_integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                raise ValueError(
                    f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}"
                )
        validated["stop"] = _check_stop_strings(self.stop)
        validated["stop_token_ids"] = _check_stop_token_ids(self.stop_token_ids)
        if self.seed is not None:
            validated["seed"] = check_seed(self.seed)
        for name in "logprobs", "prompt_logprobs":
            if (top_count := getattr(self, name)) is not None:
                validated[name] = check_integer(name, top_count, 0)
        if self.logit_bias is not None:
            validated["logit_bias"] = _check_logit_bias(self.logit_bias)
        if self.logprobs_mode not in ("raw", "processed"):
            mode = format_value(self.logprobs_mode)
            raise ValueError(f"logprobs_mode must be raw or processed, not {mode}")
        for name in "ignore_eos", "skip_special_tokens":
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} must be a bool, not {format_value(flag)}")
        constraint_fields = [name for name in CONSTRAINT_FIELDS if getattr(self, name) is not None]
        if len(constraint_fields) > 1:
            raise ValueError(f"{' and '.join(constraint_fields)} are mutually exclusive")
        for name in constraint_fields:
            validated[name] = _check_constraint(name, getattr(self, name))
        for name, value in validated.items():
            object.__setattr__(self, name, value)

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def constraint_field(self) -> str | None:
        """The name of the structured-output field that is set, if any."""
        return next((name for name in CONSTRAINT_FIELDS if getattr(self, name) is not None), None)


SAMPLING_PARAM_NAMES = frozenset(field.name for field in dataclasses.fields(SamplingParams))


def create_default_sampling_params(
    generation_config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> SamplingParams:
    """Return the parameters that generation_config.json recommends, with `overrides` applied."""
    defaults = {
        name: generation_config[key]
        for key, name in _GENERATION_CONFIG_FIELDS.items()
        if generation_config.get(key) is not None and name not in overrides
    }
    if generation_config.get("do_sample") is False and "temperature" not in overrides:
        defaults["temperature"] = 0
    for name, value in defaults.items():
        try:
            dataclasses.replace(SamplingParams(max_tokens=None), **{name: value})
        except (TypeError, ValueError) as error:
            raise ValueError(f"generation_config.json: {error}; override {name}") from None
    return SamplingParams(**defaults, **overrides)
