"""A target and its drafter, loaded onto a device."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from draftline import _core, arguments
from draftline.batch import CONCURRENCY, Batch, BatchDraft, answer_all
from draftline.draft_options import DraftOptions
from draftline.errors import DeviceWarning, Error
from draftline.hub.cache import display_name, file_state, pin
from draftline.hub.drafters import Drafter, DrafterSearch, choose_draft
from draftline.hub.resolve import repository_of, resolve_target
from draftline.identity import Identity, model_digest
from draftline.memory import describe_offloading, offloading_warning, parse_size
from draftline.reply import Reply
from draftline.runtime import Runtime
from draftline.session import Draft, Session
from draftline.task import Prompt
from draftline.text import sandbox
from draftline.text.tokenizer import Tokenizer
from draftline.token_map import map_tokens

if TYPE_CHECKING:
    from draftline.async_engine import AsyncEngine

DEVICES = ("auto", "cpu", "cuda")
KV_TYPES = {"f16": _core.KvType.F16, "q8": _core.KvType.Q8}

_MAX_THREADS = 1024
_USEFUL_CONTEXT = 8192


class Model:
    """Holds the weights. Its sessions hold conversations, and may run in different threads.

    `target` is a GGUF file, a safetensors folder or a hub name. `draft` is one of those, "mtp"
    for the target's MTP head, "ngram", None, or "auto" for the best drafter that can be found.
    A drafter's file holds a block drafter, an MTP head, or an ordinary model with any tokenizer.
    `kernels` names a CPU instruction set, or "sm80" or "eager" on CUDA; the default is the fastest.
    `draft_options` replaces settings in a block drafter's file.
    `lora` is a PEFT folder, a GGUF adapter or a hub name, which is merged into a cached copy.
    `kv_cache="q8"` halves the KV cache, and changes the logits slightly.
    `gpu_memory`, in bytes or as in "12GiB", is the most to allocate on a GPU. Weights that do not
    fit are offloaded to host memory, so as to leave room for at least `context` tokens.
    """

    path: Path  # the target's GGUF file
    draft: Drafter | None  # the `draft` argument, resolved: a file, "mtp" or "ngram"
    draft_notes: list[str]  # the drafters that "auto" passed over, and why
    draft_options: DraftOptions
    kv_cache: str
    device: Literal["cpu", "cuda"]
    description: str  # of the device, such as "cpu (avx2, 2 threads)"
    fingerprint: str  # of the file, the build and the kernels: all that decides the bits
    fallback_reason: str | None  # why device="auto" took the CPU although there is a GPU
    offloading: str | None  # what lies in host memory, if the GPU's does not hold it all
    vocabulary: int
    context: int  # the most tokens that a session can hold

    def __init__(
        self,
        target: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | bool | None = "auto",
        device: str = "auto",
        threads: int | None = None,
        *,
        kernels: str | None = None,
        draft_options: DraftOptions | None = None,
        lora: str | os.PathLike[str] | None = None,
        kv_cache: str = "f16",
        gpu_memory: int | str | None = None,
        context: int | None = None,
    ) -> None:
        self.kv_cache = arguments.choice("kv_cache", kv_cache, KV_TYPES)
        arguments.choice("device", device, DEVICES)
        threads = arguments.optional_integer("threads", threads, 1, _MAX_THREADS)
        if gpu_memory is not None:
            gpu_memory = parse_size("gpu_memory", gpu_memory)
            if device == "cpu":
                raise ValueError("gpu_memory has no effect on the CPU")
        context = arguments.optional_integer("context", context, 1)
        if not isinstance(kernels, str | None):
            arguments.refuse_type("kernels", "a string", kernels)
        if not isinstance(draft, str | os.PathLike | bool | None):
            arguments.refuse_type("draft", "'auto', 'mtp', 'ngram', None or a model's name", draft)
        if not isinstance(draft_options, DraftOptions | None):
            arguments.refuse_type("draft_options", "a DraftOptions", draft_options)

        self.path = resolve_target(target, lora).absolute()
        self.draft_options = draft_options or DraftOptions()
        repository = repository_of(target)
        placement = _core.DeviceOptions(
            device, threads or 0, kernels or "", KV_TYPES[kv_cache], gpu_memory, context
        )
        load = partial(self._load, placement, kernels)
        if draft is True or draft == "auto":
            self._load_best(
                DrafterSearch(self.path, repository, device), partial(load, optional=True)
            )
        else:
            self.draft_notes = []
            load(choose_draft(draft, self.path, repository))
        engine = self.native
        self.vocabulary, self.context = engine.vocabulary, engine.context
        self.device = "cuda" if engine.is_gpu else "cpu"
        self.description = engine.device
        self.fallback_reason = engine.passed_over or None
        if self.fallback_reason:
            warnings.warn(f"running on the CPU: {self.fallback_reason}", DeviceWarning, 2)
        self.offloading = describe_offloading(engine.offloaded)
        if self.offloading:
            message = offloading_warning(engine.offloaded, engine.spare_context())
            warnings.warn(message, DeviceWarning, 2)

    def _load(
        self,
        placement: _core.DeviceOptions,
        kernels: str | None,
        draft: Drafter | None,
        optional: bool = False,
    ) -> None:
        opened, file = file_state(self.path), _core.GgufFile(self.path)
        options, path = self.draft_options, draft if isinstance(draft, Path) else None
        ordinary = path and not (_core.is_block_drafter(path) or _core.is_mtp_sidecar(path))
        drafter = file if draft == "mtp" else path
        if options != DraftOptions(lookup=options.lookup) and (ordinary or drafter is None):
            found = f"{path} is an ordinary model" if ordinary else f"the draft is {draft}"
            raise ValueError(f"draft options other than lookup need a block drafter, but {found}")
        if options.lookup is not None and drafter is None:
            raise ValueError(f"lookup needs a drafter to stand in for, but the draft is {draft}")
        token_map = map_tokens(self.path, path).native() if path and ordinary else None
        metadata = file.metadata()
        if "tokenizer.chat_template" in metadata:
            sandbox.start()  # while the weights load
        engine = _core.Engine(file, drafter, placement, options.native(), token_map, optional)
        pin(engine, self.path, path)
        name, self.draft = display_name(self.path), draft
        identity = Identity.of(self.path, opened, engine, kernels, self.kv_cache)
        self.runtime = Runtime(engine, metadata, name, draft, options.lookup, identity)
        self.runtime.drafter_id = (model_digest(path) if path else draft, options)
        self.fingerprint = identity.fingerprint

    def _load_best(self, search: DrafterSearch, load: Callable[[Drafter], None]) -> None:
        """Takes the first drafter that loads and leaves the target room for a useful context."""
        self.draft_notes = search.notes
        for draft in search.candidates():
            try:
                load(draft)
                try:
                    return self.session(min(self.native.context, _USEFUL_CONTEXT)).close()
                except Error:
                    self.close()
                    raise
            except (Error, OSError) as error:
                name = display_name(draft) if isinstance(draft, Path) else "the MTP head"
                search.notes.append(f"passed over {name}: {error}")
        return load("ngram")

    @property
    def native(self) -> _core.Engine:
        """The extension's object, for audits and benchmarks. It is not a stable interface."""
        return self.runtime.engine

    @property
    def tokenizer(self) -> Tokenizer:
        """Built on first use. Raises UnsupportedError if the file has none."""
        return self.runtime.tokenizer

    @property
    def has_tokenizer(self) -> bool:
        return isinstance(self.runtime.tokenizer_or_reason, Tokenizer)

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a reply."""
        return self.runtime.end_tokens

    @property
    def recommended_sampling(self) -> dict[str, float]:
        """The options that `sampling="model"` stands for."""
        return dict(self.runtime.recommended_sampling)

    def session(
        self,
        context: int | None = None,
        draft: Draft = True,
        draft_tokens: int | None = None,
        commit: Literal["direct", "replay"] = "direct",
    ) -> Session:
        """A new conversation of up to `context` tokens, whose KV cache grows as it does.

        `draft` is True for the model's drafter, False for plain decoding, "ngram", or a function
        from the ids so far to proposed ids. `draft_tokens` fixes the draft length, which otherwise
        adapts. `commit="replay"` decodes accepted tokens again one at a time, as an audit.
        """
        return Session(self.runtime, context, draft, draft_tokens, commit)

    def load_session(
        self,
        path: str | os.PathLike[str],
        context: int | None = None,
        draft: Draft = True,
        draft_tokens: int | None = None,
        commit: Literal["direct", "replay"] = "direct",
    ) -> Session:
        """A new session with the tokens and the cache that `Session.save` wrote.

        A cache from another build, device or drafter is computed again when it is first needed.
        """
        session = self.session(context, draft, draft_tokens, commit)
        session._load(path)
        return session

    def batch(
        self,
        *,
        concurrency: int = CONCURRENCY,
        cache_tokens: int | None = None,
        context: int | None = None,
        draft: BatchDraft = True,
        draft_tokens: int | None = None,
    ) -> Batch:
        """A queue of requests, of which up to `concurrency` share each forward pass.

        Their KV caches hold at most `cache_tokens` tokens together, and each up to `context`.
        """
        return Batch(self.runtime, concurrency, cache_tokens, context, draft, draft_tokens)

    def serve(self, **options: Any) -> "AsyncEngine":
        """A batch for asyncio programs, to enter with `async with`. `options` are `batch`'s."""
        from draftline.async_engine import AsyncEngine  # asyncio is slow to import

        return AsyncEngine(self.runtime, partial(self.batch, **options))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = CONCURRENCY,
        cache_tokens: int | None = None,
        context: int | None = None,
        draft: BatchDraft = True,
        draft_tokens: int | None = None,
        n: int = 1,
        seed: int | Sequence[int] | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Reply]:
        """For each prompt, or list of messages, `n` replies that it would get alone with `options`.

        Each reply has a seed of its own, derived from `seed` or taken from a list of them. With
        `progress`, a long job shows a bar if stderr is a terminal.
        """
        with Batch(
            self.runtime, concurrency, cache_tokens, context, draft, draft_tokens, interactive=False
        ) as batch:
            return answer_all(batch, prompts, options, n, seed, progress)

    def close(self) -> None:
        """Closes every session and batch, and frees the weights."""
        self.runtime.close()

    def __enter__(self) -> "Model":
        self.native  # noqa: B018 (raises if closed)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        draft = display_name(self.draft) if isinstance(self.draft, Path) else self.draft
        return f"<draftline.Model {self.runtime.name}, draft {draft}, on {self.description}>"
