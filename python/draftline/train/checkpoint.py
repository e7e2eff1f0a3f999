"""A run's folder: its settings, the answers so far, and the training state.

Every file appears whole or not at all, so a run may be killed at any moment.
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

from draftline.convert.output import replacing
from draftline.errors import FormatError
from draftline.train.generate import Answer, Tokens
from draftline.train.team import Team

AnswerKey = tuple[int, int]
"""A round (0 is the greedy one) and the index of a prompt."""

_ANSWER_FIELDS = ("tokens", "candidates", "probabilities")
_SETTINGS = "settings.json"

# The parts of a run's identity that decide what its answers are.
_ANSWER_SETTINGS = (
    "target",
    "prompts",
    "seed",
    "answers",
    "skip_answers",
    "max_prompt_tokens",
    "max_answer_tokens",
)


class Checkpoint:
    """Also keeps the run's clock, which goes on from the last save when a run resumes."""

    def __init__(
        self, folder: Path, identity: Mapping[str, object], started: float, team: Team
    ) -> None:
        """Opens or creates the folder. `started` is when this process began the run."""
        self._folder, self._team = folder, team
        self._started, self._earlier_seconds = started, 0.0
        self._state = folder / "state.pt"
        if team.leads and not (folder / _SETTINGS).exists():
            self._create(identity)
        team.gather(None)  # the others wait for the folder
        if changes := _changes(folder, identity):
            raise ValueError(
                f"cannot resume from {folder}: {changes}. "
                "Repeat the earlier settings, or delete the folder to start again."
            )

    def _create(self, identity: Mapping[str, object]) -> None:
        folder = self._folder
        if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
            raise ValueError(f"{folder} exists and is not a training checkpoint")
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / _SETTINGS) as partial:
            partial.write_text(json.dumps(identity, indent=2) + "\n")

    @property
    def seconds(self) -> float:
        """The time that the run has taken."""
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def training_began(self) -> bool:
        return self._state.exists()

    def save_answers(self, round_: int, indices: Sequence[int], answers: Sequence[Answer]) -> None:
        if not self._team.leads:
            return
        fields: dict[str, Any] = {
            name: np.concatenate([getattr(answer, name) for answer in answers])
            for name in _ANSWER_FIELDS
        }
        lengths = [len(answer.tokens) for answer in answers]
        path = self._folder / f"answers-{len(_answer_files(self._folder)):06}.npz"
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(
                file, round=round_, prompts=indices, lengths=lengths, seconds=self.seconds, **fields
            )

    def load_answers(self, prompts: Sequence[Tokens]) -> dict[AnswerKey, Answer]:
        answers, self._earlier_seconds = _read_answers(self._folder, prompts)
        return answers

    def save_state(self, state: Mapping[str, Any]) -> None:
        if not self._team.leads:
            return
        with replacing(self._state) as partial, partial.open("wb") as file:
            torch.save({**state, "seconds": self.seconds}, file)

    def load_state(self, device: torch.device) -> dict[str, Any]:
        with _reading(self._state):
            state: dict[str, Any] = torch.load(self._state, device, weights_only=True)
            self._earlier_seconds = state["seconds"]
        return state


def borrow_answers(
    folder: Path, identity: Mapping[str, object], prompts: Sequence[Tokens]
) -> dict[AnswerKey, Answer]:
    """The answers in another run's folder, which must be those that this run would ask for."""
    if changes := _changes(folder, {key: identity[key] for key in _ANSWER_SETTINGS}):
        raise ValueError(f"cannot use the answers in {folder}: {changes}")
    answers, _ = _read_answers(folder, prompts)
    if not answers:
        raise ValueError(f"{folder} holds no answers; name the run that generated them")
    return answers


def _changes(folder: Path, wanted: Mapping[str, object]) -> str:
    """How the folder's settings differ from `wanted`; empty if they do not."""
    path = folder / _SETTINGS
    if not path.is_file():
        raise FileNotFoundError(f"there is no training checkpoint in {folder}")
    with _reading(path):
        saved = dict(json.loads(path.read_bytes()))
    return "; ".join(
        f"{key} was {saved.get(key)} and is now {value}"
        for key, value in wanted.items()
        if saved.get(key) != value
    )


def _answer_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("answers-*.npz"))


def _read_answers(folder: Path, prompts: Sequence[Tokens]) -> tuple[dict[AnswerKey, Answer], float]:
    """The saved answers, and the run's clock when it saved the last of them."""
    answers, seconds = {}, 0.0
    for path in _answer_files(folder):
        with _reading(path), np.load(path) as saved:
            cuts, round_ = saved["lengths"].cumsum()[:-1], int(saved["round"])
            fields = (np.split(saved[name], cuts) for name in _ANSWER_FIELDS)
            for index, *parts in zip(saved["prompts"].tolist(), *fields, strict=True):
                answers[round_, index] = Answer(prompts[index], *parts)
            seconds = float(saved["seconds"])
    return answers, seconds


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    damage = (EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError)
    try:
        yield
    except (*damage, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise FormatError(f"{path} is damaged; delete it, or its folder, to go on") from error
