"""Checks on a loaded model that drafting, chunking and rewinding change no bit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from draftline import _core
from draftline.model import Model
from draftline.session import Draft, DraftFunction, Session

_CHUNKINGS = {"2 to 33 rows": (2, 3, 5, 8, 16, 33), "whole": (_core.MAX_LOGIT_ROWS,)}
_SCRIPTED_DRAFTS = 7


@dataclass(frozen=True)
class Check:
    name: str
    mismatch: str | None  # where the first difference is
    note: str = ""


def audit(
    model: Model,
    prompt: list[int],
    *,
    max_tokens: int,
    temperature: float,
    seed: int,
    draft_tokens: int | None = None,
) -> Iterator[Check]:
    """Compares every other way of computing a reply with plain decoding."""
    for label, heat in (("greedy", 0.0), ("sampled", temperature)):
        options = {"max_tokens": max_tokens, "temperature": heat, "seed": seed, "ignore_eos": True}
        yield from _audit_drafting(model, prompt, label, options, draft_tokens)
    with model.session(draft=False) as session:
        reply = session.generate(prompt, max_tokens=max_tokens, ignore_eos=True)
    yield from _audit_chunking(model, prompt + reply.tokens)


def _audit_drafting(
    model: Model, prompt: list[int], label: str, options: dict[str, Any], draft_tokens: int | None
) -> Iterator[Check]:
    with model.session(draft=False) as session:
        plain = session.generate(prompt, **options).tokens
        plain_state = session.native.target_state()

    # A real drafter may be right too seldom, or too often, to reach every accepted count.
    scripted = _scripted(prompt + plain, model.vocabulary)
    drafters: dict[str, tuple[Draft, int | None]] = {"scripted": (scripted, _SCRIPTED_DRAFTS)}
    if model.draft is not None or draft_tokens is not None:
        # An adaptive length might choose not to draft, which would check nothing.
        length = model.native.max_drafts or _SCRIPTED_DRAFTS
        own = (True, length if draft_tokens is None else draft_tokens)
        drafters = {"ngram" if model.draft == "ngram" else "drafter": own} | drafters

    commits: tuple[Literal["direct", "replay"], ...] = ("direct", "replay")
    for name, (draft, count) in drafters.items():
        draft_state = None
        for commit in commits:
            with model.session(None, draft, count, commit) as session:
                reply = session.generate(prompt, **options)
                state = session.native.draft_state()
                draft_state = state if draft_state is None else draft_state
                mismatch = (
                    _token_mismatch(plain, reply.tokens)
                    or _state_mismatch(model, plain_state, session)
                    or (None if state == draft_state else "the draft cache differs from direct's")
                )
            stats = reply.stats
            note = f"{len(plain)} tokens, {sum(stats.accepted)} of {sum(stats.drafted)} drafts kept"
            yield Check(f"{label}, {name}, {commit}", mismatch, note)


def _audit_chunking(model: Model, tokens: list[int]) -> Iterator[Check]:
    with model.session(draft=False) as session:
        single = _logits(session, tokens, [1])
        state = session.native.target_state()
        for name, sizes in _CHUNKINGS.items():
            session.reset()
            mismatch = _logit_mismatch(single, _logits(session, tokens, sizes))
            mismatch = mismatch or _state_mismatch(model, state, session)
            yield Check(f"logits, {name}", mismatch, f"{len(tokens)} rows")


def _scripted(text: list[int], vocabulary: int) -> DraftFunction:
    """Drafts `text`, wrong at each place in turn, and then not at all."""
    wrong_places = cycle(range(_SCRIPTED_DRAFTS + 1))

    def draft(tokens: list[int]) -> list[int]:
        wrong = next(wrong_places)
        right = text[len(tokens) : len(tokens) + _SCRIPTED_DRAFTS]
        return [(id + (place == wrong)) % vocabulary for place, id in enumerate(right)]

    return draft


def _logits(session: Session, tokens: list[int], sizes: Sequence[int]) -> NDArray[np.float32]:
    chunks, start, size = [], 0, cycle(sizes)
    while start < len(tokens):
        chunks.append(session.eval(tokens[start : start + next(size)]))
        start += len(chunks[-1])
    return np.concatenate(chunks)


def _token_mismatch(plain: list[int], tokens: list[int]) -> str | None:
    for index, (expected, actual) in enumerate(zip(plain, tokens, strict=False)):
        if expected != actual:
            return f"token {index} of the reply is {actual}, but {expected} in plain decoding"
    return None if len(plain) == len(tokens) else f"{len(tokens)} tokens, not {len(plain)}"


def _state_mismatch(model: Model, expected: bytes, session: Session) -> str | None:
    actual = session.native.target_state()
    if actual == expected:
        return None
    differs = np.frombuffer(actual, np.uint8) != np.frombuffer(expected, np.uint8)
    found, start = [], 0
    for name, first, stride, rows, row_bytes in model.native.state_parts(len(session.tokens)):
        part = differs[start : start + rows * row_bytes]
        if part.any():
            found.append((first + stride * (int(part.argmax()) // row_bytes), start, name))
        start += len(part)
    position, _, name = min(found)
    return f"the state first differs at position {position}, in {name}"


def _logit_mismatch(single: NDArray[np.float32], chunked: NDArray[np.float32]) -> str | None:
    differs = single.view(np.uint32) != chunked.view(np.uint32)
    if not differs.any():
        return None
    position, id = np.unravel_index(differs.argmax(), differs.shape)
    return (
        f"at position {position}, the logit of token {id} is {chunked[position, id]:.9g}, "
        f"but {single[position, id]:.9g} one row at a time"
    )
