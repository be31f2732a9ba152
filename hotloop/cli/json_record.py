"""Parsing of one JSON Lines record."""

import json
import math
from collections.abc import Callable
from typing import Any, Self

from hotloop.engine.sampling_params import format_value

MAX_COLUMN_DEPTH = 64


class _NonFiniteNumber(float):
    """NaN, an infinity, or a number too large to convert. `literal` is its source text."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number


def parse_json_record(line: str) -> dict[str, Any]:
    """Return the record's fields. A bare string or list is the field "prompt"."""
    try:
        value = json.loads(
            line,
            object_pairs_hook=_create_object,
            parse_float=_parse_float,
            parse_int=_parse_integer,
            parse_constant=_NonFiniteNumber,
        )
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON ({error.msg}: column {error.colno}). Put one complete record on each line,"
            " or pass --input-format lines for plain text"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    return value if isinstance(value, dict) else {"prompt": value}


def normalize_column(name: str, value: Any) -> Any:
    """Return a parsed value that serializes to strict JSON: non-finite numbers become strings."""
    return _map_scalars(name, value, _quote_non_finite_number)


def restore_integers(name: str, value: Any) -> Any:
    """Dataframes export 5 as 5.0. From 2**53 digits may have been lost, so those stay floats."""
    return _map_scalars(name, value, _restore_integer)


def _map_scalars(name: str, value: Any, convert: Callable[[Any], Any], depth: int = 0) -> Any:
    if not isinstance(value, list | dict):
        return convert(value)
    if depth == MAX_COLUMN_DEPTH:
        raise ValueError(f"{format_value(name)} is nested more than {MAX_COLUMN_DEPTH} levels deep")
    if isinstance(value, list):
        return [_map_scalars(name, item, convert, depth + 1) for item in value]
    return {key: _map_scalars(name, item, convert, depth + 1) for key, item in value.items()}


def _quote_non_finite_number(value: Any) -> Any:
    return value.literal if isinstance(value, _NonFiniteNumber) else value


def _restore_integer(value: Any) -> Any:
    is_integer = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_integer else value


def _create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {format_value(key)} is given twice")
        fields[key] = value
    return fields


def _parse_float(literal: str) -> float:
    value = float(literal)
    return value if math.isfinite(value) else _NonFiniteNumber(literal)


def _parse_integer(literal: str) -> float:
    try:
        return int(literal)
    except ValueError:  # more digits than `sys.get_int_max_str_digits()`
        return _NonFiniteNumber(literal)
