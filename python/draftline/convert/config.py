"""Checked access to the JSON files of a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from draftline.errors import FormatError, UnsupportedError

T = TypeVar("T")

MAX_JSON_BYTES = 100_000_000  # thrice a large tokenizer.json
MAX_NAME_BYTES = 255  # of a file
MAX_COUNT = 2**31 - 1
_MAX_MAGNITUDE = 1e30  # GGUF stores these numbers as float32
_LFS_POINTER = b"version https://git-lfs"


def check_file(path: Path) -> bool:
    """Whether a checkpoint has this file. Raises if it has only a placeholder for it."""
    if not path.is_file():
        if path.is_symlink():
            raise FileNotFoundError(f"{path} is a broken link to {path.readlink()}")
        return False
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise FormatError(f"{path} is a Git LFS pointer; `git lfs pull` downloads the file")
    return True


class Config:
    """A JSON object whose errors name the file and the key. A null counts as an absent key."""

    def __init__(self, values: Mapping[str, Any], source: Path, prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source
        self._prefix = prefix

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        if not check_file(path):
            if optional:
                return cls({}, path)
            raise FileNotFoundError(f"{path.parent} has no {path.name}")
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise FormatError(f"{path} has {size} bytes, and the limit is {MAX_JSON_BYTES}")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path}: invalid JSON: {error}") from None
        if not isinstance(values, dict):
            raise FormatError(f"{path}: expected a JSON object")
        return cls(values, path)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def section(self, key: str) -> "Config":
        """A nested object, empty if it is absent."""
        return Config(self.get(key, dict, {}), self.source, f"{self._prefix}{key}.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **self.values}, self.source, self._prefix)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of a key, which is required unless it has a default."""
        value = self.values.get(key, default)
        if value is None:
            raise self.fault(key, "is missing")
        if kind is float and type(value) is int:
            value = float(str(value))  # which gives infinity where float(value) would raise
        if type(value) is not kind:
            raise self.fault(key, f"must be of type {kind.__name__}, got {_brief(value)}")
        return value

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        """A list whose items all have one type."""
        values = self.get(key, list, default)
        if any(type(value) is not kind for value in values):
            raise self.fault(key, f"must be a list of {kind.__name__}")
        return values

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        if not least <= (value := self.get(key, int, default)) <= most:
            raise self.fault(key, f"must be from {least} to {most}, got {_brief(value)}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if not 1 / _MAX_MAGNITUDE <= value <= _MAX_MAGNITUDE:
            raise self.fault(key, f"must be positive, from 1e-30 to 1e30, got {value}")
        return value

    def require_neutral(self, neutral: Mapping[str, object]) -> None:
        """Refuses each of these keys unless it is absent or has the value that does nothing."""
        for key, value in neutral.items():
            if self.values.get(key, value) != value:
                raise self.unsupported(key)

    def require_known(self, keys: set[str]) -> None:
        for key in self.values:
            if key not in keys:
                raise self.unsupported(key)

    def fault(self, key: str, problem: str) -> FormatError:
        return FormatError(f"{self.source}: {self._prefix}{key} {problem}")

    def unsupported(self, key: str, hint: str = "") -> UnsupportedError:
        setting = f"{self._prefix}{key} = {_brief(self.values.get(key))}"
        return UnsupportedError(f"{self.source}: {setting} is not supported{hint and '; '}{hint}")


def _brief(value: object) -> str:
    try:
        return json.dumps(value)[:80]
    except RecursionError:
        return "a deeply nested value"
