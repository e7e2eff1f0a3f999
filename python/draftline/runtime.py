"""What a model's sessions and batches share: its engine, its tokenizer and its lifetime."""

import threading
import weakref
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from draftline import _core, arguments
from draftline.errors import StateError, UnsupportedError
from draftline.hub.cache import digest
from draftline.identity import Identity
from draftline.options import recommended_sampling
from draftline.text.tokenizer import Tokenizer
from draftline.text.vocabulary import more_ends

if TYPE_CHECKING:
    from draftline.grammar.masks import Grammars

_NAMED = {"ngram": _core.DraftSource.NGRAM, "none": _core.DraftSource.NONE}


class _Closable(Protocol):
    def close(self) -> None: ...


class Runtime:
    """Works from a copy of the file's metadata, since the file may be overwritten after loading."""

    def __init__(
        self,
        engine: _core.Engine,
        metadata: dict[str, Any],
        name: str,
        draft: Path | str | None,
        lookup: bool | None,
        identity: Identity,
    ) -> None:
        self.identity = identity
        self.drafter_id: object = None  # all that the cache of the model's drafter depends on
        self.name = name  # for messages; never a path, since a server shows them to its clients
        self.lookup = lookup is not False  # whether an n-gram match may replace a draft
        self.vocabulary = engine.vocabulary
        self.recommended_sampling = recommended_sampling(metadata)
        self._engine: _core.Engine | None = engine
        self._metadata = metadata
        self._draft = draft  # the model's own: a drafter's file, "mtp", "ngram" or None
        self._users: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._lock = threading.Lock()  # so that nothing is registered while the model closes

    @property
    def engine(self) -> _core.Engine:
        if self._engine is None:
            raise StateError("the model is closed")
        return self._engine

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self.tokenizer_or_reason, str):
            raise UnsupportedError(self.tokenizer_or_reason)
        return self.tokenizer_or_reason

    @cached_property
    def tokenizer_or_reason(self) -> Tokenizer | str:
        """The tokenizer, or why there is none."""
        try:
            tokenizer = Tokenizer(self._metadata, name=self.name)
        except UnsupportedError as error:
            return str(error)
        if len(tokenizer) < self.vocabulary:
            return f"{self.name}: the tokenizer has {len(tokenizer)} of {self.vocabulary} tokens"
        return tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        if isinstance(self.tokenizer_or_reason, Tokenizer):
            return self.tokenizer.end_tokens
        eos = self._metadata.get("tokenizer.ggml.eos_token_id")
        ends = [eos] if isinstance(eos, int) and 0 <= eos < self.vocabulary else []
        return frozenset(ends + more_ends(self._metadata, self.vocabulary, self.name))

    @cached_property
    def grammars(self) -> "Grammars":
        from draftline.grammar.masks import Grammars

        if not self.tokenizer.end_tokens:
            raise UnsupportedError(f"{self.name} has no end token, so a grammar could never end")
        return Grammars(self.tokenizer, self.vocabulary)

    def draft_source(self, draft: object) -> _core.DraftSource:
        """What the `draft` argument of a session or a batch stands for."""
        if callable(draft):
            return _core.DraftSource.FUNCTION
        if isinstance(draft, str):
            return _NAMED[arguments.choice("a session's named draft", draft, _NAMED)]
        if not isinstance(draft, bool | None):
            arguments.refuse_type("draft", "True, False, 'ngram' or a function", draft)
        own = (draft and self._draft) or "none"
        return _NAMED.get(own if isinstance(own, str) else "", _core.DraftSource.MODEL)

    def saved_ids(self, draft: object) -> tuple[bytes, bytes]:
        """What names the model and the cache in a file saved with that `draft` argument."""
        drafter = self.drafter_id if self.draft_source(draft) == _core.DraftSource.MODEL else None
        return self.identity.model.encode(), digest(self.identity.fingerprint, drafter).encode()

    def register(self, user: _Closable) -> None:
        """Has `close` close a session or a batch, without keeping it alive."""
        with self._lock:
            self.engine  # noqa: B018 (raises if closed)
            self._users.add(user)

    def close(self) -> None:
        with self._lock:
            self._engine = None
            users = list(self._users)
        for user in users:
            user.close()
