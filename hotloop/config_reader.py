"""Typed access to a checkpoint's JSON files, with errors that name the file and the key."""

import json
import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

# Above any real dimension, and small enough that a tensor's byte count fits in an int64.
_MAX_INTEGER = 2**38
_BOUNDED_REPR = reprlib.Repr(maxlevel=3, maxstring=80, maxother=80)


class JsonConfigReader:
    """One JSON object. The getters treat a null value as a missing key.

    `location` is the file name and key path that error messages start with.
    """

    def __init__(self, values: Any, location: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{location} must be a JSON object, got {type(values).__name__}")
        self.raw_values = values  # including nulls
        self.values = {key: value for key, value in values.items() if value is not None}
        self.location = location

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        return cls(values, path.name)

    def add_defaults(self, **defaults: Any) -> Self:
        """Return a reader with `defaults` for missing keys. An explicit null stays null."""
        return type(self)({**defaults, **self.raw_values}, self.location)

    def override_values(self, **values: Any) -> Self:
        """Return a reader in which `values` replace those of the file."""
        return type(self)({**self.raw_values, **values}, self.location)

    def raise_unsupported(self, key: str, reason: str) -> NoReturn:
        if key in self.values:
            setting = f"{key}={_BOUNDED_REPR.repr(self.values[key])}"
        else:
            setting = f"a missing {key}"
        raise ValueError(f"{self.location}: {setting} is not supported: {reason}")

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def get_section(self, key: str) -> Self:
        return type(self)(self.get(key, {}), f"{self.location}: {key}")

    def get_choice(self, key: str, *allowed: Any, required: bool = False) -> Any:
        """Return a value among `allowed`. The first is the default, unless `required`."""
        value = self.get(key, None if required else allowed[0])
        if value not in allowed:
            self.raise_unsupported(key, f"hotloop implements {' or '.join(map(repr, allowed))}")
        return value

    def check_value(self, key: str, *allowed: Any) -> None:
        """Raise ValueError if `key` is set to a value outside `allowed`."""
        self.get_choice(key, *allowed)

    def get_bool(self, key: str, default: bool = False) -> bool:
        return bool(self.get_choice(key, default, not default))

    def get_int(
        self, key: str, default: int | None = None, minimum: int = 1, maximum: int = _MAX_INTEGER
    ) -> int:
        value = self.get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or value < minimum:
            self.raise_unsupported(key, f"it must be an integer of at least {minimum}")
        if value > maximum:
            self.raise_unsupported(key, f"it must be at most {maximum}")
        return value

    def get_positive_float(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            self.raise_unsupported(key, "it must be a finite positive number")
        return float(value)
