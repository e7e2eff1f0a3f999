"""Prompt files: JSON Lines with a `prompt` and an optional `task` on each line."""

import codecs
import json
from dataclasses import dataclass
from pathlib import Path

from draftline.errors import FormatError


@dataclass(frozen=True)
class Prompt:
    """One user turn, with no chat template applied."""

    text: str
    task: str | None = None


def read_prompts(path: Path) -> list[Prompt]:
    """Reads a prompt file. Blank lines and keys other than `prompt` and `task` are skipped."""
    if not path.exists() or path.is_dir():  # a pipe will do
        raise FileNotFoundError(f"prompt file not found: {path}")
    # Lines are split as bytes: str.splitlines would also cut at U+2028, which JSON strings allow.
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    prompts = [
        _parse(line, f"{path}, line {number}")
        for number, line in enumerate(lines, start=1)
        if line.strip()
    ]
    if not prompts:
        raise FormatError(f"{path} holds no prompts")
    return prompts


def _parse(line: bytes, where: str) -> Prompt:
    try:
        record = json.loads(line.decode())
    except UnicodeDecodeError as error:
        raise FormatError(f"{where}: not UTF-8 text") from error
    except json.JSONDecodeError as error:
        raise FormatError(f"{where}: not JSON ({error.msg}, column {error.colno})") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{where}: too deeply nested, or holds too long a number") from error
    if not isinstance(record, dict):
        raise FormatError(f'{where}: expected an object such as {{"prompt": "..."}}')
    text, task = record.get("prompt"), record.get("task")
    if not isinstance(text, str) or not text:
        raise FormatError(f'{where}: "prompt" must be a non-empty string')
    if task is not None and not isinstance(task, str):
        raise FormatError(f'{where}: "task" must be a string')
    return Prompt(text, task)
