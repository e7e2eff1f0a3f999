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

from draftline.errors import FormatError
from draftline.files.writer import replacing
from draftline.train.generate import Answer, Tokens

AnswerKey = tuple[int, int]
"""A round (0 is the greedy one) and the index of a prompt."""

_ANSWER_FIELDS = ("tokens", "candidates", "probabilities")


class Checkpoint:
    """Also keeps the run's clock, which goes on from the last save when a run resumes."""

    def __init__(self, folder: Path, identity: Mapping[str, object], started: float) -> None:
        """Opens or creates the folder. `started` is when this process began the run."""
        self._folder, self._started, self._earlier_seconds = folder, started, 0.0
        self._state = folder / "state.pt"
        settings = folder / "settings.json"
        if settings.exists():
            with _reading(settings):
                saved = dict(json.loads(settings.read_bytes()))
            self._require_same(saved, identity)
        elif folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
            raise ValueError(f"{folder} exists and is not a training checkpoint")
        else:
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(settings) as partial:
                partial.write_text(json.dumps(identity, indent=2) + "\n")

    def _require_same(self, saved: Mapping[str, object], wanted: Mapping[str, object]) -> None:
        changes = [
            f"{key} was {saved.get(key)} and is now {value}"
            for key, value in wanted.items()
            if saved.get(key) != value
        ]
        if changes:
            raise ValueError(
                f"cannot resume from {self._folder}: {'; '.join(changes)}. "
                "Repeat the earlier settings, or delete the folder to start again."
            )

    @property
    def seconds(self) -> float:
        """The time that the run has taken."""
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def training_began(self) -> bool:
        return self._state.exists()

    def _answer_files(self) -> list[Path]:
        return sorted(self._folder.glob("answers-*.npz"))

    def save_answers(self, round_: int, indices: Sequence[int], answers: Sequence[Answer]) -> None:
        fields: dict[str, Any] = {
            name: np.concatenate([getattr(answer, name) for answer in answers])
            for name in _ANSWER_FIELDS
        }
        lengths = [len(answer.tokens) for answer in answers]
        path = self._folder / f"answers-{len(self._answer_files()):06}.npz"
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(
                file, round=round_, prompts=indices, lengths=lengths, seconds=self.seconds, **fields
            )

    def load_answers(self, prompts: Sequence[Tokens]) -> dict[AnswerKey, Answer]:
        answers = {}
        for path in self._answer_files():
            with _reading(path), np.load(path) as saved:
                cuts, round_ = saved["lengths"].cumsum()[:-1], int(saved["round"])
                fields = (np.split(saved[name], cuts) for name in _ANSWER_FIELDS)
                for index, *parts in zip(saved["prompts"].tolist(), *fields, strict=True):
                    answers[round_, index] = Answer(prompts[index], *parts)
                self._earlier_seconds = float(saved["seconds"])
        return answers

    def save_state(self, state: Mapping[str, Any]) -> None:
        with replacing(self._state) as partial, partial.open("wb") as file:
            torch.save({**state, "seconds": self.seconds}, file)

    def load_state(self, device: torch.device) -> dict[str, Any]:
        with _reading(self._state):
            state: dict[str, Any] = torch.load(self._state, device, weights_only=True)
            self._earlier_seconds = state["seconds"]
        return state


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    damage = (EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError)
    try:
        yield
    except (*damage, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise FormatError(f"{path} is damaged; delete it, or its folder, to go on") from error
