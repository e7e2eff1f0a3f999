"""What stands behind the routes: a model in this process, or replicas of one elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from draftline.async_engine import AsyncEngine, Counters
from draftline.hub import cache
from draftline.model import Model
from draftline.server.adapter import Adapter
from draftline.server.anthropic import CountTokensAdapter, MessagesAdapter
from draftline.server.connection import Admission, Connection
from draftline.server.exchange import Exchange
from draftline.server.extensions import DetokenizeAdapter, InfillAdapter, TokenizeAdapter
from draftline.server.openai.completions import ChatAdapter, TextAdapter
from draftline.server.openai.responses import ResponsesAdapter
from draftline.server.prefix_store import PrefixStore
from draftline.server.settings import Settings
from draftline.text.terminal import escape

ADAPTERS: dict[str, type[Adapter]] = {
    "/v1/chat/completions": ChatAdapter,
    "/v1/completions": TextAdapter,
    "/v1/responses": ResponsesAdapter,
    "/v1/messages": MessagesAdapter,
    "/v1/messages/count_tokens": CountTokensAdapter,
    "/infill": InfillAdapter,
    "/tokenize": TokenizeAdapter,
    "/detokenize": DetokenizeAdapter,
}


@dataclass(frozen=True)
class ModelCard:
    name: str
    context: int
    bos_token: str | None
    eos_token: str | None


class Service(Protocol):
    card: ModelCard
    admission: Admission

    def answer(self, path: str) -> Connection:
        """The response to a POST to one of `ADAPTERS`' paths."""

    def check(self) -> None:
        """Raises if it cannot generate."""

    async def counters(self) -> Mapping[str, Counters]:
        """Each engine's, by the name of its replica, which is empty if there are none."""

    async def aclose(self) -> None: ...


class ModelService:
    def __init__(self, model: Model, settings: Settings) -> None:
        tokenizer = model.tokenizer  # a model without one is refused now, not at each request
        self._model, self._engine = model, _open_engine(model, settings)
        name = escape(settings.name or cache.title(model.path) or model.path.stem)
        bos, eos = (
            None if id is None else tokenizer.decode([id], special=True)
            for id in (tokenizer.bos_token, tokenizer.eos_token)
        )
        self.card = ModelCard(name, self._engine.context, bos, eos)
        self.admission = Admission(settings.slots, settings.max_body_bytes)
        self._settings = replace(settings, name=name, context=self._engine.context)

    def answer(self, path: str) -> Connection:
        return Exchange(self.admission, ADAPTERS[path](self._model, self._settings), self._engine)

    def check(self) -> None:
        self._engine.check()

    async def counters(self) -> Mapping[str, Counters]:
        return {"": self._engine.counters}

    async def aclose(self) -> None:
        await self._engine.aclose()


def _open_engine(model: Model, settings: Settings) -> AsyncEngine:
    store = None
    if settings.cache_dir is not None:
        folder = Path(settings.cache_dir).expanduser().absolute()
        store = PrefixStore(folder, settings.cache_dir_bytes, model.fingerprint)
    open_batch = partial(
        model.batch,
        concurrency=settings.concurrency,
        cache_tokens=settings.cache_tokens,
        context=settings.context,
        draft_tokens=settings.draft_tokens,
    )
    return AsyncEngine(model.runtime, open_batch, store)
