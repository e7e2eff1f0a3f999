"""The checks of `draftline verify`, on a loaded model.

`audit` checks that drafting, batching, chunked prefill and prefix reuse change no bit.
`compare_with_cpu` checks that CUDA's logits are right, which agreeing with itself cannot show.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, zip_longest
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from draftline import _core
from draftline.convert.output import SYNTH_SUFFIX
from draftline.errors import DeviceError
from draftline.model import Model
from draftline.reply import Reply
from draftline.session import Draft, DraftFunction, Session

_CHUNKINGS = {"2 to 33 rows": (2, 3, 5, 8, 16, 33), "whole": (_core.MAX_LOGIT_ROWS,)}
_SCRIPTED_DRAFTS = 7
_CHANGED_TOKENS = 4  # at a prompt's end: few enough that its checkpoint lies before them
_CPU_TOKENS = 64  # few, so that the CPU needs only one short prefill
# As a share of the logits' standard deviation. The CPU rounds activations to 8 bits, which alone
# moves them by a few hundredths (docs/cli.md has the figures). Unrelated logits are 1.4 apart.
_TOLERANCE = 0.2
_STABLE_RANDOM_LAYERS = 8  # deeper stacks of random weights amplify rounding past any tolerance


@dataclass(frozen=True)
class Check:
    name: str
    mismatch: str | None  # where the first difference is
    note: str = ""
    outcome: Literal["same", "close", "skipped"] = "same"  # if there is no mismatch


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
    for label, t in (("greedy", 0.0), ("sampled", temperature)):
        options = {"max_tokens": max_tokens, "temperature": t, "seed": seed, "ignore_eos": True}
        yield from _audit_drafting(model, prompt, label, options, draft_tokens)
    with model.session(draft=False) as session:
        reply = session.generate(prompt, max_tokens=max_tokens, ignore_eos=True)
    yield from _audit_chunking(model, prompt + reply.tokens)
    scored = options | {"logprobs": 0}  # which show a difference too small to change a token
    # The prompt alone may be too short for recurrent state to get a checkpoint.
    yield _audit_reuse(model, (prompt + reply.tokens)[: model.context - 1], scored)
    yield _audit_batch(model, prompt, scored, draft_tokens)


def output_digest(
    model: Model, prompt: list[int], *, max_tokens: int, temperature: float, seed: int
) -> str:
    """The SHA-256 of a prompt, its sampled reply and all their logits, to compare two machines."""
    with model.session(draft=False) as session:
        options: dict[str, Any] = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed,
        }
        tokens = prompt + session.generate(prompt, ignore_eos=True, **options).tokens
        session.reset()
        digest = hashlib.sha256(np.array(tokens, "<i4").tobytes())
        for start in range(0, len(tokens), _core.MAX_LOGIT_ROWS):
            digest.update(session.eval(tokens[start:][: _core.MAX_LOGIT_ROWS]).tobytes())
    return digest.hexdigest()


def compare_with_cpu(model: Model, prompt: list[int], threads: int | None) -> Check:
    """Compares the logits of a prompt and its reply with those of the same file on the CPU."""
    name, prompt = "logits, CUDA against CPU", prompt[-_CPU_TOKENS // 2 :]
    if model.device == "cpu":
        return Check(name, None, "the model runs on the CPU", "skipped")
    with model.session(draft=False) as session:
        reply = session.generate(prompt, max_tokens=_CPU_TOKENS - len(prompt), ignore_eos=True)
        session.reset()
        actual = session.eval(prompt + reply.tokens)
    try:
        with Model(model.path, None, "cpu", threads) as cpu:
            expected = cpu.session().eval(prompt + reply.tokens)
    except (DeviceError, MemoryError) as reason:  # the host's memory is too small
        return Check(name, None, str(reason) or "out of host memory", "skipped")
    live = np.isfinite(expected).all(axis=0)  # suppressed tokens are -inf
    # The median row, since a rounding difference can route a few tokens to other experts.
    error = np.median((actual[:, live] - expected[:, live]).std(1) / expected[:, live].std(1))
    note = f"{error:.1%} apart over {len(actual)} rows, where {_TOLERANCE:.0%} is allowed"
    if error <= _TOLERANCE:
        return Check(name, None, note, "close")
    random = str(_core.GgufFile(model.path).metadata().get("general.name")).endswith(SYNTH_SUFFIX)
    if random and _core.describe(model.path).layers > _STABLE_RANDOM_LAYERS:
        return Check(name, None, f"{note}, but deep random weights amplify rounding", "skipped")
    return Check(name, note)


def _audit_drafting(
    model: Model, prompt: list[int], label: str, options: dict[str, Any], draft_tokens: int | None
) -> Iterator[Check]:
    with model.session(draft=False) as session:
        plain = session.generate(prompt, **options)
        plain_state = session.native.target_state()

    # A real drafter may be right too seldom, or too often, to reach every accepted count.
    scripted = _scripted(prompt + plain.tokens, model.vocabulary)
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
                    _reply_mismatch(plain, reply)
                    or _state_mismatch(model, plain_state, session)
                    or (None if state == draft_state else "the draft cache differs from direct's")
                )
            kept, drafted = sum(reply.stats.accepted), sum(reply.stats.drafted)
            note = f"{len(plain.tokens)} tokens, {kept} of {drafted} drafts kept"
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
        seeded: dict[str, Any] = options | {"seed": reply.seed}
        with model.session(draft=False) as session:
            alone = session.generate(ids, **seeded)
            if mismatch := _reply_mismatch(alone, reply):
                return Check(name, f"in request {number}, {mismatch}")
    return Check(name, None, f"{len(prompts)} requests")


def _draft_length(model: Model, given: int | None) -> int:
    """An adaptive length might choose not to draft, which would check nothing."""
    return (model.native.max_drafts or _SCRIPTED_DRAFTS) if given is None else given


def _others(tokens: list[int], vocabulary: int) -> list[int]:
    return [(id + 1) % vocabulary for id in tokens]


def _scripted(text: list[int], vocabulary: int) -> DraftFunction:
    """Drafts `text` with one wrong token, whose place cycles, so that 0 to 7 are accepted."""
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


def _reply_mismatch(plain: Reply, reply: Reply) -> str | None:
    for index, (wanted, got) in enumerate(zip_longest(plain.tokens, reply.tokens)):
        if wanted != got:
            return f"token {index} of the reply is {got}, but {wanted} in plain decoding"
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
