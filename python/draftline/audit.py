"""Checks on a loaded model that drafting, batching, chunking and reuse change no bit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from draftline import _core
from draftline.model import Model
from draftline.reply import Reply
from draftline.session import Draft, DraftFunction, Session

_CHUNKINGS = {"2 to 33 rows": (2, 3, 5, 8, 16, 33), "whole": (_core.MAX_LOGIT_ROWS,)}
_SCRIPTED_DRAFTS = 7
_CHANGED_TOKENS = 4  # at a prompt's end: few enough that its checkpoint lies before them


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
    """Compares other ways of computing a reply with plain decoding, on the same threads."""
    for label, heat in (("greedy", 0.0), ("sampled", temperature)):
        options = {"max_tokens": max_tokens, "temperature": heat, "seed": seed, "ignore_eos": True}
        yield from _audit_drafting(model, prompt, label, options, draft_tokens)
    with model.session(draft=False) as session:
        reply = session.generate(prompt, max_tokens=max_tokens, ignore_eos=True)
    yield from _audit_chunking(model, prompt + reply.tokens)
    scored = options | {"logprobs": 0}  # which show a difference too small to change a token
    # The prompt alone may be too short for recurrent state to get a checkpoint.
    yield _audit_reuse(model, (prompt + reply.tokens)[: model.context - 1], scored)
    yield _audit_batch(model, prompt, scored, draft_tokens)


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
        own = (True, _draft_length(model, draft_tokens))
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

        kept = len(tokens) // 2
        session.rewind(kept)
        session.eval(_others(tokens[kept:], model.vocabulary))
        session.rewind(kept)
        mismatch = _logit_mismatch(single[kept:], session.eval(tokens[kept:]), kept)
        mismatch = mismatch or _state_mismatch(model, state, session)
        yield Check("logits, after rewinding", mismatch, f"{len(tokens) - kept} rows")


def _audit_reuse(model: Model, prompt: list[int], options: dict[str, Any]) -> Check:
    kept = max(0, len(prompt) - _CHANGED_TOKENS)
    with model.session(draft=False) as session:
        fresh = session.generate(prompt, **options)
        state = session.native.target_state()
        session.reset()
        session.generate(prompt[:kept] + _others(prompt[kept:], model.vocabulary), max_tokens=2)
        reply = session.generate(prompt, **options)
        mismatch = _reply_mismatch(fresh, reply) or _state_mismatch(model, state, session)
    return Check("sampled, reusing a prefix", mismatch, f"{reply.stats.reused_tokens} reused")


def _audit_batch(
    model: Model, prompt: list[int], options: dict[str, Any], draft_tokens: int | None
) -> Check:
    prompts = [prompt, prompt[len(prompt) // 2 :], _others(prompt, model.vocabulary)[::3]]
    length = None if model.draft is None else _draft_length(model, draft_tokens)
    replies = model.generate_batch(
        prompts, concurrency=len(prompts), draft_tokens=length, progress=False, **options
    )
    name = "sampled, in a batch"
    for number, (ids, reply) in enumerate(zip(prompts, replies, strict=True), start=1):
        with model.session(draft=False) as session:
            alone = session.generate(ids, **options | {"seed": reply.seed})
            if mismatch := _reply_mismatch(alone, reply):
                return Check(name, f"in request {number}, {mismatch}")
    return Check(name, None, f"{len(prompts)} requests")


def _draft_length(model: Model, given: int | None) -> int:
    """An adaptive length might choose not to draft, which would check nothing."""
    return (model.native.max_drafts or _SCRIPTED_DRAFTS) if given is None else given


def _others(tokens: list[int], vocabulary: int) -> list[int]:
    return [(id + 1) % vocabulary for id in tokens]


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


def _reply_mismatch(plain: Reply, reply: Reply) -> str | None:
    if mismatch := _token_mismatch(plain.tokens, reply.tokens):
        return mismatch
    pairs = zip(plain.logprobs or (), reply.logprobs or (), strict=True)
    for index, (expected, actual) in enumerate(pairs):
        if expected.logprob.hex() != actual.logprob.hex():
            return (
                f"token {index} of the reply has a log-probability of {actual.logprob:.9g}, "
                f"but {expected.logprob:.9g} in plain decoding"
            )
    return None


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


def _logit_mismatch(
    single: NDArray[np.float32], chunked: NDArray[np.float32], first: int = 0
) -> str | None:
    differs = single.view(np.uint32) != chunked.view(np.uint32)
    if not differs.any():
        return None
    row, id = np.unravel_index(differs.argmax(), differs.shape)
    return (
        f"at position {first + row}, the logit of token {id} is {chunked[row, id]:.9g}, "
        f"but {single[row, id]:.9g} one row at a time"
    )
