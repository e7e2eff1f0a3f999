"""A run's checkpoint folder: settings.json, answers-*.npz, and the training state in state.pt.

Rank 0 alone writes. Every file is replaced atomically, so a run may be killed at any moment.
"""

import json
import pickle
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from draftline.atomic import replacing
from draftline.errors import FormatError, MismatchError
from draftline.train.generate import Answer, Tokens
from draftline.train.process_group import ProcessGroup

Answers = dict[tuple[int, int], Answer]  # by round (0 is the greedy one) and prompt index
Identity = Mapping[str, object]  # settings.json: the settings, and digests of the inputs

_ANSWER_FIELDS = ("tokens", "candidates", "probabilities")
_SETTINGS, _ANSWER_FILES = "settings.json", "answers-*.npz"

# The parts of a run's identity that decide what its answers are.
_ANSWER_SETTINGS = (
    *("target", "target_weights", "prompts", "prompt_tokens", "seed", "answers", "skip_answers"),
    *("max_prompt_tokens", "max_answer_tokens"),
)
# Version 0.1 did not record these, so its checkpoints are not compared on them.
_LATER_SETTINGS = {"target_weights", "literal", "prompt_tokens"}


class Checkpoint:
    """Saves and loads a run's work, and keeps its clock, which resumes from the last save."""

    def __init__(
        self, folder: Path, identity: Identity, started: float, group: ProcessGroup, mode: int
    ) -> None:
        """Opens or creates the folder. `started` is when this process began the run."""
        self._folder, self._group, self._state = folder, group, folder / "state.pt"
        self._started, self._earlier_seconds = started, 0.0
        exists = group.broadcast((folder / _SETTINGS).exists())
        if not exists and group.broadcast(folder.is_file() or any(folder.glob("[!.]*"))):
            raise ValueError(f"{folder} exists and is not a training checkpoint")
        if exists and (changes := _changes(folder, identity)):
            raise ValueError(
                f"cannot resume from {folder}: {changes}. "
                "Repeat the earlier settings, or delete the folder to start again."
            )
        if group.is_main and not (exists and _read_settings(folder) == identity):
            folder.mkdir(mode, parents=True, exist_ok=True)
            with replacing(folder / _SETTINGS) as partial:
                partial.write_text(json.dumps(identity, indent=2) + "\n")
        group.all_gather(None)  # a barrier: the other ranks wait for the folder

    @property
    def seconds(self) -> float:
        """The time that the run has taken."""
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def training_began(self) -> bool:
        return self._state.exists()

    def save_answers(self, round_: int, indices: Sequence[int], answers: Sequence[Answer]) -> None:
        if not self._group.is_main:
            return
        fields: dict[str, Any] = {"lengths": [len(answer.tokens) for answer in answers]}
        for name in _ANSWER_FIELDS:
            fields[name] = np.concatenate([getattr(answer, name) for answer in answers])
        path = self._folder / f"answers-{len(list(self._folder.glob(_ANSWER_FILES))):06}.npz"
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, round=round_, prompts=indices, seconds=self.seconds, **fields)

    def load_answers(self, prompts: Sequence[Tokens]) -> Answers:
        answers, self._earlier_seconds = _read_answers(self._folder, prompts)
        return answers

    def save_state(self, state: Mapping[str, Any]) -> None:
        if not self._group.is_main:
            return
        with replacing(self._state) as partial, partial.open("wb") as file:
            try:
                torch.save({**state, "seconds": self.seconds}, file)
            except RuntimeError as error:  # how torch reports a failed write, such as a full disk
                raise (error.__context__ or error) from None

    def load_state(self, device: torch.device) -> dict[str, Any]:
        with _reading(self._state):
            state: dict[str, Any] = torch.load(self._state, device, weights_only=True)
            self._earlier_seconds = state["seconds"]
        return state


def has_literal_messages(folder: Path) -> bool:
    """False for a run that version 0.1 began: its answers are to prompts as that encoded them."""
    return not (folder / _SETTINGS).is_file() or _read_settings(folder).get("literal") is True


def unproven_answers(folder: Path, identity: Identity, prompts: Sequence[Tokens]) -> Answers:
    """Answers that version 0.1 saved for these settings, with no record of the prompts' tokens."""
    if not (folder / _SETTINGS).is_file() or "prompt_tokens" in _read_settings(folder):
        return {}
    differs = _changes(folder, {key: identity[key] for key in _ANSWER_SETTINGS})
    return {} if differs else _read_answers(folder, prompts)[0]


def borrow_answers(folder: Path, identity: Identity, prompts: Sequence[Tokens]) -> Answers:
    """The answers in another run's folder, which must be those that this run would ask for."""
    if changes := _changes(folder, {key: identity[key] for key in _ANSWER_SETTINGS}):
        raise ValueError(f"cannot use the answers in {folder}: {changes}")
    answers, _ = _read_answers(folder, prompts)
    if not answers:
        raise ValueError(f"{folder} holds no answers; name the run that generated them")
    return answers


def _changes(folder: Path, wanted: Identity) -> str:
    """How the folder's settings differ from `wanted`; empty if they do not."""
    saved = _read_settings(folder)
    return "; ".join(
        f"{key} was {saved.get(key)} and is now {value}"
        for key, value in wanted.items()
        if saved.get(key) != value and (key in saved or key not in _LATER_SETTINGS)
    )


def _read_settings(folder: Path) -> dict[str, object]:
    if not (path := folder / _SETTINGS).is_file():
        raise FileNotFoundError(f"there is no training checkpoint in {folder}")
    with _reading(path):
        return dict(json.loads(path.read_bytes()))


def _read_answers(folder: Path, prompts: Sequence[Tokens]) -> tuple[Answers, float]:
    """The saved answers, and the run's clock when it saved the last of them."""
    answers, seconds = {}, 0.0
    for path in sorted(folder.glob(_ANSWER_FILES)):
        with _reading(path), np.load(path) as saved:
            cuts, round_ = saved["lengths"].cumsum()[:-1], int(saved["round"])
            fields = (np.split(saved[name], cuts) for name in _ANSWER_FIELDS)
            rows = list(zip(saved["prompts"].tolist(), *fields, strict=True))
            seconds = float(saved["seconds"])
        for index, *parts in rows:
            if index >= len(prompts):
                raise MismatchError(f"{path} answers more prompts than are now short enough")
            answers[round_, index] = Answer(prompts[index], *parts)
    return answers, seconds


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    damage = (EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError)
    try:
        yield
    except PermissionError:
        raise
    except (*damage, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise FormatError(f"{path} is damaged; delete it, or its folder, to go on") from error
