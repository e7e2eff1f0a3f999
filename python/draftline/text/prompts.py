"""Makes conversations of a prompt file's records, for `bench`, `train` and `batch`."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.errors import FormatError
from draftline.text.messages import normalize
from draftline.text.records import NOT_AN_OBJECT, Record, read_records

_ROLES = ("system", "developer", "user", "assistant", "tool")
# ShareGPT's names, and Gemini's.
_OTHER_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model"), "assistant")
_TEXT_KEYS = ("instruction", "prompt", "input", "context")  # in the order in which they are joined
_CONVERSATION_KEYS = ("messages", "conversations")
KNOWN_KEYS = {*_TEXT_KEYS, *_CONVERSATION_KEYS, "system", "task", "id", "output"}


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


def read_prompts(path: Path) -> list[Prompt]:
    """All of a file's prompts. The first bad record is an error, and unused keys get a warning."""
    prompts, unused = [], set[str]()
    for record in read_records(path):
        try:
            prompts.append(_prompt(given := fields_of(record)))
        except (TypeError, ValueError) as error:
            raise FormatError(f"{path}, {record.place}: {error}") from None
        unused |= given.keys() - KNOWN_KEYS
    if not prompts:
        raise FormatError(f"{path} holds no prompts")
    if unused:
        warnings.warn(f"{path}: the prompts leave out {_quoted(sorted(unused))}", stacklevel=2)
    return prompts


def fields_of(record: Record) -> dict[str, Any]:
    """A record's values that are not empty, under keys in lower case."""
    if not isinstance(record.value, dict):
        raise ValueError(record.problem or NOT_AN_OBJECT)
    given: dict[str, Any] = {}
    for key, value in record.value.items():
        if value not in (None, "", []) and given.setdefault(key.strip().lower(), value) != value:
            raise ValueError(f'"{key}" is given twice, with different values')
    return given


def conversation(given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """From our own form, Alpaca's, OpenAI's or ShareGPT's. Only reference answers are left out."""
    if isinstance(given.get("prompt"), list) and "messages" not in given:  # as TRL and verl have it
        given = {"messages" if key == "prompt" else key: value for key, value in given.items()}
    for key in given.keys() & {"history", "images"}:
        raise ValueError(f'"{key}" is not supported')
    for key in given.keys() & {*_TEXT_KEYS, "system"}:
        if not isinstance(given[key], str):
            raise ValueError(f'"{key}" must be a string')
    turns, *others = [given[key] for key in _CONVERSATION_KEYS if key in given] or [[]]
    if others:
        raise ValueError(f"has both {' and '.join(_CONVERSATION_KEYS)}; keep one")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("a conversation must be a list of objects")

    messages = [_message(turn) for turn in turns]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if "system" in given and {"role": "system", "content": given["system"]} not in messages:
        messages.insert(0, {"role": "system", "content": given["system"]})
    text = "\n\n".join(given[key] for key in _TEXT_KEYS if key in given)
    if messages and messages[-1]["role"] in ("user", "tool"):
        if text and text not in (message.get("content") for message in messages):
            raise ValueError("the prompt is not part of the conversation beside it")
        return messages
    if not text.strip():
        found = f", but has {_quoted(list(given))}" if given else ""
        raise ValueError(f'needs a "prompt", or "messages" that end in a user\'s turn{found}')
    return [*messages, {"role": "user", "content": text}]


def _prompt(given: Mapping[str, Any]) -> Prompt:
    *history, last = conversation(given)
    if "tools" in given or last["role"] != "user":
        raise ValueError('"tools" is not supported here; `draftline batch` takes it')
    if not isinstance(task := given.get("task"), str | None):
        raise ValueError('"task" must be a string')
    if not (text := normalize([last], developer_role=True, marks=None)[0]["content"]):
        raise ValueError("the user's last turn is empty")
    return Prompt(text, task, tuple(history))


def _quoted(keys: list[str]) -> str:
    return ", ".join(map(json.dumps, keys[:8])) + ", ..." * (len(keys) > 8)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """An OpenAI or ShareGPT turn, in OpenAI's form."""
    turn = {key.strip().lower(): value for key, value in turn.items()}
    if "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    role = str(turn.get("role", "")).strip().lower()
    if (role := _OTHER_ROLES.get(role, role)) not in _ROLES:  # many templates would skip the turn
        raise ValueError(f"a turn's role must be one of {', '.join(_ROLES)}, not {role!r}")
    return turn | {"role": role}
