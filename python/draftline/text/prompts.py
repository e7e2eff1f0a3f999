"""Reads prompts: a file of them for `bench` and `train`, and the text piped to `run`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.errors import FormatError

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Prompt:
    """A user's turn and the messages before it, with no chat template applied."""

    text: str
    task: str | None = None
    history: tuple[dict[str, Any], ...] = ()

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [*self.history, {"role": "user", "content": self.text}]

    @property
    def key(self) -> str:
        """Equal for equal conversations. Training checkpoints store a digest of these."""
        return json.dumps(self.messages) if self.history else self.text


def decode_text(data: bytes, source: object, line: int = 1) -> str:
    """UTF-8 without its BOM. An error names `source`, in which `data` begins at `line`."""
    text = data.decode("utf-8-sig", "surrogateescape")
    if bad := re.search("[\0\udc80-\udcff]", text):  # UTF-16 with no BOM is valid, but has NULs
        line += text.count("\n", 0, bad.start())
        raise FormatError(f"{source}, line {line}: not UTF-8 text; if it is UTF-16, convert it")
    return text


def read_prompts(path: Path) -> list[Prompt]:
    """Reads JSON Lines, a JSON array, or a .txt file with a prompt on each line."""
    if not path.exists() or path.is_dir():  # a pipe will do
        raise FileNotFoundError(f"prompt file not found: {path}")
    text = re.sub("\r\n?", "\n", decode_text(path.read_bytes(), path))
    if path.suffix.lower() == ".txt" and not re.match(r'[\s\[]*\{\s*"', text):
        prompts = [Prompt(line.strip()) for line in text.split("\n") if line.strip()]
    else:
        prompts = [_prompt(record, where) for record, where in _records(text, path)]
    if not prompts:
        raise FormatError(f"{path} holds no prompts")
    return prompts


def _records(text: str, path: Path) -> Iterator[tuple[object, str]]:
    """Each JSON value in `text`, or each item of it if it is an array, and its place."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", end, found.start())
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            reason = f"{error.msg} at {error.lineno}:{error.colno}"
            raise FormatError(f"{where}: not JSON ({reason}); name plain text .txt") from error
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{where}: too deeply nested, or holds too long a number") from error
        line += text.count("\n", found.start(), end)
        if isinstance(value, list):
            yield from ((item, f"{where}, record {n}") for n, item in enumerate(value, start=1))
        else:
            yield value, where


def _prompt(record: object, where: str) -> Prompt:
    """From our own form, Alpaca's, OpenAI's or ShareGPT's. Only reference answers are left out."""
    if not isinstance(record, dict):
        raise FormatError(f'{where}: expected an object such as {{"prompt": "..."}}')
    given = {key.lower(): value for key, value in record.items() if value not in (None, "", [])}
    for key in given.keys() & {"history", "tools", "images"}:
        raise FormatError(f'{where}: "{key}" is not supported')
    for key in given.keys() & {"prompt", "instruction", "input", "context", "system", "task"}:
        if not isinstance(given[key], str):
            raise FormatError(f'{where}: "{key}" must be a string')

    turns = given.get("messages") or given.get("conversations") or []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise FormatError(f"{where}: a conversation must be a list of objects")
    messages = [_message(turn) for turn in turns]
    while messages and messages[-1].get("role") == "assistant":
        messages.pop()
    if "system" in given and {"role": "system", "content": given["system"]} not in messages:
        messages.insert(0, {"role": "system", "content": given["system"]})
    parts = (given[key] for key in ("instruction", "prompt", "input", "context") if key in given)
    text: object = "\n\n".join(parts)
    if messages and messages[-1].get("role") == "user":
        if text and text not in (message.get("content") for message in messages):
            raise FormatError(f"{where}: the prompt is not part of the conversation beside it")
        text = messages.pop().get("content")
    if not text or not isinstance(text, str):
        raise FormatError(f'{where}: needs a "prompt", or "messages" that end in a user\'s string')
    return Prompt(text, given.get("task"), tuple(messages))


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """An OpenAI or ShareGPT turn, in OpenAI's form."""
    if "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    role = str(turn.get("role", "")).strip().lower()
    return turn | {"role": _SHAREGPT_ROLES.get(role, role)}
